//! The fetcher's work, which admin orders and the fetcher carries out. It lives in the inbox's schema.

use std::collections::HashSet;

use envelope::{Envelope, Key};
use serde_json::Value;
use uuid::Uuid;

use crate::{Error, Time, Transaction, clean, column};

#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum Purpose {
    Backfill,
    Schedule,
    /// What a reconciliation compares with. It publishes nothing.
    Listing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum State {
    Running,
    Done,
    Cancelled,
}

#[derive(sqlx::FromRow)]
pub struct Fetch {
    pub id: Uuid,
    pub created_at: Time,
    pub purpose: Purpose,
    pub objects: bool,
    pub only_ids: Vec<String>,
    pub named_effects: Vec<String>,
    pub since: Time,
    pub until: Option<Time>,
    pub state: State,
    pub due_at: Time,
    pub lane: Option<String>,
    pub cursor: Option<String>,
    pub rounds: i32,
    pub seen: i64,
    pub missing: i64,
    pub failures: i32,
    pub error: Option<String>,
}

/// A schedule begins when it is first seen, so that turning one on fetches nothing from the past.
pub async fn schedule(tx: &mut Transaction, source: &str) -> Result<(), Error> {
    let insert = tx.query(
        "insert into {schema}.fetches (id, source, purpose, actor, since) values ($1, $2, 'schedule', 'schedule', now()) on conflict do nothing",
    );
    insert.bind(Uuid::now_v7()).bind(source).execute(&mut **tx).await?;
    Ok(())
}

/// Locks a fetch whose time has come. The lock is what keeps two replicas from reading one page.
pub async fn take(tx: &mut Transaction, source: &str, with_schedule: bool) -> Result<Option<Fetch>, Error> {
    let query = tx.query_as(include_str!("../../sql/inbox/fetches_take.sql"));
    Ok(query.bind(source).bind(with_schedule).fetch_optional(&mut **tx).await?)
}

pub async fn save(tx: &mut Transaction, fetch: &Fetch) -> Result<(), Error> {
    let update = tx.query(
        "update {schema}.fetches set (since, until, state, due_at, lane, cursor, rounds, seen, missing, failures, error)
             = ($2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) where id = $1",
    );
    let update = update.bind(fetch.id).bind(fetch.since).bind(fetch.until).bind(fetch.state).bind(fetch.due_at);
    let update = update.bind(&fetch.lane).bind(&fetch.cursor).bind(fetch.rounds).bind(fetch.seen).bind(fetch.missing);
    update.bind(fetch.failures).bind(fetch.error.as_deref().map(clean)).execute(&mut **tx).await?;
    Ok(())
}

/// Whether one of the source's fetches has failed several times in a row.
pub async fn is_failing(tx: &mut Transaction, source: &str, with_schedule: bool) -> Result<bool, Error> {
    let query = tx.query_scalar(
        "select exists (select from {schema}.fetches where source = $1 and state = 'running' and failures >= 3 and (purpose <> 'schedule' or $2))",
    );
    Ok(query.bind(source).bind(with_schedule).fetch_one(&mut **tx).await?)
}

/// Gives the keys that no poll has seen before.
pub async fn add_polled(tx: &mut Transaction, keys: &[Key]) -> Result<HashSet<Key>, Error> {
    let insert =
        tx.query_scalar("insert into {schema}.polled select * from unnest($1) on conflict do nothing returning key");
    Ok(insert.bind(keys).fetch_all(&mut **tx).await?.into_iter().collect())
}

/// An event is listed by its own ID; a subscription, which has a state, by the object's.
pub async fn add_listed(tx: &mut Transaction, fetch: Uuid, found: &[(&Envelope, Option<Value>)]) -> Result<(), Error> {
    tx.query("insert into {schema}.listed select $1, * from unnest($2, $3, $4) on conflict do nothing")
        .bind(fetch)
        .bind(column(found, |(event, state)| clean(if state.is_some() { &event.object_id } else { &event.event_id })))
        .bind(column(found, |(event, _)| clean(&event.event_type)))
        .bind(column(found, |(_, state)| state.clone().map(crate::clean_json)))
        .execute(&mut **tx)
        .await?;
    Ok(())
}
