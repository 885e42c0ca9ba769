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
    let mut bytes = 0;
    let fits = |(index, (_, size)): &(usize, (_, i32))| {
        bytes += *size as usize;
        *index == 0 || bytes <= INPUT_BYTES
    };
    Ok(due.into_iter().enumerate().take_while(fits).map(|(_, (key, _))| key).collect())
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
    let query = tx.query_scalar::<Vec<u8>>("select envelope from {schema}.contents where effect_key = $1");
    Ok(query.bind(key).fetch_optional(&mut **tx).await?.and_then(|bytes| Envelope::open(bytes.into()).ok()))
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

pub struct Unfinished {
    pub counts: BTreeMap<Status, i64>,
    /// When the event of the longest waiting action arrived. One that is scheduled for later is not waiting, and nor is
    /// one that is behind another action.
    pub oldest_waiting: Option<Timestamp>,
}

pub async fn unfinished(tx: &mut Transaction) -> Result<Unfinished, Error> {
    let counts = tx.query_as::<(String, i64)>("select state, count(*) from {schema}.work group by state");
    let oldest = tx.query_scalar::<Option<Time>>(
        "select min(created_at) from {schema}.work where state = 'pending' and due_at is not null and (attempts > 0 or due_at <= now())",
    );
    let counts = counts.fetch_all(&mut **tx).await?.into_iter();
    let counts = counts.filter_map(|(status, count)| Some((status.parse().ok()?, count))).collect();
    Ok(Unfinished { counts, oldest_waiting: oldest.fetch_one(&mut **tx).await?.map(|time| time.0) })
}
