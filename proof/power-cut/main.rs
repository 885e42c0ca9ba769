//! `make power-cut`: PostgreSQL and NATS lose their page cache amid traffic. `docs/power-cut.md` has the method.

mod guest;
mod sender;
mod system;
mod trial;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use clap::Parser;
use hooklatch_proof::{Harm, Verdict};
use tokio::time::timeout;

use crate::{guest::Syncs, trial::Trial};

#[derive(Parser)]
struct Arguments {
    /// The hooklatch binary
    program: PathBuf,
    /// Where `power-cut/` is made, for the guest's disks and the logs. It stays after a run that fails.
    #[arg(long, default_value = "target")]
    under: PathBuf,
    /// There is one trial for each, on a new disk
    #[arg(long, value_delimiter = ',', default_value = "on,nats-off,off")]
    syncs: Vec<Syncs>,
    /// How often the power is cut with syncs on. Without them it is cut once, as the disk may not survive more.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..))]
    cuts: u64,
    /// How many events are accepted, at least, between a boot and the next cut
    #[arg(long, default_value_t = 500)]
    events: u64,
    /// Keep the disks and the logs after a run that passes, too
    #[arg(long)]
    keep: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { program, under, syncs, cuts, events, keep } = Arguments::parse();
    let (program, all) = (program.canonicalize()?, std::path::absolute(under.join("power-cut"))?);
    for syncs in syncs {
        let folder = all.join(format!("{syncs:?}").to_lowercase());
        let trial = Trial { syncs, cuts: if syncs == Syncs::On { cuts } else { 1 }, events };
        let limit = Duration::from_secs((trial.cuts + 1) * (300 + events / 10));
        let judged = async {
            let verdicts = timeout(limit, trial.run(&program, &folder)).await.context("the trial did not end")??;
            if syncs == Syncs::On {
                ensure!(verdicts.values().all(Verdict::is_good), "a promise is broken");
                println!("With syncs on, nothing was lost, doubled or wrong.");
            } else {
                let mut findings = verdicts.values().flat_map(|verdict| &verdict.findings);
                ensure!(findings.any(|(harm, _)| *harm == Harm::Lost), "nothing showed that syncs were off");
                println!("The checker noticed that syncs were off.");
            }
            Ok(())
        };
        judged.await.with_context(|| format!("the disk and the logs are in {}", folder.display()))?;
    }
    if !keep {
        fs::remove_dir_all(all)?;
    }
    Ok(())
}
