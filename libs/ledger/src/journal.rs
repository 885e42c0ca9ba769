//! A consumer's record of the stream: the positions that it has handled, and what it could not get or read.

use std::collections::BTreeMap;

use envelope::{Batch, KeyBuilder, Span, Undecodable};
use jiff::Timestamp;

use crate::{
    Error, Statement, Time, Transaction, column,
    marks::{self, Mark},
    values::brief,
};

/// Messages that a consumer will never get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub kind: &'static str,
    pub partition: Option<i32>,
    pub messages: Option<i64>,
    pub after: Timestamp,
    pub before: Timestamp,
}

/// Records that every message of the batch is handled.
pub fn record(write: &mut Statement, batch: &Batch) {
    write_spans(write, &batch.stream_id, &batch.spans);
    let key = |Undecodable { position, bytes, .. }: &Undecodable| {
        let key = KeyBuilder::new("undecodable").part(&batch.stream_id).part(position.partition.to_be_bytes());
        key.part(position.offset.to_be_bytes()).part(bytes).finish()
    };
    (write.rows(&batch.undecodable))
        .column("key", key)
        .column("partition", |message| message.position.partition)
        .column("\"offset\"", |message| message.position.offset)
        .column("stored_at", |message| Time(message.position.stored_at))
        .column("reason", |message| brief(&message.reason))
        .column("bytes", |message| &message.bytes[..])
        .insert_or("undecodable", "on conflict do nothing");
}

pub async fn add_spans(tx: &mut Transaction, stream_id: &str, spans: &[Span]) -> Result<(), Error> {
    let mut write = Statement::default();
    write_spans(&mut write, stream_id, spans);
    write.fetch(tx).await.map(drop)
}

fn write_spans(write: &mut Statement, stream_id: &str, spans: &[Span]) {
    (write.rows(spans))
        .column("first", |span| span.first)
        .column("last", |span| span.last)
        .column("stream_id", |_| stream_id)
        .column("partition", |span| span.partition)
        .column("first_at", |span| Time(span.first_at))
        .column("last_at", |span| Time(span.last_at))
        .insert_into("positions");
}

/// Takes the recorded spans out, each with its stream's ID, for the caller to put back merged.
/// Gives nothing while another process is doing the same.
pub async fn take_spans(tx: &mut Transaction) -> Result<Option<Vec<(String, Span)>>, Error> {
    let lock = tx.query_scalar::<bool>("select pg_try_advisory_xact_lock('{schema}.positions'::regclass::oid::bigint)");
    if !lock.fetch_one(&mut **tx).await? {
        return Ok(None);
    }
    Ok(Some(read_spans(tx, "delete from {schema}.positions returning *").await?))
}

/// The recorded spans, each with its stream's ID.
pub async fn spans(tx: &mut Transaction) -> Result<Vec<(String, Span)>, Error> {
    read_spans(tx, "table {schema}.positions").await
}

async fn read_spans(tx: &mut Transaction, sql: &'static str) -> Result<Vec<(String, Span)>, Error> {
    let rows = tx.query_as::<(String, i32, i64, i64, Time, Time)>(sql);
    let span = |(id, partition, first, last, Time(first_at), Time(last_at))| {
        (id, Span { partition, first, last, first_at, last_at })
    };
    Ok(rows.fetch_all(&mut **tx).await?.into_iter().map(span).collect())
}

pub async fn add_gap(tx: &mut Transaction, gap: &Gap) -> Result<(), Error> {
    tx.query("insert into {schema}.gaps (kind, partition, messages, after, before) values ($1, $2, $3, $4, $5)")
        .bind(gap.kind)
        .bind(gap.partition)
        .bind(gap.messages)
        // A replay goes by the time of receipt, which is a moment before the broker stores the message.
        .bind(Time(gap.after - std::time::Duration::from_secs(5)))
        .bind(Time(gap.before))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Closes the gaps that had been found by then.
pub async fn close_gaps(tx: &mut Transaction, at: Timestamp) -> Result<(), Error> {
    let close = tx.query("update {schema}.gaps set closed_at = now() where closed_at is null and found_at <= $1");
    close.bind(Time(at)).execute(&mut **tx).await?;
    Ok(())
}

/// Whether the broker was found to have lost its newest data in the last minutes, and the ledger is suspect with no sign of a
/// restore of its own.
pub async fn has_lately_been_truncated(tx: &mut Transaction) -> Result<bool, Error> {
    let query = tx.query_scalar(
        "select exists (select from {schema}.gaps where kind = 'truncated' and found_at > now() - interval '5 minutes')
            and exists (select from {schema}.recovery where verified = 'suspect ' || {schema}.incarnation())",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}

pub async fn open_gaps(tx: &mut Transaction) -> Result<i64, Error> {
    Ok(tx.query_scalar("select count(*) from {schema}.gaps where closed_at is null").fetch_one(&mut **tx).await?)
}

/// What to add to the overview's counts, by minute, source and what happened.
#[derive(Default)]
pub(crate) struct Counts<'a>(BTreeMap<(i64, &'a str, &'static str), Count>);

struct Count {
    count: i64,
    last_at: Timestamp,
    last_pushed_at: Option<Timestamp>,
}

impl<'a> Counts<'a> {
    /// `is_pushed` says that it is a new event that shows its source to be alive.
    pub fn add(&mut self, at: Timestamp, source: &'a str, what: &'static str, is_pushed: bool) {
        let first = Count { count: 0, last_at: at, last_pushed_at: None };
        let count = self.0.entry((at.as_second().div_euclid(60), source, what)).or_insert(first);
        (count.count, count.last_at) = (count.count + 1, count.last_at.max(at));
        count.last_pushed_at = count.last_pushed_at.max(is_pushed.then_some(at));
    }

    pub fn write(&self, write: &mut Statement) {
        let rows = Vec::from_iter(&self.0);
        if !rows.is_empty() {
            (write.with(include_str!("../sql/counts_add.sql")))
                .bind(column(&rows, |((minute, ..), _)| Time(Timestamp::from_second(minute * 60).unwrap_or_default())))
                .bind(column(&rows, |((_, source, _), _)| crate::clean(source)))
                .bind(column(&rows, |((.., what), _)| *what))
                .bind(column(&rows, |(_, count)| count.count))
                .bind(column(&rows, |(_, count)| Time(count.last_at)))
                .bind(column(&rows, |(_, count)| count.last_pushed_at.map(Time)));
        }
    }
}

/// Records who decided what, and why: once for each subject, or once if there is none.
pub async fn add_decision(
    tx: &mut Transaction,
    actor: &str,
    decision: &str,
    subjects: &[envelope::Key],
    note: &str,
) -> Result<(), Error> {
    let insert = tx.query_scalar(
        "insert into {schema}.decisions (actor, decision, subject, note)
         select $1, $2, subject, $4 from (values (1)) one left join unnest($3) subject on true returning at",
    );
    let at = insert.bind(actor).bind(decision).bind(subjects).bind(brief(note)).fetch_one(&mut **tx).await?;
    let (actor, decision, subjects) = (actor.to_owned(), decision.to_owned(), subjects.to_vec());
    marks::add(tx, &[Mark::Decision(marks::Decision { at, actor, decision, subjects })]).await
}
