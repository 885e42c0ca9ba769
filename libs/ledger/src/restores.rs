//! Whether the ledger is known to have all that it committed, and the record of the times when it did not.
//!
//! A ledger can only lose commits together with its incarnation, which changes with each start of the server and when the
//! tables are made anew. So it stores the incarnation in which it was last compared with the stream. A backup or a replica
//! has an earlier one, and every transaction sees that.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;

use crate::{Error, Time, Transaction};

/// Offsets of one partition. Ledgers store this as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub partition: i32,
    pub offsets: Range<i64>,
}

/// What a recovery has brought back.
#[derive(Clone, Copy, Default)]
pub struct Recovered {
    /// Whether it met any mark that the ledger had forgotten.
    pub has_forgotten: bool,
    /// How many it has read again so far. The other counts are of its last step.
    pub events: i64,
    pub finished_actions: i64,
    pub decisions: i64,
    pub lost_imports: i64,
}

/// The present incarnation, unless the ledger is verified for it.
pub async fn unverified(tx: &mut Transaction) -> Result<Option<String>, Error> {
    let query = tx.query_scalar(
        "select {schema}.incarnation() where not exists (select from {schema}.recovery where verified = {schema}.incarnation())",
    );
    Ok(query.fetch_optional(&mut **tx).await?)
}

/// Whether this is the only transaction that asks. It then stays so until it ends.
pub async fn take_turn(tx: &mut Transaction) -> Result<bool, Error> {
    let query =
        tx.query_scalar("select pg_try_advisory_xact_lock(hashtext('hooklatch recovery'), hashtext('{schema}'))");
    Ok(query.fetch_one(&mut **tx).await?)
}

/// Whether the ledger is still unverified. Nobody can verify it until the transaction ends.
pub async fn hold(tx: &mut Transaction) -> Result<bool, Error> {
    let query = tx.query_scalar("select verified <> {schema}.incarnation() from {schema}.recovery for no key update");
    Ok(query.fetch_one(&mut **tx).await?)
}

/// `pg_restore` loads the rows first, and makes the primary keys afterwards.
pub async fn is_whole(tx: &mut Transaction) -> Result<bool, Error> {
    let query = tx.query_scalar(
        "select count(*) = 4 from pg_constraint
         where contype = 'p' and conrelid = any ('{{schema}.counts, {schema}.keys, {schema}.recovery, {schema}.tombstones}'::regclass[])",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}

/// Stops claims and attempts until the ledger has been compared with the stream again.
pub async fn suspect(tx: &mut Transaction) -> Result<(), Error> {
    tx.query("update {schema}.recovery set verified = 'suspect ' || {schema}.incarnation()").execute(&mut **tx).await?;
    Ok(())
}

/// The restore that is being recovered from, if any: how far back it went, and what has to be read.
pub async fn unfinished(tx: &mut Transaction) -> Result<Option<(Timestamp, Vec<Stretch>)>, Error> {
    let query =
        tx.query_as::<(Time, Json<_>)>("select restored_to, ranges from {schema}.restores where finished_at is null");
    Ok(query.fetch_optional(&mut **tx).await?.map(|(to, ranges)| (to.0, ranges.0)))
}

/// Records a restore, or adds to the record of the one that is being recovered from.
pub async fn note(
    tx: &mut Transaction,
    (restored_to, blind_until): (Timestamp, Option<Timestamp>),
    stretches: &[Stretch],
    recovered: Recovered,
) -> Result<(), Error> {
    let note = tx.query(include_str!("../sql/restore_note.sql")).bind(Time(restored_to)).bind(blind_until.map(Time));
    let note = note.bind(Json(stretches)).bind(recovered.events).bind(recovered.finished_actions);
    note.bind(recovered.decisions).bind(recovered.lost_imports).execute(&mut **tx).await?;
    Ok(())
}

pub async fn blind_until(tx: &mut Transaction) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar::<Option<Time>>(
        "select blind_until from {schema}.recovery
         where exists (select from {schema}.restores where finished_at is null and is_beyond_stream)",
    );
    Ok(query.fetch_optional(&mut **tx).await?.flatten().map(|time| time.0))
}

/// Lets claims and attempts go on, unless the server has started again since the recovery began.
pub async fn verify(tx: &mut Transaction, incarnation: &str, in_doubt: i64) -> Result<(), Error> {
    tx.query(include_str!("../sql/restore_finish.sql")).bind(incarnation).bind(in_doubt).execute(&mut **tx).await?;
    Ok(())
}

pub async fn unacknowledged(tx: &mut Transaction) -> Result<i64, Error> {
    let query = tx.query_scalar("select count(*) from {schema}.restores where acknowledged_at is null");
    Ok(query.fetch_one(&mut **tx).await?)
}

/// Gives how many restores were waiting for that. One that is still being recovered from goes on waiting.
pub async fn acknowledge(tx: &mut Transaction) -> Result<i64, Error> {
    let query = tx.query_scalar(
        "with restores as (
            update {schema}.restores set acknowledged_at = now() where acknowledged_at is null and finished_at is not null returning 1
         ) select count(*) from restores",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}
