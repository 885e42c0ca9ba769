//! Actions, and what a person can decide about them.

use std::sync::Arc;

use axum::{Json, extract::Query};
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    effect::{self as stored, State as Stage, actions, resources},
    journal,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{
    Admin, Effect, Error, Result, Role, State,
    auth::{Operator, Viewer},
    error::promptly,
    query::{self, At, Conditions, Page},
    replays,
};

pub(crate) const SELECT: &str = include_str!("../sql/actions.sql");

#[derive(Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Action {
    pub key: Uuid,
    #[sqlx(skip)]
    pub effect: String,
    pub event_key: Uuid,
    pub event_id: Option<String>,
    pub rule: String,
    pub rule_version: i32,
    /// A hash of the rule's text when it planned this action.
    pub revision: String,
    pub state: String,
    pub reason: Option<String>,
    pub owner: Option<String>,
    pub attempts: i32,
    pub in_doubt: bool,
    pub created_at: At,
    pub due_at: Option<At>,
    pub first_attempt_at: Option<At>,
    pub finished_at: Option<At>,
    pub destination_id: Option<String>,
    /// JSON of the destination's state before and after. Only operators get it.
    pub change: Option<String>,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    pub effect: Option<String>,
    /// States with commas between, or `all`. By default, those that need a person.
    pub state: Option<String>,
    pub rule: Option<String>,
    pub revision: Option<String>,
    pub owner: Option<String>,
    pub key: Option<Uuid>,
    pub since: Option<String>,
    pub cursor: Option<String>,
    pub limit: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Decision {
    /// Try again now what was certainly not done.
    Retry,
    /// Let a held action go ahead.
    Release,
    /// It did happen.
    MarkDone,
    /// It is not wanted.
    Dismiss,
    /// Do it again, though it was or may have been done.
    Redo,
    /// Plan it again by the rules as they are now.
    Replan,
    /// Only record the owner and the note.
    Assign,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resolution {
    pub effect: String,
    /// At most 500.
    pub keys: Vec<Uuid>,
    pub decision: Decision,
    pub note: String,
    pub owner: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Resolved {
    pub changed: Vec<Uuid>,
    /// Each action that the decision does not apply to, and why.
    pub refused: Vec<(Uuid, String)>,
    /// The replay that carries the decision out, if it needs one.
    pub replay: Option<Uuid>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(list_actions)).routes(routes!(resolve_actions))
}

pub(crate) async fn fetch(
    effect: &Effect,
    conditions: Conditions,
    tx: &mut ledger::Transaction,
    role: Role,
) -> Result<Vec<Action>> {
    let shown = |action: Action| Action {
        effect: effect.name.name.clone(),
        change: action.change.clone().filter(|_| role == Role::Operator),
        ..action
    };
    Ok(conditions.fetch(tx).await?.into_iter().map(shown).collect())
}

/// List actions, newest first
#[utoipa::path(get, path = "/v1/actions", params(Filter), responses((status = OK, body = Page<Action>)))]
async fn list_actions(viewer: Viewer, admin: State, Query(filter): Query<Filter>) -> Result<Json<Page<Action>>> {
    let state = |word: &str| {
        serde_json::from_value::<Stage>(word.trim().into()).map_err(|error| Error::Invalid(format!("state: {error}")))
    };
    let states = Some(filter.state.as_deref().unwrap_or("unknown,held,dead")).filter(|states| *states != "all");
    let states: Option<Vec<_>> =
        states.map(|states| states.split(',').map(state).collect::<Result<_>>()).transpose()?;
    let (limit, since) = (query::limit(filter.limit), filter.since.as_deref().map(At::parse).transpose()?);

    let effects = admin.effects_named(filter.effect.as_deref())?;
    let mut reads = Vec::new();
    for effect in effects.iter().copied() {
        let mut conditions = Conditions::new(SELECT, effect.ledger.schema());
        conditions.and("state = any (?)", states.as_ref().map(|states| ledger::column(states, |state| state.word())));
        if states.as_ref().is_some_and(|states| !states.iter().any(|state| state.is_finished())) {
            conditions.0.push(" and finished_at is null");
        }
        for (template, value) in
            [("rule = ?", &filter.rule), ("revision = ?", &filter.revision), ("owner = ?", &filter.owner)]
        {
            conditions.and(template, value.as_deref().map(|value| ledger::clean(value).into_owned()));
        }
        conditions.and("effect_key = ?", filter.key).and("created_at >= ?", since);
        conditions.page(("created_at", "effect_key"), filter.cursor.as_deref(), limit)?;
        let role = viewer.key.role;
        reads.push(promptly(async move { fetch(effect, conditions, &mut effect.ledger.begin().await?, role).await }));
    }

    let (mut actions, mut unreachable) = (Vec::new(), Vec::new());
    for (effect, read) in effects.iter().zip(join_all(reads).await) {
        match read {
            Ok(found) => actions.extend(found),
            Err(error) => unreachable.push(format!("{}: {error}", effect.name.name)),
        }
    }
    actions.sort_by_key(|action| std::cmp::Reverse((action.created_at, action.key)));
    Ok(Json(Page { unreachable, ..Page::of(actions, limit, |action| (action.created_at, action.key)) }))
}

/// Why the decision cannot be made for this action. Nothing but `redo` can make something happen twice.
fn objection(decision: Decision, action: &stored::Action) -> Option<String> {
    use {Decision::*, Stage::*};
    let advice = match (decision, action.state) {
        (Assign, _) | (Redo, Unknown | Done | Dismissed) => return None,
        (_, Running) => "wait for its attempt to end",
        (Retry | Replan | Release, Unknown) => "it may have happened: find out, then use mark-done or redo",
        (Replan, _) if action.in_doubt => "an attempt may have arrived, so it keeps its content",
        (Retry | Redo, Dead) if action.content.input.is_none() => {
            "it was never planned: correct the rule, then use replan"
        }
        (Retry, Pending | Dead) | (Release, Held) | (Replan, Pending | Held | Dead) => return None,
        (MarkDone | Dismiss, state) if !state.is_finished() => return None,
        (_, Held) => "use release",
        (_, Pending | Dead) => "use retry",
        _ => "it is finished",
    };
    Some(format!("it is {}; {advice}", action.state.word()))
}

/// Decide about actions of one effect
#[utoipa::path(post, path = "/v1/actions/resolve", request_body = Resolution, responses((status = OK, body = Resolved)))]
async fn resolve_actions(
    Operator(actor): Operator,
    admin: State,
    Json(resolution): Json<Resolution>,
) -> Result<Json<Resolved>> {
    let Resolution { keys, decision, owner, .. } = &resolution;
    let (effect, note, now) = (admin.effect(&resolution.effect)?, query::note(&resolution.note)?, Timestamp::now());
    if keys.len() > 500 {
        return Err(Error::Invalid("at most 500 actions can be resolved at once".into()));
    }
    let mut tx = effect.ledger.begin().await?;
    let mut found = actions::lock_many(&mut tx, keys, &[]).await?;
    let missing = keys.iter().filter(|key| !found.iter().any(|action| action.key == **key));
    let mut resolved = Resolved {
        refused: missing.map(|key| (*key, "there is no such action".into())).collect(),
        ..Resolved::default()
    };
    found.retain(|action| objection(*decision, action).map(|why| resolved.refused.push((action.key, why))).is_none());
    let is_planned_again = |action: &&stored::Action| {
        *decision == Decision::Replan || (*decision == Decision::Redo && action.state.is_finished())
    };
    for action in Vec::from_iter(found.iter().filter(is_planned_again)) {
        if !replays::ensure_event(&admin, &mut tx, action).await? {
            resolved.refused.push((action.key, "its event's payload has expired or was erased".into()));
        }
    }
    found.retain(|action| resolved.refused.iter().all(|(key, _)| *key != action.key));
    resolved.changed = ledger::column(&found, |action| action.key);
    if found.is_empty() {
        return Ok(Json(resolved));
    }

    let (before, mut to_plan) = (resources::lock(&mut tx, &found).await?, Vec::new());
    let mut heads = before.clone();
    for action in &mut found {
        let by = || Some(format!("{actor}: {note}"));
        match decision {
            Decision::MarkDone => action.stop(Stage::Done, by(), now),
            Decision::Dismiss => action.stop(Stage::Dismissed, by(), now),
            Decision::Assign => {}
            // A finished action has dropped its content.
            Decision::Redo if action.state.is_finished() => to_plan.push((action.event_key, action.key)),
            Decision::Replan => to_plan.push((action.event_key, action.key)),
            Decision::Retry | Decision::Redo | Decision::Release => {
                action.requeue(*decision == Decision::Redo, now);
                if let Some(heads) = action
                    .resource
                    .and_then(|resource| heads.get_mut(&resource))
                    .filter(|_| *decision == Decision::Release)
                {
                    action.prevail(heads, now);
                }
                actions::replace_content(&mut tx, action).await?;
            }
        }
    }
    resources::save_changed(&mut tx, &before, &heads, now).await?;
    actions::update(&mut tx, &found).await?;
    if let Some(owner) = owner {
        let assign = tx.query("update {schema}.actions set owner = nullif($2, '') where effect_key = any ($1)");
        assign.bind(&resolved.changed).bind(ledger::clean(owner)).execute(&mut *tx).await?;
    }
    let word = serde_json::json!(decision);
    journal::add_decision(&mut tx, &actor, word.as_str().unwrap_or_default(), &resolved.changed, note).await?;

    if !to_plan.is_empty() {
        let (event_keys, only): (_, Vec<_>) = to_plan.into_iter().unzip();
        let redo = if *decision == Decision::Redo { only.clone() } else { Vec::new() };
        let request = replays::Request {
            effects: vec![resolution.effect.clone()],
            event_keys,
            note: note.to_owned(),
            ..Default::default()
        };
        let mut inbox = admin.inbox.begin().await?;
        resolved.replay = Some(
            replays::create(
                &admin,
                &mut inbox,
                &actor,
                request,
                replays::Powers { redo, only, replaces_version: false },
            )
            .await?
            .id,
        );
        inbox.commit().await?;
    }
    tx.commit().await?;
    Ok(Json(resolved))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_redo_repeats_what_may_have_happened() {
        for state in [Stage::Unknown, Stage::Done] {
            let action = stored::Action { state, in_doubt: state == Stage::Unknown, ..Default::default() };
            assert!(
                [Decision::Retry, Decision::Release, Decision::Replan]
                    .iter()
                    .all(|decision| objection(*decision, &action).is_some())
            );
            assert_eq!(objection(Decision::Redo, &action), None);
        }
    }
}
