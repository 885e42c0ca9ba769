//! Takes actions through their gates: it gathers what they have waited for, fetches, and has the planner make their inputs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use envelope::{Envelope, Key};
use jiff::Timestamp;
use ledger::{
    Error, Transaction, column,
    effect::{Caution, Turn, gates, transact_with},
};
use machine::{Answer, Command, Gathered, Origin, Preparation};
use provider_api::Api;
use stream::Stream;
use telemetry::Shutdown;
use tokio::task::JoinSet;

use super::{BUSY_POLL, POLL, Runtime, reading::Reading};
use crate::planner::{Known, Next};

/// Each may hold awaited events of up to a megabyte.
const BATCH: usize = 100;

/// A process fetches for as many actions at once as its sources' rate lets start within this time.
const HORIZON: Duration = Duration::from_secs(2);
const MOST_FETCHING: usize = 32;

pub(super) struct Preparer {
    pub runtime: Arc<Runtime>,
    /// By the source's name in keys.
    pub apis: HashMap<String, Api>,
    pub stream: Arc<dyn Stream>,
    /// The effect's name on the broker.
    pub consumer: String,
    /// Only a process with the rules on record may plan.
    pub rules_hash: Key,
    /// The longest that it sleeps.
    pub poll: Duration,
    pub reading: Mutex<Reading>,
}

/// An action whose input is to be made.
struct Job {
    action: Origin,
    version: u32,
    event: Arc<Envelope>,
    known: Known,
}

impl Preparer {
    /// Actions that fetch have a loop of their own, so that the others never wait for a provider.
    pub async fn run(self: Arc<Self>, fetches: bool, shutdown: Shutdown) {
        let pace = self.apis.values().map(|api| api.settings().pace).max().unwrap_or(HORIZON);
        let most = (HORIZON.div_duration_f64(pace) as usize).clamp(1, MOST_FETCHING);
        let (mut fetching, wake) = (JoinSet::new(), &self.runtime.wake_preparer[usize::from(fetches)]);
        let run = async {
            loop {
                while fetching.try_join_next().is_some() {}
                if fetching.len() == most {
                    fetching.join_next().await;
                    continue;
                }
                // The worker's condition already reports a database that is down.
                let gathered =
                    consumer::in_time(self.gather(fetches, if fetches { most - fetching.len() } else { BATCH }));
                let (jobs, wait) = gathered.await.unwrap_or((Vec::new(), POLL));
                if fetches {
                    jobs.into_iter().for_each(|job| _ = fetching.spawn(self.clone().prepare(vec![job])));
                } else {
                    self.clone().prepare(jobs).await;
                }
                let _ = tokio::time::timeout(wait, wake.notified()).await;
            }
        };
        shutdown.run_until_cancelled(run).await;
    }

    /// Also gives how long to wait before looking again.
    async fn gather(&self, fetches: bool, limit: usize) -> Result<(Vec<Job>, Duration), Error> {
        let (mut tx, now) = (self.runtime.ledger.begin().await?, Timestamp::now());
        let [plain, cancellable] = gates::next_due(&mut tx, fetches).await?;
        let next = plain.into_iter().chain(cancellable).min();
        if next.is_none_or(|at| at > now) {
            return Ok((Vec::new(), next.map_or(self.poll, |at| at.duration_since(now).unsigned_abs().min(self.poll))));
        }
        if cancellable.is_some_and(|at| (self.reading.lock().unwrap().until..=now).contains(&at)) {
            tx.during(self.ask_broker()).await?;
        }
        let (now, read_until) = (Timestamp::now(), self.reading.lock().unwrap().until);
        let keys = gates::due(&mut tx, fetches, limit, (now, read_until)).await?;
        if keys.is_empty() {
            return Ok((Vec::new(), 2 * BUSY_POLL));
        }
        let mut turn = self.transact(tx, column(&keys, |key| Command::Gather(*key, read_until))).await?;
        let answers = std::mem::take(&mut turn.answers);
        let wait = if answers.iter().all(Result::is_err) { POLL } else { Duration::ZERO };
        let gathered = |(key, answer)| if let Ok(Answer::Gathered(all)) = answer { Some((key, all)) } else { None };
        let gathered = Vec::from_iter(keys.into_iter().zip(answers).filter_map(gathered));

        let mut events = turn.events(&column(&gathered, |(key, _)| *key)).await?;
        let signals = gathered.iter().flat_map(|(_, all)| &all.awaited).map(|(_, signal)| *signal);
        let bodies = gates::bodies(&mut turn.tx, &Vec::from_iter(signals)).await?;
        let (_, slice) = turn.commit().await?;
        self.runtime.report(&slice).await;
        let job = |(key, Gathered { awaited, version })| {
            let known = awaited.into_iter().filter_map(|(name, signal)| Some((name, bodies.get(&signal)?.clone())));
            let action = slice.action(key)?.origin().clone();
            Some(Job { action, version, event: events.remove(&key)?, known: known.collect() })
        };
        Ok((gathered.into_iter().filter_map(job).collect(), wait))
    }

    /// A message is acknowledged only after its commit, so the oldest that is not says how far the ledger has read.
    async fn ask_broker(&self) {
        let asked_at = Timestamp::now();
        let Ok(backlog) = self.stream.backlog(&self.consumer).await else { return };
        if let Some(reached) = if backlog.messages == 0 { Some(asked_at) } else { backlog.oldest } {
            self.reading.lock().unwrap().note(reached, asked_at);
        }
    }

    /// After a failure, the actions are gathered again when their leases end.
    async fn prepare(self: Arc<Self>, jobs: Vec<Job>) {
        let mut commands = Vec::new();
        for job in jobs {
            commands.push(Command::Prepare(job.action.key, job.version, self.make_input(job).await));
        }
        let record =
            || async { self.transact(self.runtime.ledger.begin().await?, commands.clone()).await?.commit().await };
        if !commands.is_empty()
            && let Ok((_, slice)) = consumer::in_time(ledger::retry_races(record)).await
        {
            self.runtime.report(&slice).await;
        }
    }

    async fn make_input(&self, mut job: Job) -> Preparation {
        loop {
            let (name, api, path) = match self.runtime.planner.resume(&job.event, &job.action, &job.known) {
                Next::Ready(preparation) => return preparation,
                Next::Fetch { name, source, path } => (name, &self.apis[&source], path),
            };
            let failed = |reason: &str, retry_after| Preparation::NotFetched {
                detail: format!("`fetch.{name}` failed: {reason}").into(),
                retry_after,
            };
            match consumer::in_time(self.reserve(api)).await {
                Ok(wait) => tokio::time::sleep(wait).await,
                Err(error) => return failed(&error.to_string(), Some(Duration::ZERO)),
            }
            match api.fetch(&path, &job.event).await {
                Ok(answer) => job.known.push((name, answer)),
                Err(failure) => {
                    return failed(&failure.reason, failure.may_pass().then(|| failure.wait.unwrap_or_default()));
                }
            }
        }
    }

    /// How long until it is this fetch's turn under the source's rate.
    async fn reserve(&self, api: &Api) -> Result<Duration, Error> {
        let mut tx = self.runtime.ledger.begin().await?;
        let wait = gates::reserve(&mut tx, &api.source.scope.source, api.settings().pace).await?;
        tx.commit().await.map(|()| wait)
    }

    async fn transact(&self, tx: Transaction, commands: Vec<Command>) -> Result<Turn<'_>, Error> {
        let caution = Caution { rules_hash: Some(self.rules_hash), ..Caution::default() };
        transact_with(tx, commands, &self.runtime.policy, Timestamp::now(), caution).await
    }
}
