//! Admin only orders a fetch. The fetcher, which has the providers' keys, carries it out.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Query},
    http::StatusCode,
};
use jiff::Timestamp;
use ledger::{Transaction, inbox::fetches::Purpose, journal};
use providers::{Feed, Source};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    effects::Note,
    query::{self, At, Conditions, Page, Paging},
};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Order {
    pub source: String,
    /// Required for events.
    pub since: Option<String>,
    pub until: Option<String>,
    /// Current subscriptions rather than events.
    pub objects: bool,
    /// Effects that take what is found even if it is from before they were added.
    pub effects: Vec<String>,
    pub note: String,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Fetch {
    pub id: Uuid,
    pub created_at: At,
    pub source: String,
    /// `backfill`, `schedule`, or `listing` for a reconciliation.
    pub purpose: String,
    pub objects: bool,
    pub actor: String,
    /// `running`, `done` or `cancelled`.
    pub state: String,
    /// What the provider listed, and how much of that was new.
    pub seen: i64,
    pub missing: i64,
    /// Why its last step failed. It is tried again at `due_at`.
    pub error: Option<String>,
    pub due_at: At,
}

/// A fetch that is yet to be stored.
pub(super) struct New<'a> {
    pub source: &'a Source,
    pub actor: &'a str,
    pub window: (At, At),
    pub objects: bool,
    pub only_ids: Vec<String>,
    pub named_effects: Vec<String>,
    /// It then only lists.
    pub reconciliation: Option<Uuid>,
}

impl New<'_> {
    pub async fn store(self, tx: &mut Transaction) -> Result<Uuid> {
        let (id, purpose) =
            (Uuid::now_v7(), if self.reconciliation.is_some() { Purpose::Listing } else { Purpose::Backfill });
        let insert = tx.query(
            "insert into {schema}.fetches (id, source, purpose, actor, since, until, objects, only_ids, named_effects, reconciliation)
             values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        );
        let insert = insert
            .bind(id)
            .bind(&self.source.scope.source)
            .bind(purpose)
            .bind(self.actor)
            .bind(self.window.0)
            .bind(self.window.1);
        insert
            .bind(self.objects)
            .bind(self.only_ids)
            .bind(self.named_effects)
            .bind(self.reconciliation)
            .execute(&mut **tx)
            .await?;
        Ok(id)
    }
}

pub(super) async fn find(admin: &Admin, narrow: impl FnOnce(&mut Conditions) -> Result<()>) -> Result<Vec<Fetch>> {
    let select = "select id, created_at, source, purpose, objects, actor, state, seen, missing, error, due_at from {schema}.fetches where true";
    let mut conditions = Conditions::new(select, admin.inbox.schema());
    narrow(&mut conditions)?;
    let fetches: Vec<Fetch> = conditions.fetch(&mut admin.inbox.begin().await?).await?;
    Ok(fetches.into_iter().map(|fetch| Fetch { source: admin.source_name(&fetch.source), ..fetch }).collect())
}

pub(super) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new()
        .routes(routes!(list_backfills, start_backfill))
        .routes(routes!(get_backfill))
        .routes(routes!(cancel_backfill))
}

/// Fetch from a provider's API what the inbox lacks
#[utoipa::path(post, path = "/v1/backfills", request_body = Order, responses((status = OK, body = Fetch)))]
async fn start_backfill(Operator(actor): Operator, admin: State, Json(order): Json<Order>) -> Result<Json<Fetch>> {
    let (source, now) = (admin.source(&order.source)?, At::from(Timestamp::now()));
    let refusal = match source.api.as_ref().map(|api| &api.feed) {
        None => Some("the source has no `api` settings"),
        Some(Feed::Poll { .. }) => Some("a polling source fetches by itself"),
        _ if order.objects && !source.can_read_objects() => Some("only Stripe and Paddle have subscriptions to load"),
        _ if order.objects == order.since.is_some() => Some("ask either for events since some time, or for objects"),
        _ => None,
    };
    refusal.map_or(Ok(()), |refusal| Err(Error::Invalid(refusal.into())))?;
    let time = |text: &Option<String>| text.as_deref().map_or(Ok(now), At::parse);
    let named_effects =
        order.effects.iter().map(|name| Ok(admin.effect(name)?.name.key.clone())).collect::<Result<_>>()?;
    let (window, objects) = ((time(&order.since)?, time(&order.until)?), order.objects);

    let mut tx = admin.inbox.begin().await?;
    let id = New { source, actor: &actor, window, objects, only_ids: Vec::new(), named_effects, reconciliation: None }
        .store(&mut tx)
        .await?;
    journal::add_decision(&mut tx, &actor, "backfill", &[id], query::note(&order.note)?).await?;
    tx.commit().await?;
    one(&admin, id).await
}

/// List backfills and schedules, newest first
#[utoipa::path(get, path = "/v1/backfills", params(Paging), responses((status = OK, body = Page<Fetch>)))]
async fn list_backfills(_: Viewer, admin: State, Query(paging): Query<Paging>) -> Result<Json<Page<Fetch>>> {
    let limit = query::limit(paging.limit);
    let fetches =
        find(&admin, |conditions| conditions.page(("created_at", "id"), paging.cursor.as_deref(), limit)).await?;
    Ok(Json(Page::of(fetches, limit, |fetch| (fetch.created_at, fetch.id))))
}

/// A backfill's progress
#[utoipa::path(get, path = "/v1/backfills/{id}", responses((status = OK, body = Fetch)))]
async fn get_backfill(_: Viewer, admin: State, Path(id): Path<Uuid>) -> Result<Json<Fetch>> {
    one(&admin, id).await
}

async fn one(admin: &Admin, id: Uuid) -> Result<Json<Fetch>> {
    let mut found = find(admin, |conditions| Ok(_ = conditions.and("id = ?", Some(id)))).await?;
    found.pop().map(Json).ok_or_else(|| Error::NotFound("there is no such backfill".into()))
}

/// Stop a backfill after its current page
#[utoipa::path(post, path = "/v1/backfills/{id}/cancel", request_body = Note, responses((status = NO_CONTENT)))]
async fn cancel_backfill(
    Operator(actor): Operator,
    admin: State,
    Path(id): Path<Uuid>,
    Json(body): Json<Note>,
) -> Result<StatusCode> {
    let mut tx = admin.inbox.begin().await?;
    let cancel = tx.query(
        "update {schema}.fetches set state = 'cancelled' where id = $1 and state = 'running' and purpose <> 'schedule'",
    );
    if cancel.bind(id).execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(Error::NotFound(
            "there is no such running backfill; a schedule ends when `api.every` is removed".into(),
        ));
    }
    journal::add_decision(&mut tx, &actor, "cancel", &[id], query::note(&body.note)?).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}
