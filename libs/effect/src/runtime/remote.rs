//! Attempts at a remote destination. No transaction spans a call: the worker commits a lease, calls, and then records
//! the outcome only if it still has that lease. If it dies in between, the lease ends and another worker closes the
//! attempt: as a retry if "sending" was never committed, and otherwise as unknown.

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
use envelope::Key;
use futures_util::FutureExt;
use governor::{DefaultDirectRateLimiter, Quota};
use jiff::Timestamp;
use ledger::{
    Error, Transaction,
    effect::{Action, Guarantee, Outcome, State, actions, pauses, resources},
};
use telemetry::{Condition, Shutdown, trace::Traced};
use tokio::{task::JoinSet, time::Instant};
use tracing::Instrument;
use uuid::Uuid;

use super::{POLL, Runtime, breaker::Breaker, until};
use crate::{
    Remote,
    attempt::{Lease, Raw},
    settings::Calls,
};

pub(crate) trait Connect: Send + Sync {
    fn connect(&self) -> anyhow::Result<Arc<dyn Call>>;
}

#[async_trait]
pub(crate) trait Call: Send + Sync {
    async fn call(&self, attempts: &[Raw], guarantee: Guarantee) -> Vec<Outcome>;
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
}

/// What one call came to.
struct Answer {
    outcomes: Vec<(Key, Outcome)>,
    is_probe: bool,
}

pub(super) struct Worker {
    runtime: Arc<Runtime>,
    client: Arc<dyn Call>,
    settings: Calls,
    limiter: Option<Arc<DefaultDirectRateLimiter>>,
    breaker: Breaker,
    calls: JoinSet<Answer>,
    running: HashMap<Key, Action>,
    /// Kept until they are stored, through a database outage too: dropped, a mail that went would become unknown.
    ended: Vec<Action>,
    next_upkeep: Instant,
    was_paused: bool,
}

impl Worker {
    pub fn new(runtime: Arc<Runtime>, client: Arc<dyn Call>, settings: Calls) -> Self {
        let quota = settings.rate.and_then(|rate| Quota::with_period(rate.interval));
        Self {
            limiter: quota.map(|quota| Arc::new(DefaultDirectRateLimiter::direct(quota))),
            breaker: Breaker::new(runtime.retries),
            calls: JoinSet::new(),
            running: HashMap::new(),
            ended: Vec::new(),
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
            if is_draining && self.calls.is_empty() && self.ended.is_empty() {
                return;
            }

            let wait = wait.map_or(POLL / 4, |wait| wait.min(self.next_upkeep - Instant::now()));
            tokio::select! {
                Some(Ok(answer)) = self.calls.join_next() => self.settle(answer),
                () = self.runtime.wake.notified() => {}
                () = tokio::time::sleep(wait) => {}
                () = shutdown.cancelled(), if !is_draining => {}
            }
            while let Some(Ok(answer)) = self.calls.try_join_next() {
                self.settle(answer);
            }
        }
    }

    /// Gives how long to wait if nothing wakes the worker.
    async fn step(&mut self, is_draining: bool) -> Result<Duration, Error> {
        self.record().await?;
        if Instant::now() >= self.next_upkeep {
            self.upkeep().await?;
            self.next_upkeep = Instant::now() + POLL.min(self.settings.lease / 4);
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

    fn settle(&mut self, Answer { outcomes, is_probe }: Answer) {
        let (retries, now) = (self.runtime.retries, Timestamp::now());
        for (key, outcome) in outcomes {
            let Some(mut action) = self.running.remove(&key) else { continue };
            // A probe is free, but not for an action that has itself been failing for all of `retry_for`.
            let is_spent = action.first_attempt_at.is_some_and(|first| now >= first + retries.policy.retry_for);
            let observed = self.breaker.observe(key, action.attempts + 1, is_probe, outcome.clone(), Instant::now());
            let outcome = if is_spent { outcome } else { observed };
            action.settle(outcome, retries.policy, retries.backoff(action.attempts), now);
            self.ended.push(action);
        }
    }

    async fn record(&mut self) -> Result<(), Error> {
        if self.ended.is_empty() {
            return Ok(());
        }
        let mut tx = self.runtime.ledger.begin().await?;
        // A copy, because this transaction may fail and be made again.
        let mut ended = self.ended.clone();
        self.follow_up(&mut tx, &mut ended).await?;
        let written = actions::update(&mut tx, &ended).await?;
        tx.commit().await?;
        if let count @ 1.. = self.ended.len() - written.len() {
            tracing::warn!(
                effect = self.runtime.name,
                count,
                "attempts ended after their lease; their successors' records stand"
            );
        }
        self.runtime.report(written);
        self.ended.clear();
        Ok(())
    }

    /// What the end of an attempt brings on: a lookup, another write, or a wait for the resource's newer actions.
    async fn follow_up(&self, tx: &mut Transaction, ended: &mut [Action]) -> Result<(), Error> {
        let now = Timestamp::now();
        ended.iter_mut().for_each(|action| self.runtime.schedule_lookup(action, now));
        let before = resources::lock(tx, ended).await?;
        let mut heads = before.clone();
        for action in ended {
            if let Some(heads) = action.resource.and_then(|resource| heads.get_mut(&resource)) {
                action.allow_for_late_landing(
                    heads,
                    self.runtime.retries.policy.guarantee,
                    self.settings.settle_time,
                    now,
                );
            }
        }
        resources::save_changed(tx, &before, &heads, now).await
    }

    /// Renews this worker's leases, and closes the attempts of workers that let theirs end.
    async fn upkeep(&mut self) -> Result<(), Error> {
        let (mut tx, retries, now) = (self.runtime.ledger.begin().await?, self.runtime.retries, Timestamp::now());
        let leases: Vec<_> = self.running.values().filter_map(|action| Some((action.key, action.lease?))).collect();
        if !leases.is_empty() {
            actions::renew(&mut tx, &leases, now + self.settings.lease).await?;
        }
        let pause = self.breaker.pause().map(|(reason, _)| reason);
        if std::mem::replace(&mut self.was_paused, pause.is_some()) || pause.is_some() {
            pauses::set(&mut tx, "destination", pause).await?;
        }
        let mut abandoned = actions::due(&mut tx, State::Running, 1000, now).await?;
        for action in &mut abandoned {
            let outcome = Action::silence(action.sending, "the worker stopped");
            action.settle(outcome, retries.policy, retries.backoff(action.attempts), now);
        }
        self.follow_up(&mut tx, &mut abandoned).await?;
        actions::update(&mut tx, &abandoned).await?;
        tx.commit().await?;
        self.runtime.report(&abandoned);
        Ok(())
    }

    async fn take(&mut self, limit: usize, is_probe: bool) -> Result<Duration, Error> {
        let (mut tx, now) = (self.runtime.ledger.begin().await?, Timestamp::now());
        if pauses::is_held_by_operator(&mut tx).await? {
            return Ok(POLL);
        }
        let mut due = if is_probe { actions::untried(&mut tx, now).await? } else { Vec::new() };
        if due.is_empty() {
            due = actions::due(&mut tx, State::Pending, limit, now).await?;
        }
        // After a stall, an action can be pending again while this worker's call for it is still out.
        due.retain(|action| !self.running.contains_key(&action.key));
        if due.is_empty() {
            return Ok(until(actions::next_due(&mut tx, State::Pending).await?));
        }
        let heads = resources::lock(&mut tx, &due).await?;
        let mut busy = resources::busy(&mut tx, heads.keys().copied().collect()).await?;

        let mut attempts = Vec::new();
        for action in &mut due {
            let Some(parts) = self.runtime.judge(action, &heads, now) else { continue };
            if action
                .resource
                .and_then(|resource| heads.get(&resource))
                .is_some_and(|heads| action.wait_out_doubt(heads, now))
            {
                continue;
            }
            if action.resource.is_none_or(|resource| busy.insert(resource)) {
                let token = Uuid::new_v4();
                action.start(self.runtime.retries.policy, token, now + self.settings.lease, now);
                let lease = Lease {
                    ledger: self.runtime.ledger.clone(),
                    token,
                    sending: Arc::new(AtomicBool::new(action.sending)),
                };
                attempts.push(Raw::of(action, parts, Some(lease), self.runtime.span(action)));
            }
        }
        actions::update(&mut tx, &due).await?;
        tx.commit().await?;
        self.runtime.report(&due);

        let started = due.into_iter().filter(|action| action.state == State::Running);
        self.running.extend(started.map(|action| (action.key, Action { fence: action.lease, ..action })));
        for attempts in attempts.chunks(self.settings.batch) {
            self.call(attempts.to_vec(), is_probe);
        }
        Ok(Duration::ZERO)
    }

    fn call(&mut self, attempts: Vec<Raw>, is_probe: bool) {
        let (client, limiter) = (self.client.clone(), self.limiter.clone());
        let (timeout, guarantee) = (self.settings.timeout, self.runtime.retries.policy.guarantee);
        self.calls.spawn(async move {
            if let Some(limiter) = limiter {
                limiter.until_ready().await;
            }
            let silence = |cause| {
                let is_sending = |attempt: &Raw| attempt.lease.as_ref().is_some_and(|lease| lease.sending.load(SeqCst));
                attempts.iter().map(|attempt| Action::silence(is_sending(attempt), cause)).collect()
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
            Answer { outcomes: attempts.iter().map(|attempt| attempt.action).zip(outcomes).collect(), is_probe }
        });
    }
}
