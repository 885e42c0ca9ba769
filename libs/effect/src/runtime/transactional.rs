//! Attempts in the ledger's own transaction. They need no lease: the row lock excludes rivals, and a crash undoes
//! the effect along with its record.

use std::{
    net::SocketAddr,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use futures_util::FutureExt;
use jiff::Timestamp;
use ledger::{
    Error, Ledger, Transaction,
    effect::{Action, Lead, Outcome, State, actions, pauses, resources},
};
use sqlx::{Connection, Executor};
use telemetry::{Condition, Process, Shutdown, trace::Traced};

use super::{POLL, Runtime, until};
use crate::{Transactional, attempt::Raw};

/// A locked row or a slow statement must not stall the batch. A deferred constraint must fail here, not at commit.
const ENTER: &str = "savepoint attempt; set local lock_timeout = '100ms'; set local statement_timeout = '5s'; set constraints all immediate";
const KEEP: &str = "release attempt; set local lock_timeout to default; set local statement_timeout to default";
const UNDO: &str = "rollback to attempt; release attempt";

/// Many statements, each in time, could outlast the transaction's own limit, and it would be made again for ever.
pub(super) const APPLY_WITHIN: Duration = Duration::from_secs(10);

/// How long a transaction goes on trying actions one by one. The rest stay pending, with no attempt spent.
const SINGLY_FOR: Duration = Duration::from_secs(1);

const BATCH: usize = 200;

#[async_trait]
pub(crate) trait Apply: Send + Sync {
    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()>;
    async fn apply(&self, tx: &mut Transaction, attempts: &[Raw]) -> Result<Vec<Outcome>, Outcome>;
    fn serve(&self, ledger: &Ledger, process: &mut Process) -> anyhow::Result<Option<SocketAddr>>;
}

#[async_trait]
impl<E: Transactional> Apply for E {
    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()> {
        Transactional::migrate(self, tx).await
    }

    async fn apply(&self, tx: &mut Transaction, attempts: &[Raw]) -> Result<Vec<Outcome>, Outcome> {
        let attempts: Vec<_> = attempts.iter().map(Raw::decode).collect::<Result<_, _>>()?;
        match AssertUnwindSafe(Transactional::apply(self, tx, &attempts)).catch_unwind().await {
            Ok(Ok(outcomes)) if outcomes.len() == attempts.len() => Ok(outcomes),
            Ok(Ok(_)) => Err(Outcome::retry("the effect did not give one outcome for each attempt")),
            Ok(Err(error)) => Err(classify(&error)),
            Err(_) => Err(Outcome::retry("the effect panicked")),
        }
    }

    fn serve(&self, ledger: &Ledger, process: &mut Process) -> anyhow::Result<Option<SocketAddr>> {
        Transactional::serve(self, ledger, process)
    }
}

/// Bad data stays bad. Anything else may pass: a lock, a row that has yet to come, a missing grant.
fn classify(error: &sqlx::Error) -> Outcome {
    let reason = error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().to_owned());
    match ledger::sqlstate(error).as_deref() {
        Some(code) if code.starts_with("22") => Outcome::Rejected(reason),
        Some("23502" | "23505" | "23514" | "23P01" | "54000" | "P0001") => Outcome::Rejected(reason),
        _ => Outcome::retry(reason),
    }
}

/// Tries the actions, each with the parts that it leads: all at once, and if that fails one by one. Gives how many it
/// got to, if it ran out of time for the rest.
pub(super) async fn attempt(
    runtime: &Runtime,
    effect: &dyn Apply,
    tx: &mut Transaction,
    ready: Vec<(&mut Action, Lead)>,
) -> Result<Option<usize>, Error> {
    if ready.is_empty() {
        return Ok(None);
    }
    let (attempts, actions): (Vec<_>, Vec<_>) =
        ready.into_iter().map(|(action, parts)| (Raw::of(action, parts, None, runtime.span(action)), action)).unzip();
    let (mut outcomes, is_kept) = apply(effect, tx, &attempts).await?;
    if !is_kept && attempts.len() > 1 {
        outcomes.clear();
        let started = Instant::now();
        for attempt in attempts.chunks(1).take_while(|_| started.elapsed() < SINGLY_FOR) {
            outcomes.extend(apply(effect, tx, attempt).await?.0);
        }
    }

    let (now, reached) = (Timestamp::now(), (outcomes.len() < attempts.len()).then_some(outcomes.len()));
    for ((action, outcome), attempt) in actions.into_iter().zip(outcomes).zip(attempts) {
        // The write was rolled back, so there is no doubt. And with the ledger up, there is no destination to wait for.
        let outcome = match outcome {
            Outcome::Unknown(reason) | Outcome::Pause { reason, .. } => Outcome::retry(reason),
            outcome => outcome,
        };
        attempt.span.outcome(outcome.word(), !matches!(outcome, Outcome::Done(_)));
        action.settle(outcome, runtime.retries.policy, runtime.retries.backoff(action.attempts), now);
    }
    Ok(reached)
}

/// Applies under a savepoint, which is kept only if every attempt is done.
async fn apply(effect: &dyn Apply, tx: &mut Transaction, attempts: &[Raw]) -> Result<(Vec<Outcome>, bool), Error> {
    tx.execute(ENTER).await?;
    let mut outcomes = match tokio::time::timeout(APPLY_WITHIN, effect.apply(tx, attempts)).await {
        Ok(outcomes) => outcomes.unwrap_or_else(|failure| vec![failure]),
        Err(_) => {
            // Waits for the statement that is under way, whose failure would otherwise be taken for the rollback's.
            let _ = tx.ping().await;
            vec![Outcome::retry("the attempt timed out")]
        }
    };
    if outcomes.iter().all(|outcome| matches!(outcome, Outcome::Done(_))) {
        if tx.execute(KEEP).await.is_ok() {
            return Ok((outcomes, true));
        }
        outcomes = vec![Outcome::retry("the effect reported success after a statement had failed")];
    }
    tx.execute(UNDO).await?;
    Ok((outcomes, false))
}

/// Takes up the actions that their claim left pending.
pub(super) async fn work(runtime: Arc<Runtime>, effect: Arc<dyn Apply>, condition: Condition, shutdown: Shutdown) {
    let mut limit = BATCH;
    while !shutdown.is_cancelled() {
        let wait = match consumer::in_time(work_once(&runtime, &*effect, &mut limit)).await {
            Ok(wait) => {
                condition.ok();
                wait
            }
            Err(error) if error.is_race() => Duration::ZERO,
            Err(error) => {
                condition.failing(error.to_string());
                POLL
            }
        };
        shutdown.run_until_cancelled(tokio::time::timeout(wait, runtime.wake.notified())).await;
    }
}

/// Gives how long to wait before looking again. Slow actions lower `limit`, or most time would go on batches that fail.
async fn work_once(runtime: &Runtime, effect: &dyn Apply, limit: &mut usize) -> Result<Duration, Error> {
    let (mut tx, now) = (runtime.ledger.begin().await?, Timestamp::now());
    if pauses::is_held_by_operator(&mut tx).await? {
        return Ok(POLL);
    }
    let mut due = actions::due(&mut tx, State::Pending, *limit, now).await?;
    if due.is_empty() {
        return Ok(until(actions::next_due(&mut tx, State::Pending).await?));
    }
    let heads = resources::lock(&mut tx, &due).await?;
    let ready =
        due.iter_mut().filter_map(|action| runtime.judge(action, &heads, now).map(|parts| (action, parts))).collect();
    *limit = attempt(runtime, effect, &mut tx, ready).await?.unwrap_or(*limit + limit.div_ceil(4)).clamp(1, BATCH);
    actions::update(&mut tx, &due).await?;
    tx.commit().await?;
    runtime.report(&due);
    Ok(Duration::ZERO)
}
