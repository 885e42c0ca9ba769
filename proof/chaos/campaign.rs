//! One run: traffic and faults in step, then rest, then the verdict.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use futures_util::{StreamExt, TryStreamExt, stream};
use hooklatch_proof::BrokerKind;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::{
    check::{Harm, Verdict},
    cluster::Cluster,
    evidence,
    faults::{self, Fault, Kind},
    sender::Sender,
    traffic::Traffic,
};

/// Traffic comes in bursts, this far apart.
const TICK: Duration = Duration::from_millis(100);

/// How long the system may go without getting any further.
const PATIENCE: Duration = Duration::from_secs(180);

pub struct Campaign {
    pub broker: BrokerKind,
    pub seed: u64,
    pub deliveries: u64,
    /// The most that are sent in a second.
    pub rate: u64,
    /// The share of invoices for each remote effect.
    pub remote: f64,
    pub faults: Vec<Fault>,
    pub faults_at_once: usize,
    pub disabled_guard: Option<String>,
}

impl Campaign {
    /// `folder` is emptied first, and then has the servers' data and every log.
    pub async fn run(&self, program: &Path, folder: &Path) -> anyhow::Result<BTreeMap<&'static str, Verdict>> {
        let limit = Duration::from_secs(600 + self.deliveries / 100 + 10 * self.faults.len() as u64);
        timeout(limit, self.play(program, folder)).await.context("the campaign did not end")?
    }

    async fn play(&self, program: &Path, folder: &Path) -> anyhow::Result<BTreeMap<&'static str, Verdict>> {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        let cluster = Cluster::start(program, folder, self.broker, self.disabled_guard.clone()).await?;
        faults::persist(|| cluster.ensure_rest()).await?;
        let (log, started) = (folder.join("sender.jsonl"), Instant::now());
        let sender = Sender::new(Traffic::new(self.seed, self.remote), &log)?;
        let fault_log = File::create(folder.join("faults.log"))?;
        tokio::try_join!(sender.run(&cluster, self.deliveries), self.disturb(&cluster, &sender, &fault_log))?;

        await_rest(&cluster).await?;
        for replica in cluster.services.values().flatten() {
            faults::alive(&mut *replica.lock().await)?;
        }
        let verdicts = evidence::examine(&cluster, &log).await?;
        println!(
            "\n{:?}, seed {}: {} deliveries answered 200, {} attempts that were not, {} faults, {:.0} s\n{}",
            self.broker,
            self.seed,
            sender.accepted.load(Relaxed),
            sender.refused.load(Relaxed),
            self.faults.len(),
            started.elapsed().as_secs_f64(),
            table(&verdicts)
        );
        let (noticed, events) = cluster.restores().await?;
        let inflicted = self.faults.iter().filter(|fault| matches!(fault.kind, Kind::Restore(_))).count();
        println!("{noticed} of {inflicted} restores had lost something, and {events} events were read again.");
        ensure!(noticed <= inflicted, "a restore was reported that did not happen");
        ensure!(noticed > 0 || inflicted == 0, "no restore was noticed");
        let gaps = cluster.gaps().await?;
        ensure!(gaps.is_empty(), "gaps were reported: {gaps:?}");
        Ok(verdicts)
    }

    /// The faults are spread evenly over the deliveries. Each starts amid traffic, which goes on halfway to the next.
    async fn disturb(&self, cluster: &Cluster, sender: &Sender, log: &File) -> anyhow::Result<()> {
        let reach = |halves: usize| self.deliveries * halves as u64 / (2 * self.faults.len() as u64 + 1);
        let goal = AtomicU64::new(0);
        let paced = stream::iter(self.faults.iter().enumerate()).then(async |(index, fault)| {
            let place = reach(2 * index + 1);
            goal.store(place, Relaxed);
            sender.allowed.subscribe().wait_for(|allowed| *allowed >= place).await?;
            goal.store(reach(2 * index + 2), Relaxed);
            anyhow::Ok((index, fault))
        });
        let inflict = async |(index, fault): (usize, &Fault)| {
            let (mut log, accepted) = (log, sender.accepted.load(Relaxed));
            writeln!(log, "{:.3} {index} {:?} after {accepted} deliveries", hooklatch_proof::now(), fault.kind)?;
            if (index + 1) % 50 == 0 {
                eprintln!("{} faults, {accepted} deliveries", index + 1);
            }
            fault.inflict(cluster).await.with_context(|| format!("fault {index}, {:?}", fault.kind))
        };
        let faults = async {
            paced.try_for_each_concurrent(self.faults_at_once, inflict).await?;
            goal.store(self.deliveries, Relaxed);
            Ok(writeln!({ log }, "{:.3} the faults are over", hooklatch_proof::now())?)
        };
        tokio::try_join!(faults, self.pace(sender, &goal)).map(drop)
    }

    /// Lets the sender go on at the campaign's rate, but never past `goal`.
    async fn pace(&self, sender: &Sender, goal: &AtomicU64) -> anyhow::Result<()> {
        let (mut ticks, step) = (interval(TICK), (self.rate as f64 * TICK.as_secs_f64()).ceil() as u64);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut moved = Instant::now();
        while *sender.allowed.borrow() < self.deliveries {
            ticks.tick().await;
            // While nothing is accepted, a second's traffic waits, and the faults that belong to it still come.
            if *sender.allowed.borrow() < sender.accepted.load(Relaxed) + self.rate {
                sender.allowed.send_modify(|allowed| *allowed = goal.load(Relaxed).min(*allowed + step));
                moved = Instant::now();
            }
            ensure!(moved.elapsed() < PATIENCE, "ingress has stopped accepting");
        }
        Ok(())
    }
}

/// Rest has to be seen twice, as one look reads several ledgers and the broker at different moments.
async fn await_rest(cluster: &Cluster) -> anyhow::Result<()> {
    let (mut rests, mut work, mut moved) = (0, String::new(), Instant::now());
    while rests < 2 {
        match cluster.ensure_rest().await.map_err(|error| error.to_string()) {
            Ok(()) => rests += 1,
            Err(left) if left != work => (rests, work, moved) = (0, left, Instant::now()),
            Err(_) => {
                rests = 0;
                ensure!(moved.elapsed() < PATIENCE, "the system is stuck: {work}");
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

fn table(verdicts: &BTreeMap<&str, Verdict>) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header([
        "Destination",
        "Expected",
        "Lost",
        "Doubled",
        "Wrong",
        "Unknown",
        "Of those absent",
        "For example",
    ]);
    for (name, verdict) in verdicts {
        let count = |harm| verdict.findings.iter().filter(|(found, _)| *found == harm).count();
        let [lost, doubled, wrong] = [Harm::Lost, Harm::Doubled, Harm::Wrong].map(count);
        let numbers = [verdict.expected, lost, doubled, wrong, verdict.unknown, verdict.unknown_and_absent];
        let example = verdict.findings.first().map(|(_, object)| object.clone());
        table.add_row([name.to_string()].into_iter().chain(numbers.map(|number| number.to_string())).chain(example));
    }
    table
}
