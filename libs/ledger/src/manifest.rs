//! What `migrate` records in a ledger about the configuration.

use std::collections::BTreeMap;

use envelope::Key;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{Row, postgres::PgRow, types::Json};

use crate::{Error, Ledger, Statement, Time, Transaction, names::Entry};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub rules_hash: Key,
    pub names: Vec<Entry>,
    /// For each source that the effect has ever read: the time before which it skips events, if any.
    pub starts: BTreeMap<String, Option<Timestamp>>,
    /// How many migrations of each kind the schema has.
    pub schemas: BTreeMap<String, usize>,
}

/// The format of the ledgers that this program reads and writes.
const FORMAT: i32 = 2;

/// In seconds. Deadlines and retention go by each process's clock, which must therefore be near PostgreSQL's.
const MAX_SKEW: i64 = 60;

/// The manifest in force. It cannot change until the transaction ends, as [`record`] needs the table to itself.
pub async fn current(tx: &mut Transaction) -> Result<Manifest, Error> {
    let mut read = Statement::default();
    select(&mut read);
    read.select("(select manifest from in_force) as manifest");
    let row = read.fetch(tx).await?;
    check(tx, &row, None).await?;
    Ok(row.try_get::<Json<Manifest>, _>("manifest")?.0)
}

/// Adds what [`check`] needs to a transaction's first statement.
pub(crate) fn select(read: &mut Statement) {
    // `for key share` takes the table lock that `lock` waits for.
    read.with(
        "in_force as (
            select format, rules_hash, manifest from {schema}.manifest_history
            where not exists (select from {schema}.manifest_history where false for key share)
            order by number desc limit 1
         )",
    );
    read.select(
        "(select format from in_force), (select rules_hash from in_force), current_setting('synchronous_commit'), clock_timestamp(),
         exists (select from {schema}.recovery where verified = {schema}.incarnation()) as is_verified",
    );
}

/// Whether this process may use the ledger. One that has planned with other rules than those on record would give an event
/// a receipt without the action that a new rule wants.
pub(crate) async fn check(tx: &mut Transaction, row: &PgRow, rules_hash: Option<Key>) -> Result<(), Error> {
    match row.try_get::<Option<i32>, _>("format")? {
        Some(FORMAT) => {}
        Some(format) if format > FORMAT => return Err(Error::TooNew(format)),
        _ => return Err(Error::NotMigrated),
    }
    if row.try_get::<&str, _>("current_setting")? == "off" {
        // A connection keeps the role's settings from when it was made, so this one would outlast their mending.
        tx.discard_connection().await;
        return Err(Error::Asynchronous);
    }
    compare_clock(row.try_get("clock_timestamp")?)?;
    if tx.ledger.is_for_claims && !row.try_get::<bool, _>("is_verified")? {
        return Err(Error::Unverified);
    }
    let on_record: Key = row.try_get("rules_hash")?;
    if rules_hash.is_none_or(|hash| hash == on_record) { Ok(()) } else { Err(Error::OtherRules) }
}

/// Fails if this process's clock is far from PostgreSQL's. Reading the manifest checks that too.
pub async fn check_clock(tx: &mut Transaction) -> Result<(), Error> {
    compare_clock(tx.query_scalar("select clock_timestamp()").fetch_one(&mut **tx).await?)
}

fn compare_clock(Time(of_server): Time) -> Result<(), Error> {
    let skew = Timestamp::now().duration_since(of_server).as_secs().abs();
    if skew > MAX_SKEW { Err(Error::Clock(skew)) } else { Ok(()) }
}

/// Every manifest, oldest first, also of a ledger that has yet to be upgraded. One that does not exist has none.
pub async fn history(ledger: &Ledger) -> Result<Vec<Manifest>, Error> {
    for sql in [HISTORY, "select manifest, 1 from {schema}.manifests order by number"] {
        match read_history(&mut ledger.begin().await?, sql).await {
            Err(Error::NotMigrated) => {}
            history => return history,
        }
    }
    Ok(Vec::new())
}

const HISTORY: &str = "select manifest, format from {schema}.manifest_history order by number";

/// The history, once the claims in flight have ended. No new one starts until the transaction ends. This mode of
/// lock does not wait for a backup.
pub async fn lock(tx: &mut Transaction) -> Result<Vec<Manifest>, Error> {
    tx.query("lock table {schema}.manifest_history in exclusive mode").execute(&mut **tx).await?;
    read_history(tx, HISTORY).await
}

pub async fn record(tx: &mut Transaction, manifest: &Manifest) -> Result<(), Error> {
    let query = tx.query("insert into {schema}.manifest_history (rules_hash, manifest, format) values ($1, $2, $3)");
    query.bind(manifest.rules_hash).bind(Json(manifest)).bind(FORMAT).execute(&mut **tx).await?;
    Ok(())
}

async fn read_history(tx: &mut Transaction, sql: &'static str) -> Result<Vec<Manifest>, Error> {
    let read = |(Json(manifest), format)| if format > FORMAT { Err(Error::TooNew(format)) } else { Ok(manifest) };
    tx.query_as::<(Json<Manifest>, i32)>(sql).fetch_all(&mut **tx).await?.into_iter().map(read).collect()
}

/// Gives whether the ledger had a later start for the source, as it has when `migrate` has added that again after a restore.
pub async fn recall_start(tx: &mut Transaction, source: &str, start: Timestamp) -> Result<bool, Error> {
    let update = tx.query(
        "update {schema}.manifest_history set manifest = jsonb_set(manifest, array['starts', $1], to_jsonb($2))
         where (manifest -> 'starts' ->> $1)::timestamptz > $2::timestamptz",
    );
    Ok(update.bind(source).bind(start.to_string()).execute(&mut **tx).await?.rows_affected() > 0)
}

/// When `migrate` last recorded other rules than those before.
pub async fn rules_changed_at(tx: &mut Transaction) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar::<Option<Time>>(
        "select max(migrated_at)
         from (select *, lag(rules_hash) over (order by number) as before from {schema}.manifest_history) manifests
         where rules_hash <> before",
    );
    Ok(query.fetch_one(&mut **tx).await?.map(|time| time.0))
}

/// When `migrate` last recorded a change among the rules that have had their version raised.
pub async fn versions_raised_at(tx: &mut Transaction) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar::<Option<Time>>(
        "select max(migrated_at)
         from (
             select migrated_at, raised, lag(raised) over (order by number) as before
             from {schema}.manifest_history, jsonb_path_query_array(manifest, '$.names[*] ? (@.version > 1)') as raised
         ) manifests
         where raised <> before",
    );
    Ok(query.fetch_one(&mut **tx).await?.map(|time| time.0))
}

/// When the ledger was made.
pub async fn began(tx: &mut Transaction) -> Result<Timestamp, Error> {
    let query = tx.query_scalar::<Time>("select migrated_at from {schema}.manifest_history order by number limit 1");
    Ok(query.fetch_optional(&mut **tx).await?.ok_or(Error::NotMigrated)?.0)
}
