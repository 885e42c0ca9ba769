//! The overview. It reads only counts and unfinished work, so its cost does not grow with history.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{Json, extract::Query};
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    Ledger, Transaction,
    effect::{pauses, queue, requests},
    manifest, restores, retention,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Effect, Result, State, auth::Viewer, error::promptly, query::At};

/// The same as the alert's.
const LAG_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub since: At,
    /// The width of each bucket in a series.
    pub step_seconds: i64,
    pub sources: Vec<Source>,
    pub inbox: Consumer,
    pub effects: Vec<Consumer>,
    /// The broker's settings under which it can lose events, each with its remedy.
    pub stream_risks: Vec<String>,
    /// Whether anything is down, far behind, silent, paused, lost, restored, or waiting for a person.
    pub needs_attention: bool,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Source {
    pub name: String,
    pub deliveries: i64,
    pub duplicates: i64,
    /// Open entries, of any age.
    pub quarantined: i64,
    pub last_seen: Option<At>,
    /// It has had no event for longer than its `silent_after`.
    #[sqlx(skip)]
    pub is_silent: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Consumer {
    pub name: String,
    /// Why its ledger could not be read. What would have come from there is then empty, not zero.
    pub unreachable: Option<String>,
    /// Null if the broker did not say.
    pub lag_messages: Option<u64>,
    pub lag_since: Option<At>,
    /// Unfinished actions by state.
    pub states: BTreeMap<String, i64>,
    pub oldest_waiting: Option<At>,
    pub pauses: Vec<Pause>,
    pub gaps: Vec<Gap>,
    /// PostgreSQL has restarted or been restored, and the consumer does nothing until it has compared its ledger with the stream.
    pub is_unverified: bool,
    /// Those that nobody has acknowledged.
    pub restores: Vec<Restore>,
    /// Why expired history is not being removed, if it is not.
    pub pruning_failure: Option<String>,
    /// Erasures that the effect has failed to finish, or has not begun within a minute.
    pub overdue_erasures: i64,
    /// The inbox's verdicts, or the effect's results, over time.
    pub series: Vec<Bucket>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Pause {
    /// `operator` or `destination`.
    pub kind: String,
    pub reason: String,
    pub since: At,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Gap {
    pub kind: String,
    pub messages: Option<i64>,
    pub after: At,
    pub before: At,
}

/// A time that the ledger was found to have forgotten something, and what it has brought back from the stream.
#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Restore {
    pub found_at: At,
    /// About how far back the ledger went.
    pub restored_to: At,
    /// Null while the recovery is under way.
    pub finished_at: Option<At>,
    /// Deliveries that were read again.
    pub events: i64,
    /// Actions that turned out to be finished, and so were not attempted again.
    pub finished_actions: i64,
    pub decisions: i64,
    /// Imports of an effect's own rows, which have to be run again.
    pub lost_imports: i64,
    /// Actions that it has left unknown.
    pub in_doubt: i64,
    /// The ledger went back further than the stream does, so there is also a gap.
    pub is_beyond_stream: bool,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Bucket {
    pub at: At,
    pub what: String,
    pub count: i64,
}

#[derive(Deserialize, IntoParams)]
struct Window {
    /// By default `24h`.
    since: Option<String>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(status))
}

/// How each source and effect is doing
#[utoipa::path(get, path = "/v1/status", params(Window), responses((status = OK, body = Status)))]
async fn status(_: Viewer, admin: State, Query(window): Query<Window>) -> Result<Json<Status>> {
    let since = At::parse(window.since.as_deref().unwrap_or("24h"))?;
    // About fifty buckets, each of whole minutes.
    let step_seconds = (Timestamp::now().duration_since(since.time()).as_mins() / 48).max(1) * 60;

    let read = |effect| consumer(&admin, effect, since, step_seconds);
    let risks = tokio::time::timeout(Duration::from_secs(3), admin.stream.risks());
    let (sources, inbox, effects, risks) = tokio::join!(
        promptly(sources(&admin, since)),
        read(None),
        join_all(admin.effects.iter().map(Some).map(read)),
        risks
    );
    // A broker that does not answer shows in each consumer's lag.
    let stream_risks = risks.ok().and_then(std::result::Result::ok).unwrap_or_default();
    let sources = sources.unwrap_or_default();
    let is_troubled = |consumer: &Consumer| {
        let needs_person = ["unknown", "held", "dead"].iter().any(|state| consumer.states.contains_key(*state));
        needs_person
            || consumer.unreachable.is_some()
            || consumer.lag_messages.is_none()
            || consumer.lag_since.is_some_and(|since| since.time() < Timestamp::now() - LAG_LIMIT)
            || !consumer.pauses.is_empty()
            || !consumer.gaps.is_empty()
            || consumer.is_unverified
            || !consumer.restores.is_empty()
            || consumer.pruning_failure.is_some()
            || consumer.overdue_erasures > 0
    };
    let needs_attention = sources.iter().any(|source| source.quarantined > 0 || source.is_silent)
        || !stream_risks.is_empty()
        || effects.iter().chain([&inbox]).any(is_troubled);
    Ok(Json(Status { since, step_seconds, sources, inbox, effects, stream_risks, needs_attention }))
}

async fn sources(admin: &Admin, since: At) -> Result<Vec<Source>> {
    let (mut tx, keys) =
        (admin.inbox.begin().await?, Vec::from_iter(admin.sources.iter().map(|source| source.scope.source.as_str())));
    let mut sources: Vec<Source> =
        tx.query_as(include_str!("../sql/sources.sql")).bind(keys).bind(since).fetch_all(&mut *tx).await?;
    for (source, configured) in sources.iter_mut().zip(admin.sources.iter()) {
        source.name.clone_from(&configured.name);
        if let Some(time) = configured.silent_after {
            source.is_silent = ledger::inbox::is_silent(&mut tx, &configured.scope, Timestamp::now() - time).await?;
        }
    }
    Ok(sources)
}

/// An effect, or the inbox.
async fn consumer(admin: &Admin, effect: Option<&Effect>, since: At, step_seconds: i64) -> Consumer {
    let (name, on_stream, ledger): (_, _, &Ledger) = match effect {
        Some(effect) => (effect.name.name.clone(), effect.consumer(), &effect.ledger),
        None => ("inbox".into(), "inbox".into(), &admin.inbox),
    };
    let read = promptly(async {
        let mut tx = ledger.begin().await?;
        manifest::current(&mut tx).await?;
        let pruning_failure = retention::failure(&mut tx).await?;
        let found = if effect.is_some() { work(&mut tx).await? } else { Consumer::default() };
        let gaps = tx.query_as(include_str!("../sql/gaps.sql")).fetch_all(&mut *tx).await?;
        let series = tx
            .query_as(include_str!("../sql/series.sql"))
            .bind(since)
            .bind(step_seconds as f64)
            .fetch_all(&mut *tx)
            .await?;
        let is_unverified = restores::unverified(&mut tx).await?.is_some();
        let restores = tx.query_as("select * from {schema}.restores where acknowledged_at is null order by number");
        let restores = restores.fetch_all(&mut *tx).await?;
        Ok(Consumer { gaps, series, is_unverified, restores, pruning_failure, ..found })
    });
    let (read, backlog) =
        tokio::join!(read, tokio::time::timeout(Duration::from_secs(3), admin.stream.backlog(&on_stream)));
    let backlog = backlog.ok().and_then(std::result::Result::ok);
    Consumer {
        name,
        lag_messages: backlog.as_ref().map(|backlog| backlog.messages),
        lag_since: backlog.and_then(|backlog| backlog.oldest).map(At::from),
        ..read.unwrap_or_else(|error| Consumer { unreachable: Some(error.to_string()), ..Consumer::default() })
    }
}

async fn work(tx: &mut Transaction) -> Result<Consumer> {
    let counts = queue::counts(tx, &machine::Status::UNFINISHED).await?;
    Ok(Consumer {
        states: counts.into_iter().map(|(state, count)| (state.word().to_owned(), count)).collect(),
        overdue_erasures: requests::overdue_erasures(tx).await?,
        oldest_waiting: queue::oldest_waiting(tx).await?.map(At::from),
        pauses: pauses::current(tx)
            .await?
            .into_iter()
            .map(|(kind, reason, since)| Pause { kind, reason, since: At(since) })
            .collect(),
        ..Consumer::default()
    })
}

impl Effect {
    /// Its name on the broker.
    pub(crate) fn consumer(&self) -> String {
        consumer::effect_name(&self.name)
    }
}
