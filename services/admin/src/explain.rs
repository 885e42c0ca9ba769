//! One event's whole story, from every ledger.

use std::sync::Arc;

use axum::{Json, extract::Path};
use envelope::{EffectKey, EventKey};
use futures_util::future::join_all;
use ledger::{Transaction, effect::pauses, manifest};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Admin, Effect, Error, Result, Role, State,
    actions::{self, Action},
    auth::Viewer,
    chain::{self, Link},
    error::promptly,
    events::Event,
    quarantine,
    query::{At, Conditions},
    selection::Selection,
};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub event: Event,
    pub trace_id: Option<String>,
    pub trace_url: Option<String>,
    pub warnings: Vec<String>,
    pub quarantine: Vec<quarantine::Entry>,
    pub effects: Vec<Answer>,
    pub timeline: Vec<Entry>,
    /// The whole workflow that the event is part of, from its first event. It is empty if there is none.
    pub chain: Vec<Link>,
}

/// What one effect did, or why it did nothing.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    pub effect: String,
    /// An action's state, a receipt's outcome, or `not_its_source`, `not_seen` or `unreachable`.
    pub outcome: String,
    pub summary: String,
    pub actions: Vec<Action>,
}

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Entry {
    pub at: At,
    /// `inbox`, or an effect.
    #[sqlx(skip)]
    pub by: String,
    /// Such as `delivery`, `receipt` or `attempt 2`.
    pub step: String,
    pub outcome: String,
    pub detail: Option<String>,
}

#[derive(sqlx::FromRow)]
struct Receipt {
    fingerprint: Uuid,
    outcome: String,
    reason: Option<String>,
    actions: Vec<EffectKey>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(explain))
}

/// What arrived, what each effect did, and why
#[utoipa::path(get, path = "/v1/events/{event_key}", responses((status = OK, body = Explanation)))]
async fn explain(viewer: Viewer, admin: State, Path(event_key): Path<EventKey>) -> Result<Json<Explanation>> {
    let mut tx = admin.inbox.begin().await?;
    let event = Selection { keys: vec![event_key], ..Selection::default() }.newest(&mut tx, None, 1).await?.pop();
    let mut event = event.ok_or_else(|| {
        Error::NotFound("the inbox has no such event; it may be behind, or the history has expired".into())
    })?;
    let mut of_event = Conditions::new(quarantine::SELECT, admin.inbox.schema());
    of_event.and("event_key = ?", Some(event_key));
    let quarantine: Vec<quarantine::Entry> = of_event.fetch(&mut tx).await?;
    let mut timeline = entries(
        "inbox",
        tx.query_as(include_str!("../sql/timeline_inbox.sql"))
            .bind(event_key)
            .bind(event.slot())
            .fetch_all(&mut *tx)
            .await?,
    );
    let traceparent = tx
        .query_scalar::<Option<String>>("select traceparent from {schema}.claimed_events where slot = $1")
        .bind(event.slot());
    let trace_id = traceparent.fetch_one(&mut *tx).await?.as_deref().and_then(telemetry::trace::id).map(str::to_owned);
    let (links, is_whole) = chain::of(&mut tx, &event).await?;
    drop(tx);

    let (mut effects, mut warnings) = (Vec::new(), Vec::new());
    if quarantine.iter().any(|entry| entry.closed_at.is_none()) {
        warnings.push("another version of this event is in quarantine".to_owned());
    }
    if !is_whole {
        warnings.push("the chain has more facts than are shown".to_owned());
    }
    for (answer, steps, version) in read_all(&admin, &event, viewer.key.role).await {
        let name = &answer.effect;
        if version.is_some_and(|version| version != event.fingerprint) {
            warnings.push(format!("{name} claimed another version of this event than the inbox did"));
        }
        timeline.extend(entries(name, steps));
        effects.push(answer);
    }
    timeline.sort_by_key(|entry| entry.at);

    let mut chain = Vec::new();
    for (depth, link) in links {
        let mut effects = match link.event_key == event.event_key {
            true => effects.clone(),
            false => read_all(&admin, &link, viewer.key.role).await.into_iter().map(|(answer, ..)| answer).collect(),
        };
        effects.retain(|answer| !["no_rule", "not_its_source"].contains(&answer.outcome.as_str()));
        chain.push(Link { event: Event { source: admin.source_name(&link.source), ..link }, depth, effects });
    }
    event.source = admin.source_name(&event.source);
    let trace_url = admin
        .trace_url
        .as_ref()
        .zip(trace_id.as_ref())
        .map(|(base, id)| format!("{}/trace/{id}", base.as_str().trim_end_matches('/')));
    Ok(Json(Explanation { event, trace_id, trace_url, warnings, quarantine, effects, timeline, chain }))
}

fn entries(by: &str, entries: Vec<Entry>) -> Vec<Entry> {
    entries.into_iter().map(|entry| Entry { by: by.to_owned(), ..entry }).collect()
}

/// What [`read`] gives, for each effect.
async fn read_all(admin: &Admin, event: &Event, role: Role) -> Vec<(Answer, Vec<Entry>, Option<Uuid>)> {
    let of_effect = async |effect: &Effect| {
        let unreachable =
            |error: Error| Answer { outcome: "unreachable".into(), summary: error.to_string(), ..Answer::default() };
        let read = promptly(read(effect, event, role)).await;
        let (answer, steps, version) = read.unwrap_or_else(|error| (unreachable(error), Vec::new(), None));
        (Answer { effect: effect.name.name.clone(), ..answer }, steps, version)
    };
    join_all(Vec::from_iter(admin.effects.iter().map(of_effect))).await
}

/// The effect's answer, its part of the timeline, and the version of the event that it claimed.
async fn read(effect: &Effect, event: &Event, role: Role) -> Result<(Answer, Vec<Entry>, Option<Uuid>)> {
    let mut tx = effect.ledger.begin().await?;
    manifest::current(&mut tx).await?;
    let receipt = tx.query_as::<Receipt>(
        "select fingerprint, outcome, reason, actions from {schema}.receipts where event_slot = $1",
    );
    let receipt = receipt.bind(event.slot()).fetch_optional(&mut *tx).await?;
    let keys = receipt.as_ref().map(|receipt| receipt.actions.clone()).unwrap_or_default();
    let mut conditions = Conditions::new(actions::SELECT, effect.ledger.schema());
    let slots = Vec::from_iter(keys.iter().flat_map(|key| [**key, ledger::slot::of(&event.event_id, **key)]));
    conditions.and("slot = any (?) order by created_at", Some(slots.clone()));
    let actions = actions::fetch(effect, conditions, &mut tx, role).await?;

    let steps = tx
        .query_as(include_str!("../sql/timeline_effect.sql"))
        .bind(event.event_key)
        .bind(keys)
        .bind(event.slot())
        .bind(slots)
        .fetch_all(&mut *tx)
        .await?;
    let (outcome, summary) = summarize(&mut tx, event, receipt.as_ref(), &actions).await?;
    Ok((Answer { outcome, summary, actions, ..Answer::default() }, steps, receipt.map(|receipt| receipt.fingerprint)))
}

async fn summarize(
    tx: &mut Transaction,
    event: &Event,
    receipt: Option<&Receipt>,
    actions: &[Action],
) -> Result<(String, String)> {
    // Of several, the one that most needs looking at.
    let urgency = |action: &&Action| {
        ["withdrawn", "dismissed", "stale", "done", "running", "pending", "held", "dead", "unknown"]
            .iter()
            .position(|state| *state == action.state)
    };
    if let Some(action) = actions.iter().max_by_key(urgency) {
        let pause = if action.state == "pending" { pauses::current(tx).await?.pop() } else { None };
        let parts = [
            (actions.len() > 1).then(|| format!("{} actions", actions.len())),
            Some(format!("rule {}", action.rule)),
            (action.event_key != event.event_key)
                .then(|| format!("by the earlier event {}", action.event_id.as_deref().unwrap_or("?"))),
            pause.map(|(_, reason, _)| format!("paused: {reason}")).or(action.reason.clone()),
            action.destination_id.clone(),
        ];
        return Ok((action.state.clone(), Vec::from_iter(parts.into_iter().flatten()).join(", ")));
    }
    let (outcome, summary) = match receipt {
        Some(receipt) if receipt.outcome == "no_rule" => {
            ("no_rule", "no rule asks for anything for this event: see the rules' `types` and `when`")
        }
        Some(receipt) => (receipt.outcome.as_str(), receipt.reason.as_deref().unwrap_or("its history has expired")),
        None if !manifest::current(tx).await?.starts.contains_key(&event.source) => {
            ("not_its_source", "it has no rule for this source")
        }
        None => {
            let lost = tx
                .query_scalar("select exists (select from {schema}.gaps where $1 between after and before)")
                .bind(event.received_at);
            match lost.fetch_one(&mut **tx).await? {
                true => ("not_seen", "it arrived during a gap in what this effect read; replay it"),
                false => (
                    "not_seen",
                    "it has not read this event yet: it is behind, stopped, or has other rules than those migrated",
                ),
            }
        }
    };
    Ok((outcome.to_owned(), summary.to_owned()))
}
