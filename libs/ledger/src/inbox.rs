//! The event ledger: deliveries, claims and quarantine.

use std::collections::{HashMap, HashSet};

use envelope::{Envelope, Key, Origin};
use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    Error, Time, Transaction, clean, column,
    values::{brief, optional},
};

/// The version of an event that claimed its key.
#[derive(sqlx::FromRow)]
pub struct Claimed {
    pub event_key: Key,
    pub delivery_id: Uuid,
    pub fingerprint: Key,
    pub fingerprint_version: i32,
    pub api_version: Option<String>,
    pub origin: String,
}

/// What a delivery is, if it is not the first of its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Duplicate,
    Changed,
    Unusable,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Duplicate => "duplicate",
            Self::Changed => "changed",
            Self::Unusable => "unusable",
        }
    }
}

pub fn origin(envelope: &Envelope) -> &'static str {
    match envelope.origin() {
        Origin::Webhook => "webhook",
        Origin::Fetched => "fetched",
        Origin::Published => "published",
        Origin::Replay => "replay",
    }
}

/// Claims the events that nobody has claimed, and gives the deliveries that did. The keys must be distinct.
pub async fn claim(tx: &mut Transaction, events: &[&Envelope]) -> Result<HashSet<Uuid>, Error> {
    let events = &mut events.to_vec()[..];
    events.sort_by_cached_key(|event| event.key());
    let query = (tx.query_scalar::<Vec<Uuid>>(include_str!("../sql/events_claim.sql")))
        .bind(column(events, |event| event.key()))
        .bind(column(events, |event| event.fingerprint()))
        .bind(column(events, |event| event.delivery()))
        .bind(column(events, |event| Time(event.received())))
        .bind(column(events, |event| event.occurred().map(Time)))
        .bind(column(events, |event| event.fingerprint_version as i32))
        .bind(column(events, |event| event.secret_index as i32))
        .bind(column(events, |event| clean(&event.source)))
        .bind(column(events, |event| clean(&event.tenant)))
        .bind(column(events, |event| clean(&event.event_id)))
        .bind(column(events, |event| origin(event)))
        .bind(column(events, |event| optional(&event.event_type)))
        .bind(column(events, |event| optional(&event.account)))
        .bind(column(events, |event| optional(&event.object_id)))
        .bind(column(events, |event| optional(&event.schema)))
        .bind(column(events, |event| optional(&event.provider_delivery_id)))
        .bind(column(events, |event| optional(&event.correlation_id)))
        .bind(column(events, |event| optional(&event.traceparent)))
        .bind(column(events, |event| event.subject()));
    Ok(query.fetch_one(&mut **tx).await?.into_iter().collect())
}

/// A statement of its own, because [`claim`]'s cannot see a row that a rival committed while it waited.
pub async fn claimed(tx: &mut Transaction, keys: &[Key]) -> Result<HashMap<Key, Claimed>, Error> {
    let query = tx.query_as::<Claimed>(
        "select event_key, delivery_id, fingerprint, fingerprint_version, api_version, origin
         from {schema}.events where event_key = any ($1)",
    );
    Ok(query.bind(keys).fetch_all(&mut **tx).await?.into_iter().map(|row| (row.event_key, row)).collect())
}

/// Gives the deliveries that were not on record yet.
pub async fn add_deliveries(tx: &mut Transaction, later: &[(&Envelope, Verdict)]) -> Result<HashSet<Uuid>, Error> {
    let query = (tx.query_scalar(include_str!("../sql/deliveries_add.sql")))
        .bind(column(later, |(delivery, _)| delivery.delivery()))
        .bind(column(later, |(delivery, _)| delivery.key()))
        .bind(column(later, |(delivery, _)| Time(delivery.received())))
        .bind(column(later, |(delivery, _)| delivery.secret_index as i32))
        .bind(column(later, |(_, verdict)| verdict.word()))
        .bind(column(later, |(delivery, _)| clean(&delivery.source)))
        .bind(column(later, |(delivery, _)| origin(delivery)))
        .bind(column(later, |(delivery, _)| optional(&delivery.provider_delivery_id)))
        .bind(column(later, |(delivery, _)| optional(&delivery.traceparent)));
    Ok(query.fetch_all(&mut **tx).await?.into_iter().collect())
}

/// Gives the deliveries that got an entry. Another copy of a version that is in quarantine gets none.
pub async fn quarantine(tx: &mut Transaction, entries: &[(&Envelope, &str)]) -> Result<HashSet<Uuid>, Error> {
    let query = (tx.query_scalar(include_str!("../sql/quarantine_add.sql")))
        .bind(column(entries, |(delivery, _)| delivery.delivery()))
        .bind(column(entries, |(delivery, _)| delivery.key()))
        .bind(column(entries, |(delivery, _)| delivery.fingerprint()))
        .bind(column(entries, |(delivery, _)| Time(delivery.received())))
        .bind(column(entries, |(delivery, _)| clean(&delivery.source)))
        .bind(column(entries, |(delivery, _)| optional(&delivery.event_id)))
        .bind(column(entries, |(delivery, _)| optional(&delivery.event_type)))
        .bind(column(entries, |(_, reason)| brief(reason)))
        .bind(column(entries, |(delivery, _)| delivery.subject()));
    Ok(query.fetch_all(&mut **tx).await?.into_iter().collect())
}

pub async fn open_quarantine(tx: &mut Transaction) -> Result<i64, Error> {
    Ok(tx.query_scalar("select count(*) from {schema}.quarantine where closed_at is null").fetch_one(&mut **tx).await?)
}

/// Whether a source that was there at `since` has brought no event since. What a backfill found does not count.
pub async fn is_silent(tx: &mut Transaction, source: &envelope::Scope, since: Timestamp) -> Result<bool, Error> {
    let query = tx.query_scalar(include_str!("../sql/source_is_silent.sql"));
    let entry = serde_json::json!([{ "kind": crate::names::Kind::Source, "key": source.source }]);
    Ok(query
        .bind(&source.source)
        .bind(Time(since))
        .bind(source.provider == "poll")
        .bind(entry)
        .fetch_one(&mut **tx)
        .await?)
}
