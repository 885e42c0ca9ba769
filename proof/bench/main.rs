//! `make bench`: hooklatch and its rivals take turns at the same work. `docs/performance.md` has the method.

mod chart;
mod database;
mod events;
mod isolation;
mod load;
mod results;
mod systems;
mod targets;
mod trials;
mod usage;
mod workflows;

use std::{fs, path::PathBuf};

use clap::Parser;

use crate::{
    results::Results,
    systems::{Bench, System},
};

#[derive(Parser)]
struct Arguments {
    /// The hooklatch binary
    program: PathBuf,
    /// Where `bench/` is made, for the servers' data and the results. It must be on a real disk.
    #[arg(long, default_value = "target")]
    under: PathBuf,
    #[arg(long, value_delimiter = ',', default_value = "nats,kafka,node,restate,dbos")]
    systems: Vec<System>,
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "throughput,ingress,latency,round-trips,idle,history,trouble,chain,waiting"
    )]
    trials: Vec<Trial>,
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// The events of one measurement of throughput
    #[arg(long, default_value_t = 100_000)]
    events: u64,
    /// The events of the larger history
    #[arg(long, default_value_t = 5_000_000)]
    history: u64,
    /// The actions that wait, in the trial of that name
    #[arg(long, default_value_t = 1_000_000)]
    waiting: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Trial {
    Throughput,
    Ingress,
    Latency,
    RoundTrips,
    Idle,
    History,
    /// A locked row, missing rows, and two effects on the same rows
    Trouble,
    /// What marks cost an unrepeatable effect. It needs the build that `make bench-marks` makes.
    Marks,
    /// Three steps that follow one another
    Chain,
    /// Live events beside many actions that wait
    Waiting,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let folder = std::path::absolute(arguments.under.join("bench"))?;
    let data = folder.join("data");
    let _ = fs::remove_dir_all(&data);
    let (program, postgres) = (arguments.program.canonicalize()?, database::start(&data.join("postgres")).await?);
    let (bench, mut results) = (Bench { program, folder: data.clone(), postgres }, Results::default());

    // What was measured before a failure is still reported. The logs stay then.
    let ended = arguments.measure(&bench, &mut results).await;
    let report = format!("{}{}\n", results.markdown(), targets::table(&results));
    print!("\n{report}");
    fs::write(folder.join("results.md"), report)?;
    let bar = |system: &System| (system.name(), results.values("256 connections", system.name(), "effects/s"));
    let bars = Vec::from_iter(arguments.systems.iter().map(bar).filter(|(_, values)| !values.is_empty()));
    if !bars.is_empty() {
        fs::write(folder.join("chart.svg"), chart::svg("Effects per second at 256 connections", &bars))?;
    }
    drop(bench);
    ended?;
    Ok(fs::remove_dir_all(data)?)
}

impl Arguments {
    async fn measure(&self, bench: &Bench, results: &mut Results) -> anyhow::Result<()> {
        let events = self.events.next_multiple_of(events::TICK);
        for &trial in &self.trials {
            if trial == Trial::History {
                let history = self.history.next_multiple_of(50 * events::TICK);
                trials::history(bench, history, events, self.rounds, results).await?;
            }
            if trial == Trial::Waiting {
                workflows::waiting(bench, self.waiting.next_multiple_of(events::TICK), events, results).await?;
            }
            for round in 0..self.rounds {
                match trial {
                    Trial::Trouble => isolation::trouble(bench, events, round, results).await?,
                    Trial::Marks => isolation::marks(bench, events / 10, round, results).await?,
                    _ => {}
                }
            }
            // Each round starts with another system.
            let turns = |round| {
                self.systems.iter().cycle().skip(round).take(self.systems.len()).map(move |system| (round, *system))
            };
            for (round, system) in (0..self.rounds as usize).flat_map(turns) {
                match trial {
                    Trial::Throughput => trials::throughput(bench, system, events, results).await?,
                    Trial::Ingress if !system.is_engine() => trials::ingress(bench, system, events, results).await?,
                    Trial::Chain if system != System::Node => workflows::chain(bench, system, events, results).await?,
                    Trial::Latency => trials::latency(bench, system, results).await?,
                    Trial::RoundTrips if round == 0 && system == System::Nats => {
                        trials::round_trips(bench, results).await?
                    }
                    Trial::Idle if round == 0 && !system.is_engine() => trials::idle(bench, system, results).await?,
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
