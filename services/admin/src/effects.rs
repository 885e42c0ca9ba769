//! Pausing an effect, closing a consumer's gaps, and acknowledging restores.

use std::sync::Arc;

use axum::{Json, extract::Path, http::StatusCode};
use jiff::Timestamp;
use ledger::{effect::pauses, journal, restores};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Result, State, auth::Operator, query};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Note {
    pub note: String,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new()
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(close_gaps))
        .routes(routes!(acknowledge))
}

/// Stop an effect's attempts. It goes on claiming.
#[utoipa::path(post, path = "/v1/effects/{name}/pause", request_body = Note, responses((status = NO_CONTENT)))]
async fn pause(
    Operator(actor): Operator,
    admin: State,
    Path(name): Path<String>,
    Json(body): Json<Note>,
) -> Result<StatusCode> {
    set_pause(&admin, &name, &actor, query::note(&body.note)?, true).await
}

/// Lift any pause, an operator's or the destination's
#[utoipa::path(post, path = "/v1/effects/{name}/resume", request_body = Note, responses((status = NO_CONTENT)))]
async fn resume(
    Operator(actor): Operator,
    admin: State,
    Path(name): Path<String>,
    Json(body): Json<Note>,
) -> Result<StatusCode> {
    set_pause(&admin, &name, &actor, query::note(&body.note)?, false).await
}

async fn set_pause(admin: &Admin, name: &str, actor: &str, note: &str, is_paused: bool) -> Result<StatusCode> {
    let mut tx = admin.effect(name)?.ledger.begin().await?;
    pauses::set(&mut tx, "operator", is_paused.then(|| format!("{actor}: {note}")).as_deref()).await?;
    if !is_paused {
        // Each worker sees the decision within a second, and tries its destination again.
        pauses::set(&mut tx, "destination", None).await?;
    }
    journal::add_decision(&mut tx, actor, if is_paused { "pause" } else { "resume" }, &[], note).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Close the gaps of an effect, or of `inbox`, without a replay
#[utoipa::path(post, path = "/v1/gaps/{name}/close", request_body = Note, responses((status = NO_CONTENT)))]
async fn close_gaps(
    Operator(actor): Operator,
    admin: State,
    Path(name): Path<String>,
    Json(body): Json<Note>,
) -> Result<StatusCode> {
    let ledger = admin
        .effect(&name)
        .map(|effect| &effect.ledger)
        .or_else(|error| (name == "inbox").then_some(&admin.inbox).ok_or(error))?;
    let mut tx = ledger.begin().await?;
    journal::close_gaps(&mut tx, Timestamp::MAX).await?;
    journal::add_decision(&mut tx, &actor, "close-gaps", &[], query::note(&body.note)?).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Acknowledged {
    /// The consumers that had a restore to acknowledge.
    pub consumers: Vec<String>,
}

/// Acknowledge every restore that a ledger has recovered from
#[utoipa::path(post, path = "/v1/restores/acknowledge", request_body = Note, responses((status = OK, body = Acknowledged)))]
async fn acknowledge(Operator(actor): Operator, admin: State, Json(body): Json<Note>) -> Result<Json<Acknowledged>> {
    let (note, mut consumers) = (query::note(&body.note)?, Vec::new());
    let effects = admin.effects.iter().map(|effect| (effect.name.name.as_str(), &effect.ledger));
    for (name, ledger) in [("inbox", &admin.inbox)].into_iter().chain(effects) {
        let mut tx = ledger.begin().await?;
        if restores::acknowledge(&mut tx).await? > 0 {
            journal::add_decision(&mut tx, &actor, "acknowledge", &[], note).await?;
            consumers.push(name.to_owned());
        }
        tx.commit().await?;
    }
    Ok(Json(Acknowledged { consumers }))
}
