//! A consumer's record of the stream: the positions that it has handled, and what it could not get or read.

use std::collections::BTreeMap;

use envelope::{Batch, KeyBuilder, Span};
use jiff::Timestamp;

use crate::{Error, Time, Transaction, column, values::brief};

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
pub async fn record(tx: &mut Transaction, batch: &Batch) -> Result<(), Error> {
    add_spans(tx, &batch.stream_id, &batch.spans).await?;
    for message in &batch.undecodable {
        let position = message.position;
        let key = KeyBuilder::new("undecodable").part(&batch.stream_id).part(position.partition.to_be_bytes());
        tx.query("insert into {schema}.undecodable values ($1, $2, $3, $4, $5, $6) on conflict do nothing")
            .bind(key.part(position.offset.to_be_bytes()).part(&message.bytes).finish())
            .bind(position.partition)
            .bind(position.offset)
            .bind(Time(position.stored_at))
            .bind(brief(&message.reason))
            .bind(&message.bytes[..])
            .execute(&mut **tx)
            .await?;
    }
    Ok(())
}

pub async fn add_spans(tx: &mut Transaction, stream_id: &str, spans: &[Span]) -> Result<(), Error> {
    tx.query("insert into {schema}.positions select $1, * from unnest($2, $3, $4, $5, $6)")
        .bind(stream_id)
        .bind(column(spans, |span| span.partition))
        .bind(column(spans, |span| span.first))
        .bind(column(spans, |span| span.last))
        .bind(column(spans, |span| Time(span.first_at)))
        .bind(column(spans, |span| Time(span.last_at)))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Takes the recorded spans out, each with its stream's ID, for the caller to put back merged.
/// Gives nothing while another process is doing the same.
pub async fn take_spans(tx: &mut Transaction) -> Result<Option<Vec<(String, Span)>>, Error> {
    let lock = tx.query_scalar::<bool>("select pg_try_advisory_xact_lock('{schema}.positions'::regclass::oid::bigint)");
    if !lock.fetch_one(&mut **tx).await? {
        return Ok(None);
    }
    let rows = tx.query_as::<(String, i32, i64, i64, Time, Time)>("delete from {schema}.positions returning *");
    let span = |(id, partition, first, last, Time(first_at), Time(last_at))| {
        (id, Span { partition, first, last, first_at, last_at })
    };
    Ok(Some(rows.fetch_all(&mut **tx).await?.into_iter().map(span).collect()))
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

pub async fn open_gaps(tx: &mut Transaction) -> Result<i64, Error> {
    Ok(tx.query_scalar("select count(*) from {schema}.gaps where closed_at is null").fetch_one(&mut **tx).await?)
}

/// What to add to the overview's counts: by minute, source and what happened, how often and when last.
pub struct Counts<'a>(BTreeMap<(i64, &'a str, &'static str), (i64, Timestamp)>);

impl<'a> FromIterator<(Timestamp, &'a str, &'static str)> for Counts<'a> {
    fn from_iter<I: IntoIterator<Item = (Timestamp, &'a str, &'static str)>>(happenings: I) -> Self {
        let mut counts = BTreeMap::new();
        for (at, source, what) in happenings {
            let (count, last_at) = counts.entry((at.as_second().div_euclid(60), source, what)).or_insert((0, at));
            (*count, *last_at) = (*count + 1, at.max(*last_at));
        }
        Self(counts)
    }
}

impl Counts<'_> {
    pub async fn add(&self, tx: &mut Transaction) -> Result<(), Error> {
        let rows = Vec::from_iter(&self.0);
        if !rows.is_empty() {
            tx.query(include_str!("../sql/counts_add.sql"))
                .bind(column(&rows, |((minute, ..), _)| Time(Timestamp::from_second(minute * 60).unwrap_or_default())))
                .bind(column(&rows, |((_, source, _), _)| crate::clean(source)))
                .bind(column(&rows, |((.., what), _)| *what))
                .bind(column(&rows, |(_, (count, _))| *count))
                .bind(column(&rows, |(_, (_, last_at))| Time(*last_at)))
                .execute(&mut **tx)
                .await?;
        }
        Ok(())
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
    let sql = "insert into {schema}.decisions (actor, decision, subject, note) select $1, $2, subject, $4 from (values (1)) one left join unnest($3) subject on true";
    tx.query(sql).bind(actor).bind(decision).bind(subjects).bind(brief(note)).execute(&mut **tx).await?;
    Ok(())
}
