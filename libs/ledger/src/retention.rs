//! Forgetting. Unfinished work is never forgotten.
//!
//! History expires a week at a time. The keys that point into an expired week are deleted page by page, and its partitions
//! are then dropped. So the cost depends on how much has expired, and not on how much is kept.

use std::time::Duration;

use config::Section;
use jiff::Timestamp;
use sqlx::types::Json;

use crate::{
    Error, Ledger, Statement, Time, Transaction,
    inbox::{payloads, search},
    manifest,
    values::brief,
};

const DAY: Duration = Duration::from_secs(86_400);
const WEEK: i64 = 7 * 86_400;
const BATCH: i64 = 5000;

/// The table `[retention]`, and an effect's `keys_expire`.
#[derive(Clone, Copy)]
pub struct Retention {
    pub payloads: Duration,
    pub history: Duration,
    pub keys: Option<Duration>,
}

impl Retention {
    /// `returns` lists the ways in which an event can come again, each with how long after its arrival.
    pub fn read(root: &Section, returns: impl Iterator<Item = (String, Duration)>) -> Self {
        let section = root.section("retention");
        let (payloads, history) =
            (section.optional("payloads").unwrap_or(30 * DAY), section.optional("history").unwrap_or(120 * DAY));
        let longest = returns
            .chain([("a replay, while `retention.payloads` lasts".into(), payloads)])
            .max_by_key(|(_, time)| *time);
        if let Some((way, time)) = longest.filter(|(_, time)| *time >= history) {
            let days = time.as_secs().div_ceil(DAY.as_secs()) + 1;
            section.fault(
                "history",
                format_args!("an event could outlive its keys, and come again through {way}"),
                format_args!("write \"{days}d\" or more"),
            );
        }
        Self { payloads, history, keys: None }
    }

    pub fn for_effect(self, effect: &Section) -> Self {
        let keys = effect.optional("keys_expire");
        if keys.is_some_and(|keys| keys < self.history) {
            effect.fault("keys_expire", "an event could outlive its keys", "make it at least `retention.history`");
        }
        Self { keys, ..self }
    }

    /// Takes one small step, and gives whether there may be more to do.
    pub async fn prune_inbox(&self, ledger: &Ledger, now: Timestamp) -> Result<bool, Error> {
        let prune = async {
            let (mut tx, before) = (begin(ledger, now).await?, now - self.history);
            let mut has_more = payloads::prune(&mut tx, now - self.payloads).await?;
            has_more |= prune_rows(&mut tx, include_str!("../sql/inbox/rest_prune.sql"), before).await?;
            has_more |= prune_rows(&mut tx, include_str!("../sql/journal_prune.sql"), before).await?;
            Ok(prune_history(tx, include_str!("../sql/inbox/history_prune.sql"), before, now).await? || has_more)
        };
        note(ledger, prune.await, now).await
    }

    /// The same for an effect.
    pub async fn prune_effect(&self, ledger: &Ledger, now: Timestamp) -> Result<bool, Error> {
        let prune = async {
            let (mut tx, before) = (begin(ledger, now).await?, now - self.history);
            let mut has_more = prune_rows(&mut tx, include_str!("../sql/effect/rest_prune.sql"), before).await?;
            has_more |= prune_rows(&mut tx, include_str!("../sql/journal_prune.sql"), before).await?;
            let signals = tx.query_scalar::<i64>(include_str!("../sql/effect/signals_prune.sql"));
            has_more |= signals.bind(Time(before)).bind(BATCH).bind(Time(now)).fetch_one(&mut *tx).await? == BATCH;
            let relayed = now - self.payloads.min(DAY);
            has_more |= prune_rows(&mut tx, include_str!("../sql/effect/facts_prune.sql"), relayed).await?;
            if let Some(keys) = self.keys {
                has_more |= prune_rows(&mut tx, include_str!("../sql/effect/keys_prune.sql"), now - keys).await?;
            }
            Ok(prune_history(tx, include_str!("../sql/effect/history_prune.sql"), before, now).await? || has_more)
        };
        note(ledger, prune.await, now).await
    }
}

async fn begin(ledger: &Ledger, now: Timestamp) -> Result<Transaction, Error> {
    manifest::current(&mut ledger.begin().await?).await?;
    ledger.add_partitions(now).await?;
    ledger.begin().await
}

/// The statement gives the size of its largest batch.
async fn prune_rows(tx: &mut Transaction, statement: &'static str, before: Timestamp) -> Result<bool, Error> {
    Ok(tx.query_scalar::<i64>(statement).bind(Time(before)).bind(BATCH).fetch_one(&mut **tx).await? == BATCH)
}

/// Deletes a page of keys, or when there are none left drops a partition, and commits.
async fn prune_history(
    mut tx: Transaction,
    page: &'static str,
    before: Timestamp,
    now: Timestamp,
) -> Result<bool, Error> {
    let lock = tx.query_as::<(Option<Time>, Option<Time>)>(
        "select cutoff, reached from {schema}.pruning for update skip locked",
    );
    let Some((begun, reached)) = lock.fetch_optional(&mut *tx).await? else { return tx.commit().await.map(|()| false) };
    let due = Time(Timestamp::from_second(before.as_second().div_euclid(WEEK) * WEEK).unwrap_or(Timestamp::MIN));
    // What was begun is finished first, unless the retention has been raised since.
    let (cutoff, reached) = begun.filter(|begun| *begun <= due).map_or((due, None), |begun| (begun, reached));

    let page = tx.query_as::<(Option<Time>, Option<Json<Vec<search::Searchable>>>)>(page);
    let (further, refiled) = page.bind(cutoff).bind(reached).bind(BATCH).bind(Time(now)).fetch_one(&mut *tx).await?;
    let mut write = Statement::default();
    search::add(&mut write, refiled.into_iter().flat_map(|events| events.0));
    write
        .with("noted as (update {schema}.pruning set cutoff = $1, reached = $2)")
        .bind(cutoff)
        .bind(further.or(reached));
    let ledger = tx.ledger.clone();
    write.commit(tx, now).await?;
    if further.is_some() {
        return Ok(true);
    }

    // In a transaction of its own, which has no other lock on the history.
    let mut tx = ledger.begin().await?;
    let drop = tx.query_scalar::<bool>(
        "update {schema}.pruning set cutoff = case when dropped then cutoff end, reached = case when dropped then reached end
         from (select {schema}.drop_partition($1) as dropped offset 0) partition
         where cutoff = $1
         returning dropped",
    );
    let has_dropped = drop.bind(cutoff).fetch_optional(&mut *tx).await?.unwrap_or_default();
    tx.commit().await.map(|()| has_dropped || cutoff < due)
}

/// Leaves a failure where `status` finds it, until pruning has got to its end again.
async fn note(ledger: &Ledger, result: Result<bool, Error>, now: Timestamp) -> Result<bool, Error> {
    let failure = match &result {
        Ok(true) => return result,
        Ok(false) => None,
        // A backup holds its locks for hours, so only a longer wait is a failure. A race is none at all.
        Err(error) if error.is_lock_timeout() || error.is_race() => {
            Some(("another session has kept the history locked for over a day".into(), now + DAY))
        }
        Err(error) => Some((error.to_string(), now)),
    };
    let mut tx = ledger.begin().await?;
    let update = tx.query(
        "update {schema}.pruning set failure = $1, failing_since = case when $1 is not null then least(failing_since, $2) end
         where failure is distinct from $1",
    );
    let update = update
        .bind(failure.as_ref().map(|(text, _)| brief(text)))
        .bind(failure.as_ref().map(|(_, since)| Time(*since)));
    update.execute(&mut *tx).await?;
    tx.commit().await.and(result)
}

/// Why pruning is failing, if it is.
pub async fn failure(tx: &mut Transaction) -> Result<Option<String>, Error> {
    let query = tx.query_scalar("select failure from {schema}.pruning where failing_since <= now()");
    Ok(query.fetch_optional(&mut **tx).await?)
}
