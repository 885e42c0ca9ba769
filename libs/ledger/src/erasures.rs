//! Tombstones keep an erased person's data from coming back.

use std::collections::HashMap;

use envelope::{Envelope, Key, Origin};
use jiff::Timestamp;
use sqlx::types::Json;

use crate::{
    Error, Time, Transaction,
    effect::{Heads, resources},
};

/// When each subject was erased.
#[derive(Default)]
pub struct Tombstones(HashMap<Key, Timestamp>);

impl Tombstones {
    /// Those of these envelopes' subjects.
    pub async fn of(tx: &mut Transaction, envelopes: &[Envelope]) -> Result<Self, Error> {
        let subjects = Vec::from_iter(envelopes.iter().filter_map(Envelope::subject));
        if subjects.is_empty() {
            return Ok(Self::default());
        }
        let query = tx.query_as::<(Key, Time)>(
            "select subject_key, erased_at from {schema}.tombstones where subject_key = any ($1)",
        );
        Ok(Self(query.bind(subjects).fetch_all(&mut **tx).await?.into_iter().map(|(key, at)| (key, at.0)).collect()))
    }

    /// What the person does after the erasure is new, and is handled. An object that was fetched looks new, but is not.
    pub fn cover(&self, event: &Envelope) -> bool {
        let is_object = event.origin() == Origin::Fetched && (event.reach != 0 || event.occurred().is_none());
        let erased_at = event.subject().and_then(|subject| self.0.get(&subject));
        erased_at.is_some_and(|at| is_object || event.received().min(event.occurred().unwrap_or(Timestamp::MAX)) <= *at)
    }
}

/// Waits for the claims that have looked at the tombstones, so that none writes the person's data after the commit.
pub async fn add(tx: &mut Transaction, subject: Key, now: Timestamp) -> Result<(), Error> {
    tx.query("lock table {schema}.tombstones").execute(&mut **tx).await?;
    let insert = tx.query(
        "insert into {schema}.tombstones values ($1, $2) on conflict (subject_key) do update set erased_at = $2",
    );
    insert.bind(subject).bind(Time(now)).execute(&mut **tx).await?;
    Ok(())
}

/// Drops the values that these resources keep for later attempts. Their positions stay.
pub async fn forget_values(tx: &mut Transaction, resources: &[Key]) -> Result<(), Error> {
    let lock = tx.query_as::<(Key, Json<Heads>)>(
        "select resource, heads from {schema}.resources where resource = any ($1) order by 1 for update",
    );
    let before: HashMap<_, _> =
        lock.bind(resources).fetch_all(&mut **tx).await?.into_iter().map(|(key, heads)| (key, heads.0)).collect();
    let mut after = before.clone();
    after.values_mut().for_each(Heads::forget_values);
    resources::save_changed(tx, &before, &after, Timestamp::now()).await
}
