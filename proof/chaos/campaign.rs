//! One run: traffic and faults in step, then rest, then the verdict.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use hooklatch_proof::BrokerKind;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::{
    cluster::Cluster,
    evidence,
    faults::{self, Fault, Kind},
    patience::{PATIENCE, persist},
    report::Report,
    sender::Sender,
    traffic::Traffic,
};

/// Traffic comes in bursts, this far apart.
const TICK: Duration = Duration::from_millis(500);

pub struct Campaign {
    pub broker: BrokerKind,
    pub seed: u64,
    /// At least so many. Traffic goes on until the last fault has struck.
    pub deliveries: u64,
    /// The most that are sent in a second.
    pub rate: u64,
    /// The share of events for each remote effect.
    pub remote: f64,
    pub faults: Vec<Fault>,
    pub faults_at_once: usize,
    pub disabled_guard: Option<String>,
    /// The program to begin with, if there is to be an upgrade.
    pub old_program: Option<PathBuf>,
}

impl Campaign {
    /// `folder` is emptied first, and then has the servers' data and every log.
    pub async fn run(&self, program: &Path, folder: &Path) -> anyhow::Result<Report> {
        let limit = Duration::from_secs(600 + self.deliveries / 100 + 10 * self.faults.len() as u64);
        timeout(limit, self.play(program, folder)).await.context("the campaign did not end")?
    }

    async fn play(&self, program: &Path, folder: &Path) -> anyhow::Result<Report> {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        let cluster = Cluster::start(self, program, folder).await?;
        persist(|| cluster.ensure_rest()).await?;
        let (sender, started) = (Sender::new(Traffic::new(self.seed, self.remote)), Instant::now());
        let ((), misses) = tokio::try_join!(sender.run(&cluster), self.disturb(&cluster, &sender))?;

        let log = sender.log_from(0);
        fs::write(folder.join("sender.json"), serde_json::to_vec(&log)?)?;
        await_rest(&cluster).await?;
        for replica in cluster.services.values().flatten() {
            faults::alive(&mut *replica.lock().await)?;
        }
        let mut report = Report {
            deliveries: sender.accepted.load(Relaxed),
            refusals: sender.refused.load(Relaxed),
            verdicts: evidence::examine(&cluster, &log).await?,
            time: started.elapsed(),
            misses,
            ..Report::default()
        };
        let upgrade = self.old_program.as_ref().map(|_| Kind::Upgrade);
        self.faults.iter().map(|fault| fault.kind).chain(upgrade).for_each(|kind| report.count(kind));
        println!("\n{:?}, seed {}: {report}", self.broker, self.seed);
        self.ensure_true_alarms(&cluster).await.map(|()| report)
    }

    async fn ensure_true_alarms(&self, cluster: &Cluster) -> anyhow::Result<()> {
        let has = |is_kind: &dyn Fn(Kind) -> bool| self.faults.iter().any(|fault| is_kind(fault.kind));
        for consumer in cluster.consumers().await? {
            let name = consumer["name"].as_str().unwrap_or_default();
            let was_restored = has(&|kind| kind == Kind::FailOver || matches!(kind, Kind::Restore(of) if of == name));
            let (restores, gaps) = (&consumer["restores"], &consumer["gaps"]);
            ensure!(was_restored != restores[0].is_null(), "{name} reports these restores, which is wrong: {restores}");
            let is_true =
                |gap: &serde_json::Value| gap["kind"] == "truncated" && has(&|kind| kind == Kind::RestoreBroker);
            ensure!(gaps.as_array().into_iter().flatten().all(is_true), "{name} reports a false gap: {gaps}");
        }
        Ok(())
    }

    /// Spreads the faults evenly over the deliveries, and gives how many tries missed.
    async fn disturb(&self, cluster: &Cluster, sender: &Sender) -> anyhow::Result<usize> {
        let (log, goal, misses) =
            (File::create(cluster.folder().join("faults.log"))?, AtomicU64::new(0), AtomicUsize::new(0));
        let note = |text: String| writeln!(&log, "{:.3} {text}", hooklatch_proof::now());
        let reach = async |place: u64| {
            goal.store(place, Relaxed);
            while sender.accepted.load(Relaxed) < place {
                sleep(TICK / 10).await;
            }
        };
        let inflict = async |(index, fault): (usize, Fault)| {
            note(format!("{index} {:?} after {} deliveries", fault.kind, sender.accepted.load(Relaxed)))?;
            let missed =
                fault.inflict(cluster, sender).await.with_context(|| format!("fault {index}, {:?}", fault.kind))?;
            misses.fetch_add(missed, Relaxed);
            anyhow::Ok(note(format!("{index} has struck, after {missed} misses"))?)
        };
        let faults = async {
            // The old program is known to fail under some of the faults, so the upgrade comes first.
            let start = if self.old_program.is_some() { self.deliveries / 20 } else { 0 };
            if self.old_program.is_some() {
                reach(start).await;
                goal.store(2 * start, Relaxed);
                inflict((0, Fault { kind: Kind::Upgrade, seed: 0 })).await?;
            }
            let place =
                |number: usize| start + (self.deliveries - start) * number as u64 / (self.faults.len() as u64 + 1);
            let paced = stream::iter((1..).zip(&self.faults)).then(async |(number, fault)| {
                reach(place(number)).await;
                goal.store(place(number + 1), Relaxed);
                anyhow::Ok((number, *fault))
            });
            paced.try_for_each_concurrent(self.faults_at_once, &inflict).await?;
            reach(self.deliveries).await;
            anyhow::Ok(note("the faults are over".into())?)
        };
        tokio::select! {
            result = faults => result?,
            result = self.pace(sender, &goal) => result?,
        }
        sender.allowed.close();
        Ok(misses.into_inner())
    }

    /// Lets the sender go at the campaign's rate. Past `goal` it is ahead of the faults, and slows down.
    async fn pace(&self, sender: &Sender, goal: &AtomicU64) -> anyhow::Result<()> {
        let (mut ticks, mut accepted, mut moved) = (interval(TICK), 0, Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if sender.accepted.load(Relaxed) > accepted {
                (accepted, moved) = (sender.accepted.load(Relaxed), Instant::now());
            }
            ensure!(moved.elapsed() < PATIENCE, "ingress has stopped accepting");
            let rate = if accepted < goal.load(Relaxed) { self.rate } else { self.rate.min(200) };
            if sender.allowed.available_permits() == 0 {
                sender.allowed.add_permits((rate as f64 * TICK.as_secs_f64()).ceil() as usize);
            }
        }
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
