use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
};
use ledger::payloads;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    query::{self, At, Conditions, Page},
};

pub(crate) const SELECT: &str = include_str!("../sql/events.sql");

#[derive(Clone, Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Event {
    pub event_key: Uuid,
    pub event_id: String,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub source: String,
    pub account: Option<String>,
    pub object_id: Option<String>,
    pub received_at: At,
    pub occurred_at: Option<At>,
    pub deliveries: i64,
    pub fingerprint: Uuid,
    /// The delivery that holds the payload.
    pub payload_id: Uuid,
}

/// Times are how long ago, such as `2h`, or a date or time in UTC.
#[derive(Clone, Default, Serialize, Deserialize, IntoParams, ToSchema)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    pub event_id: Option<String>,
    pub object_id: Option<String>,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub source: Option<String>,
    pub account: Option<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub cursor: Option<String>,
    pub limit: Option<i64>,
}

impl Filter {
    pub(crate) fn apply(&self, admin: &Admin, sql: &'static str) -> Result<Conditions> {
        let time = |text: &Option<String>| text.as_deref().map(At::parse).transpose();
        let mut conditions = Conditions::new(sql, admin.inbox.schema());
        conditions
            .equals_by_prefix("event_id", self.event_id.as_deref())
            .equals_by_prefix("object_id", self.object_id.as_deref());
        conditions
            .equals_by_hash("account", self.account.as_deref())
            .equals_by_hash("source", self.source.as_deref().map(|name| admin.source_key(name)).as_deref());
        conditions.and("received_at >= ?", time(&self.since)?).and("received_at <= ?", time(&self.until)?);
        match self.event_type.as_deref() {
            Some(glob) if glob.contains('*') => {
                let pattern =
                    ledger::clean(glob).replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_").replace('*', "%");
                conditions.and("event_type like ?", Some(pattern))
            }
            exact => conditions.equals_by_hash("event_type", exact),
        };
        Ok(conditions)
    }
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(get_payload))
}

/// Search events, newest first
#[utoipa::path(get, path = "/v1/events", params(Filter), responses((status = OK, body = Page<Event>)))]
async fn list_events(_: Viewer, admin: State, Query(filter): Query<Filter>) -> Result<Json<Page<Event>>> {
    let (mut conditions, limit) = (filter.apply(&admin, SELECT)?, query::limit(filter.limit));
    conditions.page(("received_at", "event_key"), filter.cursor.as_deref(), limit)?;
    let mut events: Vec<Event> = conditions.fetch(&mut admin.inbox.begin().await?).await?;
    events.iter_mut().for_each(|event| event.source = admin.source_name(&event.source));
    Ok(Json(Page::of(events, limit, |event| (event.received_at, event.event_key))))
}

/// The bytes of an event or of a quarantined delivery, for operators
#[utoipa::path(get, path = "/v1/payloads/{id}", responses((status = OK, body = String)))]
async fn get_payload(_: Operator, admin: State, Path(id): Path<Uuid>) -> Result<impl IntoResponse> {
    let payload =
        payloads::get(&mut admin.inbox.begin().await?, id).await?.and_then(|envelope| envelope.payload().ok());
    Ok((
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8")],
        payload.ok_or_else(|| Error::NotFound("the payload has expired".into()))?,
    ))
}
