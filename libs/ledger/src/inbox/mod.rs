//! The inbox's ledger: events, their deliveries and payloads, and the quarantine.

pub mod erasure;
pub mod fetches;
pub mod payloads;
pub mod quarantine;
pub mod search;

use std::collections::{HashMap, HashSet};

use envelope::{Batch, DeliveryId, Envelope, EventKey, Key, Origin};
use jiff::Timestamp;
use serde::Deserialize;
use sqlx::Row;

use self::search::Searchable;
use crate::{
    Error, Statement, Time, Transaction, clean, column,
    effect::list,
    erasures::Tombstones,
    journal::{self, Counts},
    manifest,
    values::{brief, optional},
};

/// What the inbox has of an event: the version that claimed its key, and what came after.
#[derive(Default, Deserialize)]
pub struct Claimed {
    pub delivery_id: DeliveryId,
    pub fingerprint: Key,
    pub fingerprint_version: u32,
    pub api_version: Option<String>,
    pub origin: String,
    /// The fingerprints of its other versions.
    pub quarantined: HashSet<Key>,
}

impl Claimed {
    pub fn by(first: &Envelope) -> Self {
        Self {
            delivery_id: first.delivery(),
            fingerprint: first.fingerprint(),
            fingerprint_version: first.fingerprint_version,
            api_version: optional(&first.schema).map(String::from),
            origin: origin(first).to_owned(),
            quarantined: HashSet::new(),
        }
    }
}

/// What the inbox has for the deliveries of a batch.
pub struct Known {
    pub events: HashMap<EventKey, Claimed>,
    /// The deliveries that are on record, other than first ones.
    pub recorded: HashSet<DeliveryId>,
    pub tombstones: Tombstones,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    First,
    Duplicate,
    Changed,
    Unusable,
}

/// A delivery that is to go on record.
pub struct Entry<'a> {
    pub delivery: &'a Envelope,
    pub verdict: Verdict,
    /// Its subject was erased. It still claims its key, so that nothing asks for it again, but it leaves nothing else.
    pub is_erased: bool,
    /// Why it goes into quarantine, if it does.
    pub suspicion: Option<&'a str>,
}

fn origin(envelope: &Envelope) -> &'static str {
    match envelope.origin() {
        Origin::Webhook => "webhook",
        Origin::Fetched => "fetched",
        Origin::Published => "published",
        Origin::Replay => "replay",
        Origin::Fact => "fact",
    }
}

/// Nothing for a delivery that is no event.
pub fn slot_of(delivery: &Envelope) -> Option<Key> {
    delivery.key().map(|key| crate::slot::of(&delivery.event_id, *key))
}

pub async fn read(tx: &mut Transaction, deliveries: &[&Envelope]) -> Result<Known, Error> {
    let mut read = Statement::default();
    manifest::select(&mut read);
    Tombstones::select(&mut read, &Vec::from_iter(deliveries.iter().filter_map(|delivery| delivery.subject())));
    read.with("claimed as (select * from {schema}.keys where slot = any ($1))");
    read.select(include_str!("../../sql/inbox/claims_read.sql"));
    read.bind(column(deliveries, |delivery| slot_of(delivery)))
        .bind(column(deliveries, |delivery| delivery.delivery()));
    let row = read.fetch(tx).await?;
    manifest::check(tx, &row, None).await?;

    #[derive(Deserialize)]
    struct Found {
        slot: Key,
        /// Missing only if someone has deleted the row by hand. The key still counts.
        first: Option<Claimed>,
    }
    let found =
        list::<Found>(&row, "claimed")?.into_iter().map(|Found { slot, first }| (slot, first.unwrap_or_default()));
    let mut found = HashMap::<_, _>::from_iter(found);
    let claimed = |delivery: &&Envelope| delivery.key().zip(found.remove(&slot_of(delivery)?));
    Ok(Known {
        events: deliveries.iter().filter_map(claimed).collect(),
        recorded: row.try_get::<Vec<DeliveryId>, _>("recorded")?.into_iter().collect(),
        tombstones: Tombstones::from_row(&row)?,
    })
}

/// Stores the entries, notes that every message of the batch is handled, and commits.
pub async fn commit(tx: Transaction, entries: &[Entry<'_>], batch: &Batch, now: Timestamp) -> Result<(), Error> {
    let (mut write, mut counts) = (Statement::default(), Counts::default());
    let (first, mut later): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.verdict == Verdict::First);
    write_events(&mut write, first, now);
    later.sort_unstable_by_key(|entry| entry.delivery.delivery());
    write_later(&mut write, &later);

    let is_kept = |entry: &&Entry| entry.suspicion.is_some() || (entry.verdict == Verdict::First && !entry.is_erased);
    payloads::add(&mut write, &Vec::from_iter(entries.iter().filter(is_kept).map(|entry| entry.delivery)));
    for Entry { delivery, verdict, .. } in entries {
        let is_pushed = *verdict == Verdict::First && delivery.origin() != Origin::Fetched;
        counts.add(delivery.received(), &delivery.source, verdict.into(), is_pushed);
    }
    counts.write(&mut write);
    journal::record(&mut write, batch);
    write.commit(tx, now).await
}

/// Puts an event that was pruned back on record, without its payload, and commits.
pub async fn put_back(mut tx: Transaction, event: &Envelope, now: Timestamp) -> Result<(), Error> {
    let mut write = Statement::default();
    if read(&mut tx, &[event]).await?.events.is_empty() {
        let entry = Entry { delivery: event, verdict: Verdict::First, is_erased: false, suspicion: None };
        write_events(&mut write, vec![&entry], now);
    }
    write.commit(tx, now).await
}

fn write_events(write: &mut Statement, mut events: Vec<&Entry>, now: Timestamp) {
    events.sort_by_cached_key(|event| slot_of(event.delivery));
    (write.rows(&events))
        .column("slot", |event| slot_of(event.delivery))
        .column("filed_at", |_| Time(now))
        .column("received_at", |event| Time(event.delivery.received()))
        .insert_into("keys");

    // In this order, each row goes at the end of the history's index.
    events.sort_unstable_by_key(|event| event.delivery.received_at);
    let object = |event: &Entry<'_>| optional(&event.delivery.object_id).filter(|_| !event.is_erased).map(String::from);
    (write.rows(&events))
        .column("event_key", |event| event.delivery.key())
        .column("filed_at", |_| Time(now))
        .column("received_at", |event| Time(event.delivery.received()))
        .column("occurred_at", |event| event.delivery.occurred().map(Time))
        .column("fingerprint", |event| event.delivery.fingerprint())
        .column("delivery_id", |event| event.delivery.delivery())
        .column("subject_key", |event| event.delivery.subject())
        .column("cause_key", |event| event.delivery.cause_key())
        .column("fingerprint_version", |event| event.delivery.fingerprint_version as i32)
        .column("secret_index", |event| event.delivery.secret_index as i32)
        .column("source", |event| clean(&event.delivery.source))
        .column("tenant", |event| clean(&event.delivery.tenant))
        .column("event_id", |event| clean(&event.delivery.event_id))
        .column("origin", |event| origin(event.delivery))
        .column("event_type", |event| optional(&event.delivery.event_type))
        .column("account", |event| optional(&event.delivery.account))
        .column("object_id", |event| object(event))
        .column("api_version", |event| optional(&event.delivery.schema))
        .column("provider_delivery_id", |event| optional(&event.delivery.provider_delivery_id))
        .column("correlation_id", |event| optional(&event.delivery.correlation_id))
        .column("traceparent", |event| optional(&event.delivery.traceparent))
        .insert_into("event_history");
    search::add(write, events.iter().map(|event| Searchable::of(event.delivery, event.is_erased)));
}

fn write_later(write: &mut Statement, later: &[&Entry]) {
    (write.rows(later))
        .column("delivery_id", |entry| entry.delivery.delivery())
        .column("event_key", |entry| entry.delivery.key())
        .column("received_at", |entry| Time(entry.delivery.received()))
        .column("secret_index", |entry| entry.delivery.secret_index as i32)
        .column("verdict", |entry| <&str>::from(entry.verdict))
        .column("source", |entry| clean(&entry.delivery.source))
        .column("origin", |entry| origin(entry.delivery))
        .column("provider_delivery_id", |entry| optional(&entry.delivery.provider_delivery_id))
        .column("traceparent", |entry| optional(&entry.delivery.traceparent))
        .insert_into("later_deliveries");

    let suspects = Vec::from_iter(later.iter().filter_map(|entry| Some((entry.delivery, entry.suspicion?))));
    (write.rows(&suspects))
        .column("delivery_id", |(delivery, _)| delivery.delivery())
        .column("event_key", |(delivery, _)| delivery.key())
        .column("fingerprint", |(delivery, _)| delivery.fingerprint())
        .column("received_at", |(delivery, _)| Time(delivery.received()))
        .column("source", |(delivery, _)| clean(&delivery.source))
        .column("event_id", |(delivery, _)| optional(&delivery.event_id))
        .column("event_type", |(delivery, _)| optional(&delivery.event_type))
        .column("reason", |(_, reason)| brief(reason))
        .column("subject_key", |(delivery, _)| delivery.subject())
        .insert_or("quarantine", "on conflict do nothing");
}

pub async fn open_quarantine(tx: &mut Transaction) -> Result<i64, Error> {
    Ok(tx.query_scalar("select count(*) from {schema}.quarantine where closed_at is null").fetch_one(&mut **tx).await?)
}

/// Whether a source that was there at `since` has brought no event since. What a backfill found does not count.
pub async fn is_silent(tx: &mut Transaction, source: &envelope::Scope, since: Timestamp) -> Result<bool, Error> {
    let query = tx.query_scalar(include_str!("../../sql/inbox/source_is_silent.sql"));
    let entry = serde_json::json!([{ "kind": crate::names::Kind::Source, "key": source.source }]);
    Ok(query
        .bind(&source.source)
        .bind(Time(since))
        .bind(source.provider == "poll")
        .bind(entry)
        .fetch_one(&mut **tx)
        .await?)
}
