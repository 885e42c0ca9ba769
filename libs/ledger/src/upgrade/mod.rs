//! Takes a ledger from format 1 to format 2.
//!
//! The migrations set the old tables aside and make the new ones. The rows are then moved a page at a time: each
//! transaction deletes what it has copied, so a run that is killed goes on where it stopped. Nothing uses the ledger until
//! `migrate` records a manifest with the new format, which it does last.

mod effect;
mod inbox;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use sqlx::{AssertSqlSafe, Executor};

use crate::{Error, Ledger, Schema, Transaction, schema::patiently};

/// Blocks of an old table that one transaction moves. They hold some thousands of rows.
const BLOCKS: i64 = 128;

const TELL_EVERY: Duration = Duration::from_secs(2);

/// Gets each line about the progress of a long upgrade.
pub type Tell<'a> = &'a (dyn Fn(String) + Sync);

/// Applies the migrations, and moves any rows of format 1. Gives notes for the operator.
///
/// `inbox` is asked whom an effect's old actions are about, so that erasure finds them when their events are gone.
pub async fn run(
    ledger: &Ledger,
    schemas: &[Schema],
    inbox: Option<&Ledger>,
    tell: Tell<'_>,
) -> Result<Vec<String>, Error> {
    effect::let_attempts_end(ledger, tell).await?;
    ledger.migrate(schemas).await?;
    patiently(|| ledger.add_partitions(Timestamp::now())).await?;
    let (is_inbox, is_effect) = (exists(ledger, "format_1_events").await?, exists(ledger, "format_1_actions").await?);
    let mut upgrade = Upgrade { ledger, tell, told_at: Instant::now() };
    if is_inbox {
        upgrade.inbox().await?;
    } else if is_effect {
        upgrade.effect(inbox).await?;
    } else {
        return Ok(Vec::new());
    }
    patiently(|| drop_old_tables(ledger)).await
}

async fn exists(ledger: &Ledger, table: &str) -> Result<bool, Error> {
    let mut tx = ledger.begin().await?;
    let query =
        tx.query_scalar("select exists (select from pg_tables where schemaname = '{schema}' and tablename = $1)");
    Ok(query.bind(table).fetch_one(&mut *tx).await?)
}

/// A table that something of the user's still depends on is left there, empty.
async fn drop_old_tables(ledger: &Ledger) -> Result<Vec<String>, Error> {
    let mut tx = ledger.begin_with("set local lock_timeout = '1s'").await?;
    tx.execute(sqlx::raw_sql(crate::connection::qualify(
        include_str!("../../sql/upgrade/finish.sql"),
        ledger.schema(),
    )))
    .await?;
    let left: Vec<String> = tx.query_scalar("table pg_temp.left_behind").fetch_all(&mut *tx).await?;
    tx.commit().await?;
    let note = |what| {
        format!(
            "ledger {}: {what}. That table is empty now, so point this at the view of the same name",
            ledger.schema()
        )
    };
    Ok(left.into_iter().map(note).collect())
}

struct Upgrade<'a> {
    ledger: &'a Ledger,
    tell: Tell<'a>,
    told_at: Instant,
}

/// A page of an old table, as the `$1` and `$2` of a statement that has `ctid >= $1::tid and ctid < $2::tid`.
type Page = [String; 2];

impl Upgrade<'_> {
    async fn begin(&self) -> Result<Transaction, Error> {
        // A page that a crash forgets is still in its old table. The last commit of `migrate` waits for all before it.
        self.ledger.begin_with("set local synchronous_commit = off; set local enable_seqscan = on").await
    }

    /// Makes the partitions for each time in the column, and gives the table's pages.
    async fn prepare(&self, table: &str, time: &str) -> Result<Vec<Page>, Error> {
        let (mut tx, schema) = (self.begin().await?, self.ledger.schema());
        let table = format!("{schema}.format_1_{table}");
        let sql = format!(
            "select count({schema}.add_partitions(week)::text), pg_relation_size('{table}') / current_setting('block_size')::bigint
             from (select distinct date_bin('7 days', {time}, 'epoch') as week from {table} union select now()) weeks where week is not null"
        );
        let (_, blocks): (i64, i64) = sqlx::query_as(AssertSqlSafe(sql)).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        let page = |first: i64| [first, first + BLOCKS].map(|block| format!("({block},0)"));
        Ok((0..blocks).step_by(BLOCKS as usize).map(page).collect())
    }

    fn tell(&mut self, what: &str, done: usize, all: usize) {
        if self.told_at.elapsed() > TELL_EVERY {
            (self.tell)(format!(
                "ledger {}: moving {what}, {}%",
                self.ledger.schema(),
                (100 * done / all.max(1)).min(100)
            ));
            self.told_at = Instant::now();
        }
    }

    /// Without statistics, the first queries on the new tables could be planned badly.
    async fn analyze(&self, tables: &'static str) -> Result<(), Error> {
        let mut tx = self.ledger.begin().await?;
        tx.query(tables).execute(&mut *tx).await?;
        tx.commit().await
    }
}
