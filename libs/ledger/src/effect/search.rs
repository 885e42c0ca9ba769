//! Finds a finished action by its key alone. Unless that is a business key, its slot depends on its event's ID.

use std::collections::HashMap;

use envelope::{EffectKey, Key};
use jiff::Timestamp;

use crate::{
    Error, Statement, Transaction, column,
    search::{self, History, Periods, Search, Term},
    slot,
};

/// Each key comes with when its action was filed.
pub(crate) fn add(write: &mut Statement, actions: impl Iterator<Item = (EffectKey, Timestamp)>) {
    search::add(write, actions.map(|(key, at)| (Term::key(*key), at)));
}

/// The ID of the event of each of these actions that the search index has.
pub(super) async fn event_ids(tx: &mut Transaction, keys: &[EffectKey]) -> Result<HashMap<EffectKey, String>, Error> {
    let mut found = HashMap::new();
    if keys.is_empty() {
        return Ok(found);
    }
    let mut search =
        Search::new(tx, History::Effect, &column(keys, |key| Term::key(**key)), (None, None), true).await?;
    while found.len() < keys.len()
        && let Some(Periods { starts, ends }) = search.next(tx).await?
    {
        let query = tx.query_as::<(EffectKey, String)>(
            "select effect_key, event_id from unnest($1, $2) as period (start, finish), lateral (
                select * from {schema}.history where filed_at >= start and filed_at < finish and effect_key = any ($3) offset 0
            ) actions",
        );
        found.extend(query.bind(starts).bind(ends).bind(keys).fetch_all(&mut **tx).await?);
    }
    Ok(found)
}

/// What `slot` may be for these actions in the view `all_actions`.
pub async fn slots(tx: &mut Transaction, keys: &[EffectKey]) -> Result<Vec<Key>, Error> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let lost = tx.query_scalar(
        "select unnest($1) except select effect_key from {schema}.work where effect_key = any ($1)
         except select slot from {schema}.keys where slot = any ($1)",
    );
    let lost = lost.bind(keys).fetch_all(&mut **tx).await?;
    let found = event_ids(tx, &lost).await?;
    Ok(keys.iter().map(|key| **key).chain(found.iter().map(|(key, id)| slot::of(id, **key))).collect())
}
