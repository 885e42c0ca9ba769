//! `make chaos`: the real processes under traffic and faults from a seed. `docs/guarantees.md` has the method.

mod campaign;
mod check;
mod cluster;
mod crm;
mod evidence;
mod faults;
mod link;
mod patience;
mod receiver;
mod report;
mod sender;
mod traffic;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use clap::{Parser, ValueEnum};
use hooklatch_proof::{BrokerKind, Harm, Verdict};

use crate::{campaign::Campaign, faults::Kind, report::Report};

#[derive(Parser)]
struct Arguments {
    /// The hooklatch binary
    program: PathBuf,
    /// Where `chaos/` is made, for the servers' data and the logs. It stays after a run that fails.
    #[arg(long, default_value = "target")]
    under: PathBuf,
    #[arg(long, value_delimiter = ',', default_value = "nats,kafka")]
    streams: Vec<BrokerKind>,
    /// The first run's seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For each broker. Each run starts on empty servers, with the next seed.
    #[arg(long, default_value_t = 8)]
    runs: u64,
    /// In each run
    #[arg(long, default_value_t = 375_000)]
    deliveries: u64,
    /// In each run. There are 62 different ones.
    #[arg(long, default_value_t = 188)]
    faults: usize,
    /// A hooklatch binary that was built from bf6509d. Each run then begins with it, and upgrades under load.
    #[arg(long)]
    upgrade_from: Option<PathBuf>,
    /// The most deliveries in a second
    #[arg(long, default_value_t = 3000)]
    rate: u64,
    /// Instead, turn these guards off in turn, and require that the checker notices. It needs a debug build.
    #[arg(long, value_delimiter = ',')]
    disable: Vec<Guard>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Guard {
    Claim,
    Fence,
    Position,
    Sending,
    Marks,
}

impl Guard {
    /// The fault that the guard is there for, and where and how its absence must show.
    fn symptom(self) -> (Kind, &'static str, Harm) {
        match self {
            Self::Claim => (Kind::Rewind, "credits", Harm::Doubled),
            Self::Fence => (Kind::Freeze("mail"), "mail", Harm::Doubled),
            Self::Position => (Kind::Kill("access"), "access", Harm::Wrong),
            Self::Sending => (Kind::Kill("mail"), "mail", Harm::Doubled),
            Self::Marks => (Kind::Restore("mail"), "mail", Harm::Doubled),
        }
    }

    async fn require_notice(self, broker: BrokerKind, seed: u64, program: &Path, folder: &Path) -> anyhow::Result<()> {
        let ((kind, destination, harm), name) = (self.symptom(), format!("{self:?}").to_lowercase());
        // A seed does not fix the timing, and harm needs a fault to land within some milliseconds.
        for seed in seed..seed + 5 {
            // Much mail, so that each fault finds some on its way, and a replica left running to take it over.
            let (faults, disabled_guard) = (faults::plan(vec![kind], 5, seed), Some(name.clone()));
            let campaign = Campaign {
                broker,
                seed,
                deliveries: 3000,
                rate: 400,
                remote: 0.33,
                faults,
                faults_at_once: 1,
                disabled_guard,
                old_program: None,
            };
            if campaign.run(program, folder).await?.verdicts[destination]
                .findings
                .iter()
                .any(|(found, _)| *found == harm)
            {
                println!("The checker noticed that the guard `{name}` was off.");
                return Ok(());
            }
        }
        bail!("nothing showed that the guard `{name}` was off. A release build has no such switch")
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { program, under, streams, seed, runs, deliveries, faults, upgrade_from, rate, disable } =
        Arguments::parse();
    let (program, folder) = (program.canonicalize()?, std::path::absolute(under.join("chaos"))?);
    let old_program = upgrade_from.map(|program| program.canonicalize()).transpose()?;
    let see_logs = || format!("the logs are in {}", folder.display());
    for broker in streams {
        let mut sum = Report::default();
        for seed in (seed..seed + runs).filter(|_| disable.is_empty()) {
            let (faults, old_program) = (faults::plan(faults::deck(), faults, seed), old_program.clone());
            let campaign = Campaign {
                broker,
                seed,
                deliveries,
                rate,
                remote: 0.04,
                faults,
                faults_at_once: 6,
                disabled_guard: None,
                old_program,
            };
            let report = campaign.run(&program, &folder).await.with_context(see_logs)?;
            ensure!(report.verdicts.values().all(Verdict::is_good), "a promise is broken; {}", see_logs());
            sum.add(report);
        }
        if runs > 1 && disable.is_empty() {
            println!("\n{broker:?}, all {runs} runs: {sum}");
        }
        for guard in &disable {
            guard.require_notice(broker, seed, &program, &folder).await.with_context(see_logs)?;
        }
    }
    Ok(fs::remove_dir_all(folder)?)
}
