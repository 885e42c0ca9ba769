//! A person's decision about actions. The machine says whether it suits each of them.

use std::{collections::BTreeMap, sync::Arc};

use axum::Json;
use envelope::{DecisionId, EffectKey, ReplayId};
use jiff::Timestamp;
use ledger::{column, journal};
use machine::{Answer, Choice, Command, Decision, Policy, Refusal, Text};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use crate::{Admin, Effect, Error, Result, State, auth::Operator, query, replays};

const MAX_ACTIONS: usize = 500;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resolution {
    /// A UUID of your making. A request that is sent again with the same one changes nothing more, and gets the same answer.
    pub id: Option<DecisionId>,
    pub effect: String,
    /// At most 500.
    pub keys: Vec<EffectKey>,
    /// By key, the `version` of each action as you saw it. One that has changed since is refused. A second `redo` of an
    /// action needs this.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, u32>)]
    pub versions: BTreeMap<EffectKey, u32>,
    pub decision: Decision,
    pub note: String,
    pub owner: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Resolved {
    pub changed: Vec<EffectKey>,
    /// Each action that the decision does not apply to, and why.
    #[schema(value_type = Vec<(Uuid, String)>)]
    pub refused: Vec<(EffectKey, String)>,
    /// The replay that carries the decision out, if it needs one.
    pub replay: Option<ReplayId>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(resolve_actions))
}

/// Decide about actions of one effect
#[utoipa::path(post, path = "/v1/actions/resolve", request_body = Resolution, responses((status = OK, body = Resolved)))]
async fn resolve_actions(
    Operator(actor): Operator,
    admin: State,
    Json(resolution): Json<Resolution>,
) -> Result<Json<Resolved>> {
    let Resolution { id, mut keys, versions, decision, owner, .. } = resolution;
    let (effect, note) = (admin.effect(&resolution.effect)?, query::note(&resolution.note)?);
    if keys.len() > MAX_ACTIONS {
        return Err(Error::Invalid(format!("at most {MAX_ACTIONS} actions can be resolved at once")));
    }
    keys.sort();
    keys.dedup();
    let expired = without_event(&admin, effect, &keys, decision).await?;
    keys.retain(|key| !expired.contains(key));

    let id = id.unwrap_or_else(|| Uuid::new_v4().into());
    let choice = Arc::new(Choice {
        id,
        decision,
        versions,
        actor: actor.into(),
        note: note.into(),
        owner: owner.map(Text::from),
    });
    let mut resolved = match decide(&admin, effect, &keys, &choice).await {
        Err(Error::Race) => decide(&admin, effect, &keys, &choice).await?,
        resolved => resolved?,
    };
    resolved
        .refused
        .extend(expired.into_iter().map(|key| (key, "its event's payload has expired or was erased".into())));
    Ok(Json(resolved))
}

/// The actions that would have to be planned again, and whose events are gone.
async fn without_event(
    admin: &Admin,
    effect: &Effect,
    keys: &[EffectKey],
    decision: Decision,
) -> Result<Vec<EffectKey>> {
    let (mut tx, mut expired) = (effect.ledger.begin().await?, Vec::new());
    let query = tx.query_as::<(EffectKey, Uuid, String)>(
        "select effect_key, {schema}.slot(event_id, event_key), state from {schema}.all_actions where slot = any ($1)",
    );
    let slots = ledger::effect::search::slots(&mut tx, keys).await?;
    for (key, event, state) in query.bind(slots).fetch_all(&mut *tx).await? {
        let needs_event = state.parse().is_ok_and(|status| decision.needs_replay(status));
        if needs_event && !replays::ensure_event(admin, &mut tx, key, event).await? {
            expired.push(key);
        }
    }
    Ok(expired)
}

async fn decide(admin: &Admin, effect: &Effect, keys: &[EffectKey], choice: &Arc<Choice>) -> Result<Resolved> {
    let (commands, policy) = (column(keys, |key| Command::Decide(*key, choice.clone())), Policy::default());
    let mut turn = ledger::transact(effect.ledger.begin().await?, commands, &policy, Timestamp::now()).await?;
    let (mut resolved, mut decided, mut to_plan) = (Resolved::default(), Vec::new(), Vec::new());
    for (&key, answer) in keys.iter().zip(&turn.answers) {
        match answer {
            Ok(answer) => {
                decided.push(*key);
                to_plan.extend(if let Answer::NeedsReplay(version) = answer { Some((key, *version)) } else { None });
            }
            Err(Refusal::Repeat) => {}
            Err(refusal) => {
                resolved.refused.push((key, refusal.to_string()));
                continue;
            }
        }
        resolved.changed.push(key);
    }
    let (actor, note) = (choice.actor.as_str(), choice.note.as_str());

    if !to_plan.is_empty() {
        let events =
            to_plan.iter().filter_map(|(key, _)| turn.slice().action(*key)).map(|action| &action.origin().event);
        let (event_keys, slots) = events.map(|event| (event.key, ledger::slot::of(&event.id, *event.key))).unzip();
        let effects = vec![effect.name.name.clone()];
        let request = replays::Request { effects, event_keys, note: note.to_owned(), ..Default::default() };
        let (only, versions): (Vec<_>, _) = to_plan.into_iter().unzip();
        let (redo, redo_versions) =
            if choice.decision == Decision::Redo { (only.clone(), versions) } else { Default::default() };
        let powers =
            replays::Powers { redo, redo_versions, only, slots, replaces_version: false, decision: Some(choice.id) };
        // The two ledgers can be in different databases. The replay commits first: if the decision then fails, the actions
        // do not have the versions that the replay names, and it redoes nothing.
        let mut inbox = admin.inbox.begin().await?;
        resolved.replay = Some(replays::create(admin, &mut inbox, actor, request, powers).await?.id);
        inbox.commit().await?;
    } else if resolved.changed.len() > decided.len() {
        resolved.replay = replays::of_decision(admin, choice.id).await?;
    }
    if !decided.is_empty() {
        journal::add_decision(&mut turn.tx, actor, choice.decision.into(), &decided, note).await?;
        turn.commit().await?;
    }
    Ok(resolved)
}
