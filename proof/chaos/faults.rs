//! The faults, and the seeded order in which they come.

use std::{
    ops::RangeInclusive,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use local::{Daemon, Signal};
use nix::{sys::signal, unistd::Pid};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    cluster::{CONSUMERS, Cluster, OTHER_SERVICES, Server},
    link::Trouble,
    restore, rewind,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `kill -9` of a service's replica.
    Kill(&'static str),
    /// SIGSTOP, for longer than a lease and most often than a takeover.
    Freeze(&'static str),
    CrashBroker,
    FreezeBroker,
    CrashPostgres,
    Network(Server, Trouble),
    Rewind,
    Replay,
    ChangeRules,
    /// A consumer's ledger is dumped, and a moment later restored from that, under its running processes.
    Restore(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    /// Picks the replica, the consumer and the durations.
    seed: u64,
}

/// One of every fault.
pub fn deck() -> Vec<Kind> {
    let services = CONSUMERS.into_iter().chain(OTHER_SERVICES).flat_map(|name| [Kind::Kill(name), Kind::Freeze(name)]);
    let network = [Server::Broker, Server::Postgres, Server::Smtp, Server::Http].into_iter().flat_map(|server| {
        [Trouble::Cut, Trouble::Stall, Trouble::LoseReplies].map(|trouble| Kind::Network(server, trouble))
    });
    let servers = [Kind::CrashBroker, Kind::FreezeBroker, Kind::CrashPostgres];
    services
        .chain(network)
        .chain(servers)
        .chain(CONSUMERS.map(Kind::Restore))
        .chain([Kind::Rewind, Kind::Rewind, Kind::Replay, Kind::ChangeRules])
        .collect()
}

/// Deals the deck again and again, shuffled anew each time.
pub fn plan(mut deck: Vec<Kind>, count: usize, seed: u64) -> Vec<Fault> {
    let (mut random, mut faults) = (StdRng::seed_from_u64(seed), Vec::new());
    while faults.len() < count {
        deck.shuffle(&mut random);
        faults.extend(deck.iter().map(|&kind| Fault { kind, seed: random.random() }));
    }
    faults.truncate(count);
    faults
}

impl Fault {
    /// Returns when the fault is over, and what it stopped has been started again.
    pub async fn inflict(self, cluster: &Cluster) -> anyhow::Result<()> {
        let mut random = StdRng::seed_from_u64(self.seed);
        let (replica, share) = (random.random_range(0..2), random.random::<f64>());
        let seconds =
            |range: RangeInclusive<f64>| Duration::from_secs_f64(range.start() + share * (range.end() - range.start()));
        match self.kind {
            Kind::Kill(name) => {
                let mut service = cluster.services[name][replica].lock().await;
                alive(&mut service)?.end(Signal::SIGKILL);
                sleep(seconds(0.0..=1.5)).await;
                service.start()
            }
            Kind::Freeze(name) => freeze(&mut *cluster.services[name][replica].lock().await, seconds(3.5..=5.0)).await,
            Kind::FreezeBroker => freeze(&mut *cluster.broker.lock().await, seconds(1.0..=4.0)).await,
            Kind::CrashBroker => {
                let mut broker = cluster.broker.lock().await;
                alive(&mut broker)?.end(Signal::SIGKILL);
                broker.start_until(cluster.kind.ready()).await
            }
            Kind::CrashPostgres => crash_postgres(&mut *cluster.postgres.lock().await).await,
            Kind::Network(server, trouble) => {
                cluster.links[&server].suffer(trouble, seconds(0.2..=4.0)).await;
                Ok(())
            }
            Kind::Rewind => rewind::run(cluster, CONSUMERS[random.random_range(0..CONSUMERS.len())], share).await,
            Kind::Replay => replay(cluster).await,
            Kind::Restore(name) => restore::run(cluster, name, seconds(0.5..=3.0)).await,
            Kind::ChangeRules => change_rules(cluster, seconds(0.5..=2.0)).await,
        }
    }
}

/// Nothing restarts a process that ends by itself: that is a finding.
pub fn alive(daemon: &mut Daemon) -> anyhow::Result<&mut Daemon> {
    if let Some(status) = daemon.exit_status() {
        bail!("a process ended by itself, with {status}. Its last line: {}", daemon.log().lines().last().unwrap_or(""));
    }
    Ok(daemon)
}

/// Tries until it works, since other faults are under way.
pub async fn persist<T, F: Future<Output = anyhow::Result<T>>>(mut attempt: impl FnMut() -> F) -> anyhow::Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < Duration::from_secs(180) => sleep(Duration::from_millis(300)).await,
            result => return result.context("still so after three minutes"),
        }
    }
}

async fn freeze(daemon: &mut Daemon, time: Duration) -> anyhow::Result<()> {
    alive(daemon)?.signal(Signal::SIGSTOP);
    sleep(time).await;
    daemon.signal(Signal::SIGCONT);
    Ok(())
}

async fn crash_postgres(postgres: &mut Daemon) -> anyhow::Result<()> {
    // Stopped first, so that it starts no more backends, and the IDs of those that it has stay theirs.
    alive(postgres)?.signal(Signal::SIGSTOP);
    for backend in postgres.id().into_iter().flat_map(hooklatch_proof::children) {
        let _ = signal::kill(Pid::from_raw(backend as i32), Signal::SIGKILL);
    }
    postgres.end(Signal::SIGKILL);
    // It refuses to start while a dying backend still has the shared memory.
    for _ in 0..50 {
        if postgres.start_until("ready to accept connections").await.is_ok() {
            return Ok(());
        }
        sleep(Duration::from_millis(100)).await;
    }
    bail!("PostgreSQL did not start again")
}

/// Starts a replay of the last seconds' events, and returns once it has brought some to every effect.
async fn replay(cluster: &Cluster) -> anyhow::Result<()> {
    // A restore of the inbox would forget the replay.
    let _inbox = cluster.services["inbox"][0].lock().await;
    // It reaches further back each time that the inbox is too far behind to have any.
    for seconds in (8..).step_by(8).take(20) {
        let request = json!({ "filter": { "since": format!("{seconds}s") }, "note": "the crash campaign" });
        let path = format!(
            "replays/{}",
            persist(|| cluster.admin("replays", Some(&request))).await?["id"].as_str().unwrap_or_default()
        );
        let progress = persist(|| async {
            let replay = cluster.admin(&path, None).await?;
            ensure!(replay["state"] == "done" || replay["progress"]["handled"] != 0, "the replay has not begun");
            Ok(replay["progress"]["handled"] != 0)
        });
        if progress.await? {
            return Ok(());
        }
    }
    bail!("no replay did anything")
}

/// As a rolling upgrade does: `migrate`, and then one replica after the other, with traffic going on.
async fn change_rules(cluster: &Cluster, pause: Duration) -> anyhow::Result<()> {
    let [first, second] = &cluster.services["credits"];
    let mut replicas = [first.lock().await, second.lock().await];
    let generation = cluster.generation() + 1;
    persist(|| cluster.migrate(generation)).await?;
    for replica in &mut replicas {
        sleep(pause).await;
        alive(replica)?.signal(Signal::SIGTERM);
        while replica.exit_status().is_none() {
            sleep(Duration::from_millis(20)).await;
        }
        // One that had only just started is ended by the signal itself.
        let is_clean = |status: ExitStatus| status.success() || status.signal() == Some(Signal::SIGTERM as i32);
        ensure!(replica.exit_status().is_some_and(is_clean), "it stopped with {:?}", replica.exit_status());
        replica.start()?;
    }
    Ok(())
}
