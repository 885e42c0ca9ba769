//! The faults, and the seeded order in which they come.

mod changes;
mod operator;
mod processes;
mod restores;
mod rewind;

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use anyhow::ensure;
pub use operator::Interventions;
pub use processes::alive;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{
    cluster::{CONSUMERS, Cluster, OTHER_SERVICES, Server},
    link::Trouble,
    patience::PATIENCE,
    sender::Sender,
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
    /// A consumer's ledger is dumped, and a moment later restored from that, under its running processes.
    Restore(&'static str),
    FailOver,
    RestoreBroker,
    Rewind,
    Replay,
    ChangeRules,
    RaiseVersion,
    Upgrade,
    ResolveUnknown,
    Dismiss,
    Erase,
    Import,
    Prune,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    /// Picks the replica, the consumer and the durations.
    pub seed: u64,
}

/// Whether a fault was seen to do what it is meant to, such as cutting a connection or losing a commit.
type HasStruck = anyhow::Result<bool>;

/// One of every fault but the upgrade.
pub fn deck() -> Vec<Kind> {
    use Kind::*;
    let services = CONSUMERS.into_iter().chain(OTHER_SERVICES).flat_map(|name| [Kill(name), Freeze(name)]);
    let network = [Server::Broker, Server::Postgres, Server::Smtp, Server::Http].into_iter().flat_map(|server| {
        [Trouble::Cut, Trouble::Stall, Trouble::LoseReplies].map(|trouble| Network(server, trouble))
    });
    let servers = [CrashBroker, FreezeBroker, CrashPostgres, FailOver, RestoreBroker];
    let people = [Rewind, Replay, ChangeRules, RaiseVersion, ResolveUnknown, Dismiss, Erase, Import, Prune];
    services.chain(network).chain(CONSUMERS.map(Restore)).chain(servers).chain(people).collect()
}

/// Takes the whole deck, then three rounds of its quick faults, and so on, and shuffles what it has taken. The quick ones need no
/// operator or copy of the data, and are the most common in life.
pub fn plan(deck: Vec<Kind>, count: usize, seed: u64) -> Vec<Fault> {
    use Kind::*;
    let is_quick =
        |kind: &Kind| matches!(kind, Kill(_) | Freeze(_) | Network(..) | CrashBroker | FreezeBroker | CrashPostgres);
    let quick = Vec::from_iter(deck.iter().copied().filter(is_quick));
    let dealt = [&deck, &quick, &quick, &quick].into_iter().flatten().cycle().take(count);
    let (mut kinds, mut random) = (Vec::from_iter(dealt.copied()), StdRng::seed_from_u64(seed));
    kinds.shuffle(&mut random);
    kinds.into_iter().map(|kind| Fault { kind, seed: random.random() }).collect()
}

impl Fault {
    /// Tries until it has struck, and gives how often it missed. By then, what it stopped has been started again.
    pub async fn inflict(self, cluster: &Cluster, sender: &Sender) -> anyhow::Result<usize> {
        let (mut random, started, mut misses) = (StdRng::seed_from_u64(self.seed), Instant::now(), 0);
        while !self.attempt(cluster, sender, &mut random).await? {
            ensure!(started.elapsed() < 2 * PATIENCE, "it never struck");
            misses += 1;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(misses)
    }

    async fn attempt(self, cluster: &Cluster, sender: &Sender, random: &mut StdRng) -> HasStruck {
        let (replica, share) = (random.random_range(0..2), random.random::<f64>());
        let seconds =
            |range: RangeInclusive<f64>| Duration::from_secs_f64(range.start() + share * (range.end() - range.start()));
        let pick = |names: &[&'static str]| names[(share * names.len() as f64) as usize];
        match self.kind {
            Kind::Kill(name) => {
                processes::kill(&mut *cluster.services[name][replica].lock().await, seconds(0.0..=1.5)).await
            }
            Kind::Freeze(name) => {
                processes::freeze(&mut *cluster.services[name][replica].lock().await, seconds(3.5..=5.0)).await
            }
            Kind::FreezeBroker => processes::freeze(&mut *cluster.broker.lock().await, seconds(1.0..=4.0)).await,
            Kind::CrashBroker => processes::crash_broker(cluster).await,
            Kind::CrashPostgres => processes::crash_postgres(&mut cluster.postgres.lock().await.daemon).await,
            Kind::Network(server, trouble) => Ok(cluster.links[&server].suffer(trouble, seconds(0.2..=4.0)).await),
            Kind::Restore(name) => restores::ledger(cluster, name, seconds(0.5..=3.0)).await,
            Kind::FailOver => restores::fail_over(cluster, seconds(0.5..=2.0)).await,
            Kind::RestoreBroker => restores::broker(cluster, sender, seconds(0.5..=2.0)).await,
            Kind::Rewind => rewind::run(cluster, pick(&CONSUMERS), random.random()).await,
            Kind::Replay => changes::replay(cluster).await,
            Kind::ChangeRules => changes::change_rules(cluster, seconds(0.5..=2.0)).await,
            Kind::RaiseVersion => changes::raise_version(cluster, seconds(0.5..=2.0)).await,
            Kind::Upgrade => changes::upgrade(cluster, sender).await,
            Kind::ResolveUnknown => operator::resolve_unknown(cluster, sender).await,
            Kind::Dismiss => operator::dismiss(cluster, sender, pick(&["mail", "plain"])).await,
            Kind::Erase => operator::erase(cluster, sender).await,
            Kind::Import => operator::import(cluster, sender, random.random()).await,
            Kind::Prune => operator::prune(cluster, pick(&["mail", "plain", "keyed", "contacts", "access"])).await,
        }
    }
}
