//! Pausing an effect, and closing a consumer's gaps.

use std::sync::Arc;

use axum::{Json, extract::Path, http::StatusCode};
use ledger::{effect::pauses, journal};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Result, State, auth::Operator, query};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Note {
    pub note: String,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(pause)).routes(routes!(resume)).routes(routes!(close_gaps))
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

/// Lift an operator's pause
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
    tx.query("update {schema}.gaps set closed_at = now() where closed_at is null").execute(&mut *tx).await?;
    journal::add_decision(&mut tx, &actor, "close-gaps", &[], query::note(&body.note)?).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}
