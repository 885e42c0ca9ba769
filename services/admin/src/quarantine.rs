//! Second versions of events, and signed requests that could not be acted on.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::{Path, Query},
};
use envelope::{DeliveryId, EventKey, ReplayId};
use json::Kind;
use ledger::{inbox::quarantine, journal};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    query::{self, At, Conditions, Page},
    replays,
};

pub(crate) const SELECT: &str = "select delivery_id as id, event_key, event_id, event_type, source, reason, received_at, closed_at from {schema}.quarantine where true";

const MAX_DIFFERENCES: usize = 200;

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Entry {
    pub id: DeliveryId,
    /// Null if the request could not be acted on at all.
    pub event_key: Option<EventKey>,
    pub event_id: Option<String>,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub source: String,
    pub reason: String,
    pub received_at: At,
    pub closed_at: Option<At>,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// With this, closed entries are listed too.
    pub event_id: Option<String>,
    pub source: Option<String>,
    pub cursor: Option<String>,
    pub limit: Option<i64>,
}

/// Each side is JSON as it was sent, or null where that version lacks the field.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub path: String,
    pub first: Option<String>,
    pub second: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    /// False keeps the first version. True makes this one the event's, and corrects its waiting actions.
    pub accept: bool,
    pub note: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Chosen {
    pub replay: Option<ReplayId>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(list_quarantine)).routes(routes!(compare)).routes(routes!(resolve_quarantine))
}

/// List open entries, newest first
#[utoipa::path(get, path = "/v1/quarantine", params(Filter), responses((status = OK, body = Page<Entry>)))]
async fn list_quarantine(_: Viewer, admin: State, Query(filter): Query<Filter>) -> Result<Json<Page<Entry>>> {
    let (mut conditions, limit) = (Conditions::new(SELECT, admin.inbox.schema()), query::limit(filter.limit));
    conditions
        .equals("event_id", filter.event_id.as_deref())
        .equals("source", filter.source.map(|name| admin.source_key(&name)).as_deref());
    if filter.event_id.is_none() {
        conditions.0.push(" and closed_at is null");
    }
    conditions.page(("received_at", "delivery_id"), filter.cursor.as_deref(), limit)?;
    let mut entries: Vec<Entry> = conditions.fetch(&mut admin.inbox.begin().await?).await?;
    entries.iter_mut().for_each(|entry| entry.source = admin.source_name(&entry.source));
    Ok(Json(Page::of(entries, limit, |entry| (entry.received_at, *entry.id))))
}

/// How the second version differs from the first, for operators
#[utoipa::path(get, path = "/v1/quarantine/{id}/differences", responses((status = OK, body = Vec<Difference>)))]
async fn compare(_: Operator, admin: State, Path(id): Path<DeliveryId>) -> Result<Json<Vec<Difference>>> {
    let mut tx = admin.inbox.begin().await?;
    let first = tx.query_scalar("select delivery_id from {schema}.claimed_events where slot = (select {schema}.slot(event_id, event_key) from {schema}.quarantine where delivery_id = $1)");
    let first = first
        .bind(id)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| Error::NotFound("this is not a second version of an event".into()))?;
    let mut payloads = Vec::new();
    for delivery in [first, id] {
        let payload =
            ledger::inbox::payloads::get(&mut tx, delivery).await?.and_then(|envelope| envelope.payload().ok());
        payloads.push(payload.ok_or_else(|| Error::NotFound("a payload has expired".into()))?);
    }
    let mut found = Vec::new();
    differences("body".into(), json::Json::parse(&payloads[0]).ok(), json::Json::parse(&payloads[1]).ok(), &mut found);
    Ok(Json(found))
}

fn differences(path: String, first: Option<json::Json>, second: Option<json::Json>, found: &mut Vec<Difference>) {
    match first.zip(second) {
        _ if found.len() >= MAX_DIFFERENCES => {}
        Some((one, other))
            if one.raw() == other.raw() || (one.kind() == Kind::String && one.as_text() == other.as_text()) => {}
        Some((one, other)) if one.kind() == other.kind() && matches!(one.kind(), Kind::Object | Kind::Array) => {
            let mut children = BTreeMap::<_, [Option<json::Json>; 2]>::new();
            for (side, parent) in [one, other].into_iter().enumerate() {
                parent.for_each_member(|name, value| {
                    children.entry((0, format!(".{}", name.to_str()))).or_default()[side] = Some(value)
                });
                let mut index = 0;
                parent.for_each_element(|value| {
                    children.entry((index, format!("[{index}]"))).or_default()[side] = Some(value);
                    index += 1;
                });
            }
            children
                .into_iter()
                .for_each(|((_, step), [one, other])| differences(format!("{path}{step}"), one, other, found));
        }
        _ => {
            let show = |value: json::Json| value.raw()[..value.raw().floor_char_boundary(500)].to_owned();
            found.push(Difference { path, first: first.map(show), second: second.map(show) });
        }
    }
}

/// Keep the first version, or accept this one
#[utoipa::path(post, path = "/v1/quarantine/{id}/resolve", request_body = Choice, responses((status = OK, body = Chosen)))]
async fn resolve_quarantine(
    Operator(actor): Operator,
    admin: State,
    Path(id): Path<DeliveryId>,
    Json(choice): Json<Choice>,
) -> Result<Json<Chosen>> {
    let (note, mut tx) = (query::note(&choice.note)?, admin.inbox.begin().await?);
    let closed = quarantine::close(&mut tx, id, choice.accept).await?;
    let closed = closed.ok_or_else(|| Error::NotFound("there is no such open entry".into()))?;
    let decision = if choice.accept { quarantine::ACCEPT } else { quarantine::KEEP };
    journal::add_decision(&mut tx, &actor, decision, &[*id], note).await?;

    let mut replay = None;
    if choice.accept {
        let unusable = || {
            Error::Invalid(
                "this is not a version of an event; correct the source, and have the provider send it again".into(),
            )
        };
        let (event_key, slot) = closed.event.ok_or_else(unusable)?;
        let request = replays::Request { event_keys: vec![event_key], note: note.to_owned(), ..Default::default() };
        replay = Some(
            replays::create(
                &admin,
                &mut tx,
                &actor,
                request,
                replays::Powers { replaces_version: true, slots: vec![slot], ..Default::default() },
            )
            .await?
            .id,
        );
    }
    tx.commit().await?;
    Ok(Json(Chosen { replay }))
}
