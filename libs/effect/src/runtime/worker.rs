//! Attempts at a remote destination. No transaction spans a call: the worker commits a lease, calls, and then reports.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use consumer::in_time;
use envelope::{EffectKey, Key, LeaseId};
use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use ledger::{
    Error, Transaction, column,
    effect::{
        lanes::{self, Due},
        pauses,
        queue::{self, INPUT_BYTES},
    },
};
use machine::{Action, Answer, Command, Guarantee, Lane, Outcome, Status};
use telemetry::{Condition, Shutdown};
use tokio::{task::JoinSet, time::Instant};

use super::{
    BUSY_POLL, POLL, Runtime,
    breaker::{Access, Breaker, Observation},
    remote::{self, Call},
    turns::Turns,
};
use crate::{
    attempt::{self, Lease, Raw},
    settings::Calls,
};

/// The lanes that one query lists. Where there are more, the next query goes on from there.
const LANES: usize = 1000;

/// While the worker has work, this is the longest that a new lane goes unnoticed.
const LIST_EVERY: Duration = Duration::from_millis(100);

/// Under `rate`, a worker takes the calls that may start within this time.
const HORIZON: Duration = Duration::from_millis(100);

/// Whether the broker has the marks of some attempts.
type Marked = futures_util::future::Shared<BoxFuture<'static, Result<(), stream::Error>>>;

/// An attempt whose call is out.
struct Running {
    lease: LeaseId,
    seen: Observation,
    first_attempt_at: Option<Timestamp>,
    size: usize,
}

pub(super) struct Worker {
    runtime: Arc<Runtime>,
    client: Arc<dyn Call>,
    settings: Calls,
    breaker: Breaker,
    turns: Turns,
    /// Where the next listing of lanes starts, and when it is due.
    listing: (Option<Lane>, Instant),
    calls: JoinSet<Vec<(EffectKey, Outcome)>>,
    running: HashMap<EffectKey, Running>,
    /// Kept until they are stored, through a database outage too: dropped, a mail that went would become unknown.
    reports: Vec<Command>,
    next_upkeep: Instant,
    was_paused: bool,
    has_just_probed: bool,
    last_resume: Option<i64>,
}

impl Worker {
    pub fn new(runtime: Arc<Runtime>, client: Arc<dyn Call>, settings: Calls) -> Self {
        Self {
            breaker: Breaker::new(runtime.policy.clone()),
            turns: Turns::new(settings.concurrency, settings.batch),
            listing: (None, Instant::now()),
            calls: JoinSet::new(),
            running: HashMap::new(),
            reports: Vec::new(),
            next_upkeep: Instant::now(),
            was_paused: false,
            has_just_probed: false,
            last_resume: None,
            runtime,
            client,
            settings,
        }
    }

    pub async fn run(mut self, condition: Condition, shutdown: Shutdown) {
        loop {
            let is_draining = shutdown.is_cancelled();
            let wait = in_time(self.step(is_draining)).await;
            match (&wait, self.breaker.reason()) {
                (Err(error), _) => condition.failing(error.to_string()),
                (_, Some(reason)) => condition.failing(format!("paused: {reason}")),
                _ => condition.ok(),
            }
            if is_draining && self.calls.is_empty() && self.reports.is_empty() {
                // Whatever this leaves stays in the ledger, for the next process to relay.
                let _ = self.runtime.marks.relay().await;
                return;
            }

            let wait = wait.map_or(POLL / 4, |wait| wait.min(self.next_upkeep - Instant::now()));
            tokio::select! {
                Some(Ok(ended)) = self.calls.join_next() => self.observe(ended),
                () = self.runtime.wake.notified() => {}
                () = tokio::time::sleep(wait) => {}
                () = shutdown.cancelled(), if !is_draining => {}
            }
            while let Some(Ok(ended)) = self.calls.try_join_next() {
                self.observe(ended);
            }
        }
    }

    /// Gives how long to wait if nothing wakes the worker.
    async fn step(&mut self, is_draining: bool) -> Result<Duration, Error> {
        self.record().await?;
        if Instant::now() >= self.next_upkeep {
            self.upkeep().await?;
            self.next_upkeep = Instant::now() + POLL.min(self.runtime.policy.lease / 4);
        }
        let mut free_calls = self.settings.concurrency.saturating_sub(self.calls.len());
        if is_draining || free_calls == 0 || self.bytes() >= INPUT_BYTES {
            return Ok(POLL);
        }

        let mut tx = self.runtime.ledger.begin().await?;
        let (mut first_start, interval) = (Duration::ZERO, self.settings.rate.map(|rate| rate.interval));
        if let Some(interval) = interval {
            first_start = lanes::next_call(&mut tx, interval).await?;
            let Some(time) = HORIZON.checked_sub(first_start) else { return Ok(first_start - HORIZON / 2) };
            free_calls = free_calls.min(1 + time.div_duration_f64(interval) as usize);
        }
        let (due, is_probe) = self.choose(&mut tx, free_calls * self.settings.batch).await?;
        if due.is_empty() {
            return Ok(self.idle_for());
        }
        let start_of = |call: usize| first_start + interval.unwrap_or_default() * call as u32;
        if interval.is_some() {
            lanes::reserve_calls(&mut tx, start_of((due.len() - 1) / self.settings.batch)).await?;
        }

        let (reserved_at, Some((attempts, marked))) = (Instant::now(), self.lease(tx, &due, is_probe).await?) else {
            return Ok(POLL);
        };
        for (call, attempts) in attempts.chunks(self.settings.batch).enumerate() {
            self.call(attempts.to_vec(), marked.clone(), interval.map(|_| reserved_at + start_of(call)));
        }
        Ok(Duration::ZERO)
    }

    fn bytes(&self) -> usize {
        self.running.values().map(|running| running.size).sum()
    }

    /// Locks up to `free` due actions, or one probe, and says which it was.
    async fn choose(&mut self, tx: &mut Transaction, free: usize) -> Result<(Vec<Due>, bool), Error> {
        let deal =
            |worker: &Self| worker.turns.deal(free, |lane| worker.breaker.access(lane) == Access::Open, Instant::now());
        let mut wanted = if Instant::now() < self.listing.1 { deal(self) } else { Vec::new() };
        let is_listed = wanted.is_empty();
        if is_listed {
            self.list_lanes(tx).await?;
            wanted = deal(self);
        }
        let now = Instant::now();
        let may_probe = |(lane, due): &(Lane, Instant)| matches!(self.breaker.access(*lane), Access::ProbeAt(at) if at.max(*due) <= now);
        let probes = Vec::from_iter(self.turns.due().filter(may_probe).map(|(lane, _)| lane));
        // Probes are likely to hang, so they get a quarter of the calls at most, and never two turns in a row.
        let probing = self.running.values().filter(|running| running.seen.is_probe).count();
        let has_room = probing < self.settings.concurrency.div_ceil(4) && (wanted.is_empty() || !self.has_just_probed);
        let probe =
            if probes.is_empty() || !has_room { None } else { lanes::probe(tx, &probes, Timestamp::now()).await? };

        let is_probe = probe.is_some();
        self.has_just_probed = is_probe;
        let mut due = Vec::from_iter(probe);
        if !is_probe && !wanted.is_empty() {
            due = lanes::take(tx, &wanted, Timestamp::now()).await?;
            let is_short = |(lane, count): &&(Lane, usize)| due.iter().filter(|due| due.lane == *lane).count() < *count;
            wanted.iter().filter(is_short).for_each(|(lane, _)| self.turns.exhaust(*lane));
        }
        // After a stall, an action can be pending again while this worker's call for it is still out.
        due.retain(|due| !self.running.contains_key(&due.key));
        // A large input may pass the limit alone, or it would wait for ever.
        let mut bytes = self.bytes();
        due.retain(|due| {
            let fits = bytes < INPUT_BYTES;
            bytes += due.size;
            fits
        });
        // The list may have been out of date, and is made anew at once. If it was new, another process has the actions.
        if due.is_empty() && !is_listed {
            self.listing.1 = now;
            self.runtime.wake.notify_one();
        }
        Ok((due, is_probe))
    }

    async fn list_lanes(&mut self, tx: &mut Transaction) -> Result<(), Error> {
        let (after, lanes) = (self.listing.0, lanes::list(tx, self.listing.0, LANES).await?);
        let (until, now, time) = (lanes.get(LANES - 1).map(|(lane, _)| *lane), Instant::now(), Timestamp::now());
        let wait = |at: Timestamp| Duration::try_from(at.duration_since(time)).unwrap_or_default();
        self.turns.update((after, until), lanes.into_iter().map(|(lane, at)| (lane, now + wait(at))));
        self.breaker.keep_only(self.turns.in_use(), now);
        self.listing = (until, now + LIST_EVERY);
        Ok(())
    }

    /// How long until a lane that the worker knows of may have something for it.
    fn idle_for(&self) -> Duration {
        let next = |(lane, due): (Lane, Instant)| match self.breaker.access(lane) {
            Access::Open => Some(due),
            Access::ProbeAt(at) => Some(at.max(due)),
            Access::Closed => None,
        };
        let next = self.turns.due().filter_map(next).chain(self.listing.0.map(|_| self.listing.1)).min();
        next.map_or(POLL, |at| (at - Instant::now()).clamp(BUSY_POLL, POLL))
    }

    /// Commits the leases, and starts to publish their marks. Nothing if the machine refuses them all, as during a pause.
    async fn lease(
        &mut self,
        tx: Transaction,
        due: &[Due],
        is_probe: bool,
    ) -> Result<Option<(Vec<Raw>, Marked)>, Error> {
        let (runtime, id, keys) = (self.runtime.clone(), LeaseId::from(Key::new_v4()), column(due, |due| due.key));
        let commands = column(&keys, |key| Command::Lease(*key, id));
        let mut turn = ledger::transact(tx, commands, &runtime.policy, Timestamp::now()).await?;
        let answers = std::mem::take(&mut turn.answers);
        if answers.iter().all(Result::is_err) {
            return Ok(None);
        }
        let lease = |action: &Action| {
            Some(Lease { runtime: runtime.clone(), id, sending: Arc::new(AtomicBool::new(action.is_sending())) })
        };
        let attempts = runtime.attempts(&mut turn, &keys, answers, lease).await?;
        let marks = ledger::marks::encode(&turn.take_marks());
        let (_, slice) = turn.commit().await?;
        runtime.report(&slice).await;

        // Nothing is awaited from here until the calls are out. If this were cancelled, leases would be renewed for ever.
        for action in attempts.iter().filter_map(|attempt| slice.action(attempt.action)) {
            let (key, lane, tally) = (action.key(), action.lane(), action.tally());
            let seen = Observation { action: key, lane, is_first: tally.attempts == 0, is_probe };
            let (first_attempt_at, size) = (tally.first_attempt_at, action.size() as usize);
            self.running.insert(key, Running { lease: id, seen, first_attempt_at, size });
            self.turns.begin(lane, Instant::now());
            if is_probe {
                self.breaker.begin_probe(lane);
            }
        }
        // Attempts that are about to be sent together pass their point of no return in one transaction.
        let is_sent_at_once = runtime.policy.terms.guarantee == Guarantee::Unrepeatable && self.settings.rate.is_none();
        let together = if is_sent_at_once { attempts.clone() } else { Vec::new() };
        let marked = async move {
            if !marks.is_empty() {
                runtime.marks.publish(marks).await?;
            }
            // One that fails here tries again by itself, and then gives the reason.
            let _ = attempt::mark_sending(&together).await;
            Ok(())
        };
        Ok(Some((attempts, marked.boxed().shared())))
    }

    fn call(&mut self, attempts: Vec<Raw>, marked: Marked, start_at: Option<Instant>) {
        let (client, timeout, guarantee) =
            (self.client.clone(), self.settings.timeout, self.runtime.policy.terms.guarantee);
        self.calls.spawn(async move {
            // The broker must have an attempt's mark before anything is sent. If the ledger then forgets the attempt, the
            // mark keeps it from being made again.
            let outcomes = match marked.await {
                Err(error) => {
                    Outcome::pause(format_args!("an attempt must first be marked on the stream, but {error}"))
                        .for_all(&attempts)
                }
                Ok(()) => {
                    if let Some(start_at) = start_at {
                        tokio::time::sleep_until(start_at).await;
                    }
                    remote::call(&*client, &attempts, guarantee, timeout).await
                }
            };
            attempts.iter().map(|attempt| attempt.action).zip(outcomes).collect()
        });
    }

    fn observe(&mut self, outcomes: Vec<(EffectKey, Outcome)>) {
        let now = Timestamp::now();
        for (key, outcome) in outcomes {
            let Some(Running { lease, seen, first_attempt_at, .. }) = self.running.remove(&key) else { continue };
            self.turns.end(seen.lane);
            // A probe is free, but not for an action that has itself been failing for all of `retry_for`.
            let is_spent = first_attempt_at.is_some_and(|first| now >= first + self.runtime.policy.retry_for);
            let observed = self.breaker.observe(&seen, outcome.clone(), Instant::now());
            self.reports.push(Command::Report(key, lease, if is_spent { outcome } else { observed }));
        }
    }

    async fn record(&mut self) -> Result<(), Error> {
        if self.reports.is_empty() {
            return Ok(());
        }
        let answers = self.runtime.transact(self.reports.clone()).await?;
        if let count @ 1.. = answers.iter().filter(|answer| **answer == Ok(Answer::TooLate)).count() {
            let effect = &self.runtime.name;
            tracing::warn!(effect, count, "attempts ended after their lease; their successors' records stand");
        }
        self.reports.clear();
        Ok(())
    }

    /// Shows its pauses, renews its leases, and closes the attempts of workers that let theirs end.
    async fn upkeep(&mut self) -> Result<(), Error> {
        let mut tx = self.runtime.ledger.begin().await?;
        let last_resume = pauses::last_resume(&mut tx).await?;
        if last_resume.is_some() && std::mem::replace(&mut self.last_resume, last_resume) != last_resume {
            self.breaker.resume();
        }
        let pause = self.breaker.reason();
        if self.was_paused || pause.is_some() {
            pauses::set(&mut tx, "destination", pause.as_deref()).await?;
        }
        let abandoned = queue::due(&mut tx, Status::Running, 1000, Timestamp::now()).await?;
        tx.commit().await?;
        self.was_paused = pause.is_some();

        let renewals = self.running.iter().map(|(key, running)| Command::Renew(*key, running.lease));
        let commands = Vec::from_iter(renewals.chain(abandoned.into_iter().map(Command::Expire)));
        if commands.is_empty() { Ok(()) } else { self.runtime.transact(commands).await.map(drop) }
    }
}
