//! A remote effect's pending actions by lane, and the pace that its processes share. Nothing here changes an action.

use std::time::Duration;

use envelope::EffectKey;
use jiff::Timestamp;
use machine::Lane;

use crate::{Error, Time, Transaction, column};

/// An action that is due.
pub struct Due {
    pub key: EffectKey,
    pub lane: Lane,
    /// The bytes of its input.
    pub size: usize,
}

fn due((key, lane, size): (EffectKey, i64, i32)) -> Due {
    Due { key, lane: Lane(lane), size: size as usize }
}

/// The lanes that have pending actions, in order, each with when its first is due.
pub async fn list(tx: &mut Transaction, after: Option<Lane>, limit: usize) -> Result<Vec<(Lane, Timestamp)>, Error> {
    let query = tx.query_as::<(i64, Time)>(include_str!("../../sql/effect/lanes_read.sql"));
    let lanes = query.bind(after.map_or(-1, |lane| lane.0)).bind(limit as i64).fetch_all(&mut **tx).await?;
    Ok(lanes.into_iter().map(|(lane, at)| (Lane(lane), at.0)).collect())
}

/// Locks up to so many due actions of each lane.
pub async fn take(tx: &mut Transaction, wanted: &[(Lane, usize)], now: Timestamp) -> Result<Vec<Due>, Error> {
    let query = tx.query_as(include_str!("../../sql/effect/lanes_take.sql")).bind(column(wanted, |(lane, _)| lane.0));
    let query = query.bind(column(wanted, |(_, count)| *count as i64)).bind(Time(now));
    Ok(query.fetch_all(&mut **tx).await?.into_iter().map(due).collect())
}

/// The action of these lanes that makes the best probe.
pub async fn probe(tx: &mut Transaction, lanes: &[Lane], now: Timestamp) -> Result<Option<Due>, Error> {
    let query = tx.query_as(include_str!("../../sql/effect/lanes_probe.sql")).bind(column(lanes, |lane| lane.0));
    Ok(query.bind(Time(now)).fetch_optional(&mut **tx).await?.map(due))
}

/// How long until the next call may start, if calls are `interval` apart. No other process can ask until the commit.
pub async fn next_call(tx: &mut Transaction, interval: Duration) -> Result<Duration, Error> {
    let query = tx.query_scalar::<f64>(
        "select extract(epoch from last_at - clock_timestamp())::float8 from {schema}.pace for update",
    );
    let seconds = query.fetch_one(&mut **tx).await? + interval.as_secs_f64();
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// Notes that the last call that this process has reserved starts `after` so long.
pub async fn reserve_calls(tx: &mut Transaction, after: Duration) -> Result<(), Error> {
    let update = tx.query("update {schema}.pace set last_at = clock_timestamp() + make_interval(secs => $1)");
    update.bind(after.as_secs_f64()).execute(&mut **tx).await?;
    Ok(())
}
