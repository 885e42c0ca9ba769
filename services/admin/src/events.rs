use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
};
use envelope::{DeliveryId, EventKey};
use ledger::inbox::payloads;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    query::{self, At, Page},
    selection::Selection,
};

#[derive(Clone, Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Event {
    pub event_key: EventKey,
    pub event_id: String,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub source: String,
    pub account: Option<String>,
    pub object_id: Option<String>,
    pub received_at: At,
    pub occurred_at: Option<At>,
    /// For a fact, the event whose action made it.
    pub cause_key: Option<EventKey>,
    pub deliveries: i64,
    pub fingerprint: Uuid,
    /// The delivery that holds the payload.
    pub payload_id: DeliveryId,
}

impl Event {
    pub(crate) fn slot(&self) -> Uuid {
        ledger::slot::of(&self.event_id, *self.event_key)
    }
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

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(get_payload))
}

/// Search events, newest first
#[utoipa::path(get, path = "/v1/events", params(Filter), responses((status = OK, body = Page<Event>)))]
async fn list_events(_: Viewer, admin: State, Query(filter): Query<Filter>) -> Result<Json<Page<Event>>> {
    let (after, limit) = (query::place(filter.cursor.as_deref())?, query::limit(filter.limit));
    let mut events = Selection::of(&admin, &filter)?.newest(&mut admin.inbox.begin().await?, after, limit).await?;
    events.iter_mut().for_each(|event| event.source = admin.source_name(&event.source));
    Ok(Json(Page::of(events, limit, |event| (event.received_at, *event.event_key))))
}

/// The bytes of an event or of a quarantined delivery, for operators
#[utoipa::path(get, path = "/v1/payloads/{id}", responses((status = OK, body = String)))]
async fn get_payload(_: Operator, admin: State, Path(id): Path<DeliveryId>) -> Result<impl IntoResponse> {
    let payload =
        payloads::get(&mut admin.inbox.begin().await?, id).await?.and_then(|envelope| envelope.payload().ok());
    Ok((
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8")],
        payload.ok_or_else(|| Error::NotFound("the payload has expired".into()))?,
    ))
}
