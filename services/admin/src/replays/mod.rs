//! Replays: events from the inbox, through the stream and the effects' own claims.

mod runner;

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::{Path, Query},
};
use envelope::{DecisionId, EffectKey, EventKey, ReplayId};
use jiff::Timestamp;
use ledger::{Transaction, effect::queue, inbox, journal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

pub(crate) use self::runner::run;
use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    effects::Note,
    events::Filter,
    query::{self, At, Conditions, Page, Paging},
    selection::Selection,
};

const SELECT: &str =
    "select id, created_at, finished_at, state, actor, request, progress from {schema}.replays where true";

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    pub filter: Filter,
    /// Only these events.
    pub event_keys: Vec<EventKey>,
    /// By default all. An effect that is named also takes events from before it was added.
    pub effects: Vec<String>,
    /// Only show what would happen.
    pub dry_run: bool,
    pub note: String,
}

/// What only admin itself can ask of a replay.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Powers {
    pub replaces_version: bool,
    pub redo: Vec<EffectKey>,
    /// For each of `redo`, the action's version after the decision.
    #[serde(default)]
    pub redo_versions: Vec<u32>,
    pub only: Vec<EffectKey>,
    /// The slots of the request's `event_keys`. Without them, the events have to be searched for.
    #[serde(default)]
    pub slots: Vec<Uuid>,
    #[serde(skip)]
    pub decision: Option<DecisionId>,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Replay {
    pub id: ReplayId,
    pub created_at: At,
    pub finished_at: Option<At>,
    /// `running`, `done` or `cancelled`.
    pub state: String,
    pub actor: String,
    /// With its times made absolute, so that a preview's request can be sent again to run just that.
    #[sqlx(json)]
    pub request: Request,
    #[sqlx(json)]
    pub progress: Progress,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    pub total: i64,
    /// Events that every effect has planned again.
    pub handled: i64,
    /// Events that could not be replayed, as their payloads have expired.
    pub expired: i64,
    /// What it is waiting for, if that is taking a while.
    pub waiting: Option<String>,
    /// By effect, the number of actions with each verdict, and of events that were `skipped`.
    pub verdicts: BTreeMap<String, BTreeMap<String, i64>>,
    /// The first few actions that it changes, or that are blocked.
    pub samples: Vec<Sample>,
    /// The runner's own.
    #[schema(value_type = Object)]
    #[serde(default)]
    place: runner::Place,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Sample {
    #[sqlx(skip)]
    pub effect: String,
    pub event_key: EventKey,
    #[sqlx(skip)]
    pub event_id: String,
    pub rule: String,
    pub verdict: String,
    pub reason: Option<String>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new()
        .routes(routes!(list_replays, start_replay))
        .routes(routes!(get_replay))
        .routes(routes!(cancel_replay))
}

impl Request {
    fn selection(&self, admin: &Admin, powers: &Powers) -> Result<Selection> {
        Ok(Selection {
            keys: self.event_keys.clone(),
            slots: powers.slots.clone(),
            ..Selection::of(admin, &self.filter)?
        })
    }
}

pub(crate) async fn create(
    admin: &Admin,
    tx: &mut Transaction,
    actor: &str,
    mut request: Request,
    powers: Powers,
) -> Result<Replay> {
    request.effects.iter().try_for_each(|name| admin.effect(name).map(drop))?;
    let (id, now) = (ReplayId::from(Uuid::now_v7()), Timestamp::now());
    request.filter.until.get_or_insert_with(|| now.to_string());
    for time in [&mut request.filter.since, &mut request.filter.until].into_iter().flatten() {
        *time = At::parse(time)?.time().min(now).to_string();
    }
    let (total, decision) = (request.selection(admin, &powers)?.count(tx).await?, powers.decision);
    let progress = Progress { total, place: runner::Place::new(powers), ..Progress::default() };

    let insert = tx.query("insert into {schema}.replays values ($1, $2, null, 'running', $3, $4, $5, $2, $6)");
    let [stored, at_start] = [serde_json::json!(request), serde_json::json!(progress)].map(ledger::clean_json);
    insert
        .bind(id)
        .bind(At::from(now))
        .bind(actor)
        .bind(stored)
        .bind(at_start)
        .bind(decision)
        .execute(&mut **tx)
        .await?;
    if !request.dry_run {
        journal::add_decision(tx, actor, "replay", &[*id], query::note(&request.note)?).await?;
    }
    Ok(Replay {
        id,
        created_at: now.into(),
        finished_at: None,
        state: "running".into(),
        actor: actor.into(),
        request,
        progress,
    })
}

/// Whether the action's event can be replayed. One that the inbox has pruned is put back from an unfinished action.
pub(crate) async fn ensure_event(
    admin: &Admin,
    effect: &mut Transaction,
    action: EffectKey,
    event_slot: Uuid,
) -> Result<bool> {
    if let Some(envelope) = queue::envelope(effect, action).await? {
        let put_back = || async { inbox::put_back(admin.inbox.begin().await?, &envelope, Timestamp::now()).await };
        return Ok(ledger::retry_races(put_back).await.map(|()| true)?);
    }
    let mut tx = admin.inbox.begin().await?;
    let version =
        tx.query_scalar("select coalesce(accepted_id, delivery_id) from {schema}.claimed_events where slot = $1");
    let Some(delivery) = version.bind(event_slot).fetch_optional(&mut *tx).await? else { return Ok(false) };
    Ok(inbox::payloads::exists(&mut tx, delivery).await?)
}

/// The replay that carries a decision out, if it needed one.
pub(crate) async fn of_decision(admin: &Admin, decision: DecisionId) -> Result<Option<ReplayId>> {
    let mut tx = admin.inbox.begin().await?;
    let query = tx.query_scalar("select id from {schema}.replays where decision_id = $1 order by id desc limit 1");
    Ok(query.bind(decision).fetch_optional(&mut *tx).await?)
}

/// Start a replay, or its preview
#[utoipa::path(post, path = "/v1/replays", request_body = Request, responses((status = OK, body = Replay)))]
async fn start_replay(Operator(actor): Operator, admin: State, Json(request): Json<Request>) -> Result<Json<Replay>> {
    let mut tx = admin.inbox.begin().await?;
    let replay = create(&admin, &mut tx, &actor, request, Powers::default()).await?;
    tx.commit().await?;
    Ok(Json(replay))
}

/// List replays, newest first
#[utoipa::path(get, path = "/v1/replays", params(Paging), responses((status = OK, body = Page<Replay>)))]
async fn list_replays(_: Viewer, admin: State, Query(paging): Query<Paging>) -> Result<Json<Page<Replay>>> {
    let (mut conditions, limit) = (Conditions::new(SELECT, admin.inbox.schema()), query::limit(paging.limit));
    conditions.page(("created_at", "id"), paging.cursor.as_deref(), limit)?;
    Ok(Json(Page::of(conditions.fetch::<Replay>(&mut admin.inbox.begin().await?).await?, limit, |replay| {
        (replay.created_at, *replay.id)
    })))
}

/// A replay's progress and result
#[utoipa::path(get, path = "/v1/replays/{id}", responses((status = OK, body = Replay)))]
async fn get_replay(_: Viewer, admin: State, Path(id): Path<ReplayId>) -> Result<Json<Replay>> {
    let mut conditions = Conditions::new(SELECT, admin.inbox.schema());
    conditions.and("id = ?", Some(id));
    let replay = conditions.fetch(&mut admin.inbox.begin().await?).await?.pop();
    replay.map(Json).ok_or_else(|| Error::NotFound("there is no such replay".into()))
}

/// Stop a replay. The page of events that is on its way still arrives.
#[utoipa::path(post, path = "/v1/replays/{id}/cancel", request_body = Note, responses((status = NO_CONTENT)))]
async fn cancel_replay(
    Operator(actor): Operator,
    admin: State,
    Path(id): Path<ReplayId>,
    Json(body): Json<Note>,
) -> Result<axum::http::StatusCode> {
    let mut tx = admin.inbox.begin().await?;
    let cancel = tx.query(
        "update {schema}.replays set state = 'cancelled', finished_at = now() where id = $1 and state = 'running'",
    );
    if cancel.bind(id).execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(Error::NotFound("there is no such running replay".into()));
    }
    journal::add_decision(&mut tx, &actor, "cancel", &[*id], query::note(&body.note)?).await?;
    tx.commit().await?;
    Ok(axum::http::StatusCode::NO_CONTENT)
}
