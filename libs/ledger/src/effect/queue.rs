//! Finding the actions that are due, and what they need in order to run. Nothing here changes one.

use std::{collections::BTreeMap, sync::Arc};

use envelope::{EffectKey, Envelope, EventKey};
use jiff::Timestamp;
use machine::Status;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;

use crate::{Error, Time, Transaction};

pub struct Input {
    pub json: Arc<str>,
    pub trace: Option<Trace>,
}

/// What an attempt's span needs, however much later it is made.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trace {
    pub traceparent: String,
    pub source: String,
    pub event_id: String,
    pub event_type: String,
}

impl Trace {
    pub(super) fn of(event: &Envelope) -> Option<Self> {
        let Envelope { traceparent, source, event_id, event_type, .. } = event;
        (!traceparent.is_empty()).then(|| Self {
            traceparent: traceparent.clone(),
            source: source.clone(),
            event_id: event_id.clone(),
            event_type: event_type.clone(),
        })
    }
}

/// Inputs take several times their size in memory while they are attempted, so only this much is taken at once.
pub const INPUT_BYTES: usize = 16 << 20;

/// Locks up to `limit` actions with this status whose time has come: live ones first, then by that time. It gives as many
/// as fit [`INPUT_BYTES`], and at least one.
pub async fn due(tx: &mut Transaction, status: Status, limit: usize, now: Timestamp) -> Result<Vec<EffectKey>, Error> {
    let query = tx.query_as::<(EffectKey, i32)>(include_str!("../../sql/effect/work_due.sql"));
    let due = query.bind(status.word()).bind(Time(now)).bind(limit as i64).fetch_all(&mut **tx).await?;
    Ok(as_many_as_fit(due))
}

pub(super) fn as_many_as_fit(due: Vec<(EffectKey, i32)>) -> Vec<EffectKey> {
    let mut bytes = 0;
    let fits = |(index, (_, size)): &(usize, (_, i32))| {
        bytes += *size as usize;
        *index == 0 || bytes <= INPUT_BYTES
    };
    due.into_iter().enumerate().take_while(fits).map(|(_, (key, _))| key).collect()
}

/// The next unfinished actions in the order of their keys: all of them, or only those that are running.
pub async fn page(tx: &mut Transaction, after: Option<EffectKey>, only_running: bool) -> Result<Vec<EffectKey>, Error> {
    let query = tx.query_scalar(match only_running {
        true => "select effect_key from {schema}.work where state = 'running' and effect_key > $1 order by 1 limit 500",
        false => "select effect_key from {schema}.work where effect_key > $1 order by 1 limit 500",
    });
    Ok(query.bind(after.unwrap_or_default()).fetch_all(&mut **tx).await?)
}

/// How many actions are unknown because of a restore.
pub async fn forgotten(tx: &mut Transaction) -> Result<i64, Error> {
    let query = tx.query_scalar(
        "select count(*) from {schema}.work where state = 'unknown' and reason_data ->> 'code' = 'forgotten'",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}

/// When the next action with this status is due.
pub async fn next_due(tx: &mut Transaction, status: Status) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar::<Option<Time>>(
        "select min((select min(due_at) from {schema}.work where state = $1 and is_replayed = replayed and due_at is not null))
         from unnest(array[false, true]) as replayed",
    );
    Ok(query.bind(status.word()).fetch_one(&mut **tx).await?.map(|time| time.0))
}

pub(super) async fn inputs(tx: &mut Transaction, keys: &[EffectKey]) -> Result<Vec<(EffectKey, Input)>, Error> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let query = tx.query_as::<(EffectKey, Option<String>, Option<Json<Trace>>)>(
        "select effect_key, input::text, trace from {schema}.contents where effect_key = any ($1)",
    );
    let input = |(key, json, trace): (_, Option<String>, Option<Json<_>>)| {
        (key, Input { json: json.unwrap_or_default().into(), trace: trace.map(|trace| trace.0) })
    };
    Ok(query.bind(keys).fetch_all(&mut **tx).await?.into_iter().map(input).collect())
}

pub async fn traces(tx: &mut Transaction, keys: &[EffectKey]) -> Result<BTreeMap<EffectKey, Trace>, Error> {
    let query = tx.query_as::<(EffectKey, Json<Trace>)>(
        "select effect_key, trace from {schema}.contents where effect_key = any ($1) and trace is not null",
    );
    Ok(query.bind(keys).fetch_all(&mut **tx).await?.into_iter().map(|(key, trace)| (key, trace.0)).collect())
}

/// The event of an unfinished action.
pub async fn envelope(tx: &mut Transaction, key: EffectKey) -> Result<Option<Envelope>, Error> {
    Ok(envelopes(tx, &[key]).await?.pop().map(|(_, event)| event))
}

pub(super) async fn envelopes(tx: &mut Transaction, keys: &[EffectKey]) -> Result<Vec<(EffectKey, Envelope)>, Error> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let query = tx.query_as("select effect_key, envelope from {schema}.contents where effect_key = any ($1)");
    let open = |(key, bytes): (EffectKey, Vec<u8>)| Some((key, Envelope::open(bytes.into()).ok()?));
    Ok(query.bind(keys).fetch_all(&mut **tx).await?.into_iter().filter_map(open).collect())
}

/// The copy that any unfinished action of the event keeps.
pub async fn envelope_of_event(tx: &mut Transaction, event: EventKey, id: &str) -> Result<Option<Envelope>, Error> {
    let query = tx.query_scalar(
        "select effect_key from {schema}.work
         where effect_key = any ((select actions from {schema}.receipts where event_slot = $2)::uuid[]) and event_key = $1",
    );
    match query.bind(event).bind(crate::slot::of(id, *event)).fetch_optional(&mut **tx).await? {
        Some(key) => envelope(tx, key).await,
        None => Ok(None),
    }
}

/// How many actions have each of these states. One that none has is left out.
pub async fn counts(tx: &mut Transaction, states: &[Status]) -> Result<BTreeMap<Status, i64>, Error> {
    let query =
        tx.query_as::<(String, i64)>("select state, count(*) from {schema}.work where state = any ($1) group by state");
    let counts = query.bind(crate::column(states, |state| state.word())).fetch_all(&mut **tx).await?.into_iter();
    Ok(counts.filter_map(|(status, count)| Some((status.parse().ok()?, count))).collect())
}

/// Since when the oldest work has been waiting for the effect: an action that is due or failing, or a fact that is not on the
/// stream. An action that waits for its time, for an event or for another action does not count.
pub async fn oldest_waiting(tx: &mut Transaction) -> Result<Option<Timestamp>, Error> {
    let action = tx.query_scalar::<Option<Time>>(include_str!("../../sql/effect/work_oldest.sql"));
    let action = action.fetch_one(&mut **tx).await?.map(|time| time.0);
    Ok(action.into_iter().chain(super::facts::oldest_unrelayed(tx).await?).min())
}
