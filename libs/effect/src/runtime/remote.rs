//! Attempts at a remote destination. No transaction spans a call: the worker commits a lease, calls, and then reports.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use consumer::in_time;
use envelope::{EffectKey, Key, LeaseId};
use futures_util::FutureExt;
use governor::{DefaultDirectRateLimiter, Quota};
use jiff::Timestamp;
use ledger::{
    Error,
    effect::{pauses, queue},
};
use machine::{Action, Answer, Command, Guarantee, Outcome, Status};
use telemetry::{Condition, Shutdown, trace::Traced};
use tokio::{task::JoinSet, time::Instant};
use tracing::Instrument;

use super::{POLL, Runtime, Taken, breaker::Breaker};
use crate::{
    Counts, Erasure, Remote,
    attempt::{Lease, Raw},
    settings::Calls,
};

pub(crate) trait Connect: Send + Sync {
    fn connect(&self) -> anyhow::Result<Arc<dyn Call>>;
}

#[async_trait]
pub(crate) trait Call: Send + Sync {
    async fn call(&self, attempts: &[Raw], guarantee: Guarantee) -> Vec<Outcome>;
    async fn erase(&self, erasure: &Erasure) -> anyhow::Result<Counts>;
}

impl<E: Remote> Connect for E {
    fn connect(&self) -> anyhow::Result<Arc<dyn Call>> {
        Ok(Arc::new(Client::<E>(self.client()?)))
    }
}

struct Client<E: Remote>(E::Client);

#[async_trait]
impl<E: Remote> Call for Client<E> {
    async fn call(&self, attempts: &[Raw], guarantee: Guarantee) -> Vec<Outcome> {
        let (mut ready, mut stopped) = (Vec::new(), Vec::new());
        for attempt in attempts {
            let prepare = async {
                let attempt = attempt.decode()?;
                if guarantee == Guarantee::Unrepeatable {
                    attempt.point_of_no_return().await?;
                }
                Ok(attempt)
            };
            stopped.push(prepare.await.map(|attempt| ready.push(attempt)).err());
        }
        let mut outcomes =
            if ready.is_empty() { Vec::new() } else { E::apply_batch(&self.0, &ready).await }.into_iter();
        let missing = || Outcome::Unknown("the effect gave no outcome".into());
        stopped.into_iter().map(|stopped| stopped.or_else(|| outcomes.next()).unwrap_or_else(missing)).collect()
    }

    async fn erase(&self, erasure: &Erasure) -> anyhow::Result<Counts> {
        E::erase(&self.0, erasure).await
    }
}

/// What one call came to.
struct Ended {
    outcomes: Vec<(EffectKey, Outcome)>,
    is_probe: bool,
}

/// An attempt whose call is out.
struct Running {
    lease: LeaseId,
    number: u32,
    first_attempt_at: Option<Timestamp>,
}

pub(super) struct Worker {
    runtime: Arc<Runtime>,
    client: Arc<dyn Call>,
    settings: Calls,
    limiter: Option<Arc<DefaultDirectRateLimiter>>,
    breaker: Breaker,
    calls: JoinSet<Ended>,
    running: HashMap<EffectKey, Running>,
    /// Kept until they are stored, through a database outage too: dropped, a mail that went would become unknown.
    reports: Vec<Command>,
    next_upkeep: Instant,
    was_paused: bool,
}

impl Worker {
    pub fn new(runtime: Arc<Runtime>, client: Arc<dyn Call>, settings: Calls) -> Self {
        let quota = settings.rate.and_then(|rate| Quota::with_period(rate.interval));
        Self {
            limiter: quota.map(|quota| Arc::new(DefaultDirectRateLimiter::direct(quota))),
            breaker: Breaker::new(runtime.policy.clone()),
            calls: JoinSet::new(),
            running: HashMap::new(),
            reports: Vec::new(),
            next_upkeep: Instant::now(),
            was_paused: false,
            runtime,
            client,
            settings,
        }
    }

    pub async fn run(mut self, condition: Condition, shutdown: Shutdown) {
        loop {
            let is_draining = shutdown.is_cancelled();
            let wait = in_time(self.step(is_draining)).await;
            match (&wait, self.breaker.pause()) {
                (Err(error), _) => condition.failing(error.to_string()),
                (_, Some((reason, _))) => condition.failing(format!("paused: {reason}")),
                _ => condition.ok(),
            }
            if is_draining && self.calls.is_empty() && self.reports.is_empty() {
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
        let free_calls = self.settings.concurrency.saturating_sub(self.calls.len());
        match self.breaker.pause() {
            _ if is_draining || free_calls == 0 => Ok(POLL),
            None => self.take(free_calls * self.settings.batch, false).await,
            Some((_, next_probe)) if next_probe > Instant::now() => Ok(next_probe - Instant::now()),
            Some(_) if self.calls.is_empty() => self.take(1, true).await,
            Some(_) => Ok(POLL),
        }
    }

    fn observe(&mut self, Ended { outcomes, is_probe }: Ended) {
        let now = Timestamp::now();
        for (key, outcome) in outcomes {
            let Some(Running { lease, number, first_attempt_at }) = self.running.remove(&key) else { continue };
            // A probe is free, but not for an action that has itself been failing for all of `retry_for`.
            let is_spent = first_attempt_at.is_some_and(|first| now >= first + self.runtime.policy.retry_for);
            let observed = self.breaker.observe(key, number, is_probe, outcome.clone(), Instant::now());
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

    /// Renews this worker's leases, and closes the attempts of workers that let theirs end.
    async fn upkeep(&mut self) -> Result<(), Error> {
        let mut tx = self.runtime.ledger.begin().await?;
        let pause = self.breaker.pause().map(|(reason, _)| reason);
        if self.was_paused || pause.is_some() {
            pauses::set(&mut tx, "destination", pause).await?;
        }
        let abandoned = queue::due(&mut tx, Status::Running, 1000, Timestamp::now()).await?;
        tx.commit().await?;
        self.was_paused = pause.is_some();

        let renewals = self.running.iter().map(|(key, running)| Command::Renew(*key, running.lease));
        let commands = Vec::from_iter(renewals.chain(abandoned.into_iter().map(Command::Expire)));
        if commands.is_empty() { Ok(()) } else { self.runtime.transact(commands).await.map(drop) }
    }

    async fn take(&mut self, limit: usize, is_probe: bool) -> Result<Duration, Error> {
        let (runtime, id) = (self.runtime.clone(), LeaseId::from(Key::new_v4()));
        let (mut tx, now) = (runtime.ledger.begin().await?, Timestamp::now());
        let mut keys = if is_probe { queue::untried(&mut tx, now).await? } else { Vec::new() };
        if keys.is_empty() {
            keys = queue::due(&mut tx, Status::Pending, limit, now).await?;
        }
        // After a stall, an action can be pending again while this worker's call for it is still out.
        keys.retain(|key| !self.running.contains_key(key));
        let (mut turn, keys) =
            match runtime.take_these(tx, Status::Pending, keys, |key| Command::Lease(key, id)).await? {
                Taken::Nothing { wait } => return Ok(wait),
                Taken::Some(turn, keys) => (turn, keys),
            };
        let lease = |action: &Action| {
            Some(Lease { runtime: runtime.clone(), id, sending: Arc::new(AtomicBool::new(action.is_sending())) })
        };
        let answers = std::mem::take(&mut turn.answers);
        let attempts = runtime.attempts(&mut turn, &keys, answers, lease).await?;
        let (_, slice) = turn.commit().await?;

        for attempt in &attempts {
            let first_attempt_at = slice.action(attempt.action).and_then(|action| action.tally().first_attempt_at);
            self.running.insert(attempt.action, Running { lease: id, number: attempt.number, first_attempt_at });
        }
        for attempts in attempts.chunks(self.settings.batch) {
            self.call(attempts.to_vec(), is_probe);
        }
        runtime.report(&slice).await;
        Ok(Duration::ZERO)
    }

    fn call(&mut self, attempts: Vec<Raw>, is_probe: bool) {
        let (client, limiter) = (self.client.clone(), self.limiter.clone());
        let (timeout, guarantee) = (self.settings.timeout, self.runtime.policy.terms.guarantee);
        self.calls.spawn(async move {
            if let Some(limiter) = limiter {
                limiter.until_ready().await;
            }
            let silence = |cause| {
                let is_sending = |attempt: &Raw| attempt.lease.as_ref().is_some_and(|lease| lease.sending.load(SeqCst));
                attempts.iter().map(|attempt| Outcome::of_silence(is_sending(attempt), cause)).collect()
            };
            // The destination gets this span as its `traceparent`.
            let span = match &attempts[..] {
                [only] => only.span.clone(),
                _ => telemetry::span!("batched call", "client").linked_to(
                    Vec::from_iter(attempts.iter().map(|attempt| attempt.span.traceparent()))
                        .iter()
                        .map(String::as_str),
                ),
            };
            let call = AssertUnwindSafe(client.call(&attempts, guarantee).instrument(span)).catch_unwind();
            let outcomes: Vec<_> = match tokio::time::timeout(timeout, call).await {
                Ok(Ok(outcomes)) => outcomes,
                Ok(Err(_)) => silence("the effect panicked"),
                Err(_) => silence("the attempt timed out"),
            };
            for (attempt, outcome) in attempts.iter().zip(&outcomes) {
                attempt.span.outcome(outcome.word(), !matches!(outcome, Outcome::Done(_)));
            }
            Ended { outcomes: attempts.iter().map(|attempt| attempt.action).zip(outcomes).collect(), is_probe }
        });
    }
}
