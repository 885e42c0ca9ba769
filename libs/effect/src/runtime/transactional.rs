//! Attempts in the ledger's own transaction. An action is leased, applied and reported in one turn, so no other process
//! ever sees it running, and a crash undoes the effect along with its record.

use std::{
    net::SocketAddr,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use envelope::{EffectKey, Key, LeaseId};
use futures_util::FutureExt;
use jiff::Timestamp;
use ledger::{
    Error, Ledger, Transaction,
    effect::{Answers, Turn, crashes, queue},
};
use machine::{Answer, Command, Outcome, Status};
use sqlx::{AssertSqlSafe, Connection, Executor};
use telemetry::{Condition, Process, Shutdown, trace::Traced};

use super::{POLL, Runtime, Taken, suspects};
use crate::{Counts, Erasure, Fact, Import, Transactional, attempt::Raw};

/// A locked row or a slow statement must not stall the batch. A deferred constraint must fail here, not at commit.
pub(super) const LIMITS: &str =
    "set local lock_timeout = '100ms'; set local statement_timeout = '5s'; set constraints all immediate";
const KEEP: &str = "release attempt; set local lock_timeout to default; set local statement_timeout to default";
const UNDO: &str = "rollback to attempt; release attempt";

/// Many statements, each in time, could outlast the transaction's own limit, and it would be made again for ever.
const APPLY_WITHIN: Duration = Duration::from_secs(10);

/// How long a transaction goes on trying actions one by one. The rest stay pending, with no attempt spent.
const SINGLY_FOR: Duration = Duration::from_secs(1);

const BATCH: usize = 200;

#[async_trait]
pub(crate) trait Apply: Send + Sync {
    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()>;
    async fn apply(&self, tx: &mut Transaction, attempts: &[Raw]) -> Result<Vec<Outcome>, Outcome>;
    async fn apply_apart(&self, tx: &mut Transaction, attempts: &[Raw]) -> Option<Vec<Outcome>>;
    async fn erase(&self, tx: &mut Transaction, erasure: &Erasure) -> anyhow::Result<Counts>;
    async fn import(&self, tx: &mut Transaction, import: &Import<'_>) -> anyhow::Result<u64>;
    async fn announce(&self, tx: &mut Transaction) -> Result<(Vec<Fact>, bool), sqlx::Error>;
    async fn recall(&self, tx: &mut Transaction, facts: &[Fact]) -> Result<(), sqlx::Error>;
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
            Ok(Err(error)) => {
                Err(outcome_of_sql_error(&ledger::sqlstate(&error).unwrap_or_default(), ledger::describe(&error)))
            }
            Err(_) => Err(Outcome::retry("the effect panicked")),
        }
    }

    async fn apply_apart(&self, tx: &mut Transaction, attempts: &[Raw]) -> Option<Vec<Outcome>> {
        let attempts: Vec<_> = attempts.iter().map(Raw::decode).collect::<Result<_, _>>().ok()?;
        let outcomes = AssertUnwindSafe(Transactional::apply_apart(self, tx, &attempts)).catch_unwind().await;
        outcomes.ok()?.ok()?.filter(|outcomes| outcomes.len() == attempts.len())
    }

    async fn erase(&self, tx: &mut Transaction, erasure: &Erasure) -> anyhow::Result<Counts> {
        Transactional::erase(self, tx, erasure).await
    }

    async fn import(&self, tx: &mut Transaction, import: &Import<'_>) -> anyhow::Result<u64> {
        Transactional::import(self, tx, import).await
    }

    async fn announce(&self, tx: &mut Transaction) -> Result<(Vec<Fact>, bool), sqlx::Error> {
        Transactional::announce(self, tx).await
    }

    async fn recall(&self, tx: &mut Transaction, facts: &[Fact]) -> Result<(), sqlx::Error> {
        Transactional::recall(self, tx, facts).await
    }

    fn serve(&self, ledger: &Ledger, process: &mut Process) -> anyhow::Result<Option<SocketAddr>> {
        Transactional::serve(self, ledger, process)
    }
}

/// Goes by the error's SQLSTATE. Bad data stays bad. Anything else may pass: a lock, a row that has yet to come, a missing grant.
pub fn outcome_of_sql_error(code: &str, message: String) -> Outcome {
    match code {
        "23502" | "23505" | "23514" | "23P01" | "54000" | "P0001" => Outcome::Rejected(message),
        _ if code.starts_with("22") => Outcome::Rejected(message),
        _ => Outcome::retry(message),
    }
}

/// Attempts the actions that a claim has just planned. Without care, any failure fails the whole claim.
pub(super) async fn attempt_new(
    runtime: &Runtime,
    effect: &dyn Apply,
    turn: &mut Turn<'_>,
    is_careful: bool,
) -> Result<(), Error> {
    let (started, lease) = (Instant::now(), Key::new_v4().into());
    // A resource has one attempt at a time, so an action that writes other parts of it goes in a later round. What is left
    // after the time for this is for the worker.
    while started.elapsed() < SINGLY_FOR {
        let now = Timestamp::now();
        let mut keys = turn.slice().due(now);
        let is_untried = |key: &EffectKey| turn.slice().action(*key).is_some_and(|action| action.reason().is_none());
        keys.retain(|key| turn.slice().changes().contents.contains_key(key) && is_untried(key));
        let answers = Vec::from_iter(keys.iter().map(|key| turn.step(Command::Lease(*key, lease), now)));
        let attempts = runtime.attempts(turn, &keys, answers, |_| None).await?;
        if attempts.is_empty() {
            break;
        }
        let outcomes = match is_careful {
            true => apply_with_care(effect, &mut turn.tx, &attempts, true).await?,
            false => {
                Some(apply(effect, &mut turn.tx, &attempts).await).filter(|all| are_done(all)).ok_or(Error::Race)?
            }
        };
        record(turn, lease, attempts, outcomes);
    }
    Ok(())
}

fn are_done(outcomes: &[Outcome]) -> bool {
    outcomes.iter().all(|outcome| matches!(outcome, Outcome::Done(_)))
}

/// An attempt without an outcome was not made, for lack of time.
fn record(turn: &mut Turn, lease: LeaseId, attempts: Vec<Raw>, outcomes: Vec<Outcome>) {
    let (now, mut outcomes) = (Timestamp::now(), outcomes.into_iter());
    for attempt in attempts {
        // The write was rolled back, so there is no doubt. And with the ledger up, there is no destination to wait for.
        let outcome = outcomes.next().map(|outcome| match outcome {
            Outcome::Unknown(reason)
            | Outcome::Inconclusive(reason)
            | Outcome::Pause { reason, .. }
            | Outcome::PauseLane { reason, .. } => Outcome::retry(reason),
            outcome => outcome,
        });
        outcome.iter().for_each(|outcome| attempt.span.outcome(outcome.word(), !matches!(outcome, Outcome::Done(_))));
        let report = |outcome| Command::Report(attempt.action, lease, outcome);
        let _ = turn.step(outcome.map_or(Command::GiveBack(attempt.action, lease), report), now);
    }
}

/// If failures are expected, it first has the effect set them apart. Otherwise, or if that declines, it tries all at once, then
/// apart, and at last one by one for as long as there is time.
async fn apply_with_care(
    effect: &dyn Apply,
    tx: &mut Transaction,
    attempts: &[Raw],
    expects_failures: bool,
) -> Result<Vec<Outcome>, Error> {
    if expects_failures && let Some(outcomes) = apply_apart(effect, tx, attempts).await? {
        return Ok(outcomes);
    }
    let mut outcomes = apply_under_savepoint(effect, tx, attempts).await?;
    if are_done(&outcomes) || attempts.len() == 1 {
        return Ok(outcomes);
    } else if let Some(outcomes) = apply_apart(effect, tx, attempts).await? {
        return Ok(outcomes);
    }
    outcomes.clear();
    let started = Instant::now();
    for attempt in attempts.chunks(1).take_while(|_| started.elapsed() < SINGLY_FOR) {
        outcomes.extend(apply_under_savepoint(effect, tx, attempt).await?);
    }
    Ok(outcomes)
}

async fn apply_apart(
    effect: &dyn Apply,
    tx: &mut Transaction,
    attempts: &[Raw],
) -> Result<Option<Vec<Outcome>>, Error> {
    tx.execute(sqlx::raw_sql(AssertSqlSafe(format!("savepoint attempt; {LIMITS}")))).await?;
    match tokio::time::timeout(APPLY_WITHIN, effect.apply_apart(tx, attempts)).await {
        Ok(Some(outcomes)) if tx.execute(KEEP).await.is_ok() => return Ok(Some(outcomes)),
        // This waits for a statement that is under way, whose failure would otherwise be taken for the rollback's.
        _ => _ = tx.ping().await,
    }
    tx.execute(UNDO).await?;
    Ok(None)
}

/// The savepoint is kept only if every attempt is done.
async fn apply_under_savepoint(
    effect: &dyn Apply,
    tx: &mut Transaction,
    attempts: &[Raw],
) -> Result<Vec<Outcome>, Error> {
    tx.execute(sqlx::raw_sql(AssertSqlSafe(format!("savepoint attempt; {LIMITS}")))).await?;
    let mut outcomes = apply(effect, tx, attempts).await;
    if are_done(&outcomes) {
        if tx.execute(KEEP).await.is_ok() {
            return Ok(outcomes);
        }
        outcomes = vec![Outcome::retry("the effect reported success after a statement had failed")];
    }
    tx.execute(UNDO).await?;
    Ok(outcomes)
}

/// A failure of the whole is one outcome.
async fn apply(effect: &dyn Apply, tx: &mut Transaction, attempts: &[Raw]) -> Vec<Outcome> {
    match tokio::time::timeout(APPLY_WITHIN, effect.apply(tx, attempts)).await {
        Ok(outcomes) => outcomes.unwrap_or_else(|failure| vec![failure]),
        Err(_) => {
            // Waits for the statement that is under way, whose failure would otherwise be taken for the rollback's.
            let _ = tx.ping().await;
            vec![Outcome::retry("the attempt timed out")]
        }
    }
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
    let wary = runtime.suspects.wary(&runtime.ledger).await?;
    let mut tx = runtime.ledger.begin().await?;
    let mut keys = queue::due(&mut tx, Status::Pending, *limit, Timestamp::now()).await?;
    if wary.is_none() || keys.is_empty() {
        return attempt_due(runtime, effect, (tx, keys), false, limit).await;
    }
    let attempt = async {
        let is_set_aside = runtime.suspects.take_in_hand(&mut keys).await?;
        crashes::clear(&mut tx, &ledger::column(&keys, |key| **key)).await?;
        attempt_due(runtime, effect, (tx, keys), is_set_aside, limit).await
    };
    let wait = Box::pin(attempt).await;
    if !matches!(wait, Ok(Duration::ZERO)) {
        runtime.suspects.let_go().await;
    }
    wait
}

/// Attempts the actions that the transaction has locked, and commits. Those that are set aside fail without being read.
async fn attempt_due(
    runtime: &Runtime,
    effect: &dyn Apply,
    (tx, keys): (Transaction, Vec<EffectKey>),
    is_set_aside: bool,
    limit: &mut usize,
) -> Result<Duration, Error> {
    let lease = Key::new_v4().into();
    let (mut turn, mut keys) =
        match runtime.take_keys(tx, Status::Pending, keys, |key| Command::Lease(key, lease)).await? {
            Taken::Nothing { wait } => return Ok(wait),
            Taken::Some(turn, keys) => (turn, keys),
        };
    if is_set_aside && let (Some(key), [Ok(Answer::Leased(_))]) = (keys.pop(), &turn.answers[..]) {
        let outcome = Outcome::Rejected(suspects::RETRY_REASON.into());
        let _ = turn.step(Command::Report(key, lease, outcome), Timestamp::now());
    }
    let answers: Answers = std::mem::take(&mut turn.answers);
    let attempts = runtime.attempts(&mut turn, &keys, answers, |_| None).await?;
    if !attempts.is_empty() {
        let has_retries = attempts.iter().any(|attempt| attempt.number > 1);
        let outcomes = apply_with_care(effect, &mut turn.tx, &attempts, has_retries).await?;
        *limit =
            if outcomes.len() < attempts.len() { outcomes.len() } else { *limit + limit.div_ceil(4) }.clamp(1, BATCH);
        record(&mut turn, lease, attempts, outcomes);
    }
    runtime.report(&turn.commit().await?.1).await;
    Ok(Duration::ZERO)
}
