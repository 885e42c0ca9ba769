use std::collections::{HashMap, HashSet};

use envelope::{Envelope, Key};
use jiff::Timestamp;

use super::Action;
use crate::{Error, Time, Transaction, clean, column, values::brief};

/// What an effect made of one event.
pub struct Receipt<'a> {
    pub event: &'a Envelope,
    /// Why the event was not planned at all.
    pub skipped: Option<String>,
    /// A rule that failed on the event has a dead one here.
    pub actions: Vec<Action>,
}

impl Receipt<'_> {
    pub fn skip(&mut self, reason: String) {
        (self.skipped, self.actions) = (Some(reason), Vec::new());
    }

    pub fn outcome(&self) -> (&'static str, Option<&str>) {
        match (&self.skipped, self.actions.iter().find(|action| action.content.input.is_none())) {
            (Some(reason), _) => ("skipped", Some(reason)),
            (_, Some(failed)) => ("failed", failed.reason.as_deref()),
            _ if self.actions.is_empty() => ("no_rule", None),
            _ => ("planned", None),
        }
    }
}

/// Gives the events that had no receipt. Their keys must be distinct.
pub async fn claim(tx: &mut Transaction, receipts: &[Receipt<'_>], now: Timestamp) -> Result<HashSet<Key>, Error> {
    let receipts = &mut Vec::from_iter(receipts)[..];
    receipts.sort_by_cached_key(|receipt| receipt.event.key());
    let mut actions = Vec::new();
    let slices = column(receipts, |receipt| {
        let first = actions.len() as i32 + 1;
        actions.extend(receipt.actions.iter().map(|action| action.key));
        (first, actions.len() as i32)
    });
    let query = (tx.query_scalar::<Vec<Key>>(include_str!("../../sql/receipts_claim.sql")))
        .bind(Time(now))
        .bind(column(receipts, |receipt| receipt.event.key()))
        .bind(column(receipts, |receipt| receipt.event.fingerprint()))
        .bind(column(receipts, |receipt| clean(&receipt.event.source)))
        .bind(column(receipts, |receipt| clean(&receipt.event.event_id)))
        .bind(column(receipts, |receipt| receipt.outcome().0))
        .bind(column(receipts, |receipt| receipt.outcome().1.map(brief)))
        .bind(column(&slices, |(first, _)| *first))
        .bind(column(&slices, |(_, last)| *last))
        .bind(actions);
    Ok(query.fetch_one(&mut **tx).await?.into_iter().collect())
}

/// The version of each of these events that has a receipt.
pub async fn fingerprints(tx: &mut Transaction, events: &[Key]) -> Result<HashMap<Key, Key>, Error> {
    let query = tx.query_as("select event_key, fingerprint from {schema}.receipts where event_key = any ($1)");
    Ok(query.bind(events).fetch_all(&mut **tx).await?.into_iter().collect())
}

pub async fn replace_versions(tx: &mut Transaction, receipts: &[Receipt<'_>]) -> Result<(), Error> {
    tx.query("update {schema}.receipts r set fingerprint = new.version from unnest($1, $2) as new (key, version) where r.event_key = new.key")
        .bind(column(receipts, |receipt| receipt.event.key()))
        .bind(column(receipts, |receipt| receipt.event.fingerprint()))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Notes that all the actions of these events belong to earlier events. Each comes with that earlier event, if its
/// action is not stored yet.
pub async fn mark_same_action(tx: &mut Transaction, repeats: &[(Key, Option<Key>)]) -> Result<(), Error> {
    if !repeats.is_empty() {
        tx.query(include_str!("../../sql/receipts_same_action.sql"))
            .bind(column(repeats, |(event, _)| *event))
            .bind(column(repeats, |(_, earlier)| *earlier))
            .execute(&mut **tx)
            .await?;
    }
    Ok(())
}
