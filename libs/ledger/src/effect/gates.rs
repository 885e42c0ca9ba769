//! Finding the actions that are to be prepared, and what they have waited for. Nothing here changes an action.

use std::{collections::HashMap, sync::Arc, time::Duration};

use envelope::{EffectKey, SignalKey};
use jiff::Timestamp;

use super::queue;
use crate::{Error, Time, Transaction};

/// Locks actions whose gate's time has come, as many as fit in memory. `read_until` is as for `Command::Gather`.
pub async fn due(
    tx: &mut Transaction,
    fetches: bool,
    limit: usize,
    (now, read_until): (Timestamp, Timestamp),
) -> Result<Vec<EffectKey>, Error> {
    let query = tx.query_as(include_str!("../../sql/effect/work_to_prepare.sql")).bind(fetches).bind(Time(now));
    let due = query.bind(Time(read_until.min(now))).bind(limit as i64).fetch_all(&mut **tx).await?;
    Ok(queue::as_many_as_fit(due))
}

/// When the next action is to be prepared: of those that cannot be cancelled, and of those that can.
pub async fn next_due(tx: &mut Transaction, fetches: bool) -> Result<[Option<Timestamp>; 2], Error> {
    let query = tx.query_as::<(Option<Time>, Option<Time>)>(
        "select (select min(prepare_at) from {schema}.work where fetches = $1 and is_cancellable = false),
            (select min(prepare_at) from {schema}.work where fetches = $1 and is_cancellable = true)",
    );
    let (plain, cancellable) = query.bind(fetches).fetch_one(&mut **tx).await?;
    Ok([plain, cancellable].map(|time| time.map(|time| time.0)))
}

/// The body of each signal's newest event.
pub async fn bodies(tx: &mut Transaction, signals: &[SignalKey]) -> Result<HashMap<SignalKey, Arc<str>>, Error> {
    if signals.is_empty() {
        return Ok(HashMap::new());
    }
    let query = tx.query_as("select signal, body from {schema}.signals where signal = any ($1) and body is not null");
    Ok(query
        .bind(signals)
        .fetch_all(&mut **tx)
        .await?
        .into_iter()
        .map(|(key, body): (_, String)| (key, body.into()))
        .collect())
}

/// Reserves `time` at a source's API for all processes, and gives how long until that begins.
pub async fn reserve(tx: &mut Transaction, source: &str, time: Duration) -> Result<Duration, Error> {
    let query = tx.query_scalar::<f64>(
        "insert into {schema}.fetch_pace as old values ($1, clock_timestamp() + make_interval(secs => $2))
         on conflict (source) do update set next_at = greatest(old.next_at, clock_timestamp()) + make_interval(secs => $2)
         returning extract(epoch from next_at - clock_timestamp())::float8 - $2",
    );
    let seconds = query.bind(source).bind(time.as_secs_f64()).fetch_one(&mut **tx).await?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
