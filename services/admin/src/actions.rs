//! Lists of actions.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::Query};
use envelope::{EffectKey, EventKey};
use futures_util::future::join_all;
use machine::{Code, Status};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    Admin, Effect, Error, Result, Role, State,
    auth::Viewer,
    error::promptly,
    query::{self, At, Conditions, Page},
};

macro_rules! select_from {
    ($view:literal) => {
        concat!(include_str!("../sql/actions.sql"), "from {schema}.", $view, " where true")
    };
}

pub(crate) const SELECT: &str = select_from!("all_actions");

#[derive(Clone, Serialize, Deserialize, sqlx::FromRow, ToSchema)]
pub struct Action {
    pub key: EffectKey,
    #[sqlx(skip)]
    pub effect: String,
    pub event_key: EventKey,
    pub event_id: Option<String>,
    pub rule: String,
    /// Tells apart several actions of one rule for one event, such as the `item_key` of `for_each`.
    pub item: Option<String>,
    pub rule_version: i32,
    /// A hash of the rule's text when it planned this action.
    pub revision: String,
    pub state: String,
    /// It rises with each change that could make a person decide otherwise. A decision names the one that they saw.
    pub version: i32,
    pub reason: Option<String>,
    /// The kind of reason, such as `too_old`. Unlike the text, it is fit for programs to read.
    pub reason_code: Option<String>,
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
    /// When it was created, or once it is finished when it last changed. Lists are in this order.
    pub listed_at: At,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    pub effect: Option<String>,
    /// States with commas between, or `all`. By default, those that need a person.
    pub state: Option<String>,
    pub reason_code: Option<String>,
    pub rule: Option<String>,
    pub revision: Option<String>,
    pub owner: Option<String>,
    pub key: Option<EffectKey>,
    pub since: Option<String>,
    pub cursor: Option<String>,
    pub limit: Option<i64>,
}

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(list_actions))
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
        serde_json::from_value::<Status>(word.trim().into()).map_err(|error| Error::Invalid(format!("state: {error}")))
    };
    // A reason can belong to any state.
    let usual = if filter.reason_code.is_some() { "all" } else { "unknown,held,dead" };
    let states = Some(filter.state.as_deref().unwrap_or(usual)).filter(|states| *states != "all");
    let states: Option<Vec<_>> =
        states.map(|states| states.split(',').map(state).collect::<Result<_>>()).transpose()?;
    if let Some(code) = filter.reason_code.as_deref().filter(|code| code.parse::<Code>().is_err()) {
        return Err(Error::Invalid(format!("{code:?} is not a reason code; the codes are {}", Code::all().join(", "))));
    }
    let (limit, since) = (query::limit(filter.limit), filter.since.as_deref().map(At::parse).transpose()?);

    // The history, and the work of each state, can be read in the order of an index. Their union cannot.
    let states = states.unwrap_or_else(|| <Status as strum::VariantArray>::VARIANTS.to_vec());
    let (finished, unfinished): (Vec<_>, Vec<_>) = states.into_iter().partition(|state| state.is_finished());
    let finished = ledger::column(&finished, |state| state.word());
    let read = async |effect: &Effect| {
        let mut tx = effect.ledger.begin().await?;
        ledger::manifest::current(&mut tx).await?;
        let of_work = |state: &Status| {
            let mut conditions = Conditions::new(select_from!("unfinished_actions"), effect.ledger.schema());
            conditions.equals("state", Some(state.word()));
            conditions
        };
        let mut of_history = Conditions::new(select_from!("finished_actions"), effect.ledger.schema());
        of_history.and("state = any (?)", Some(&finished));
        let queries =
            Vec::from_iter(unfinished.iter().map(of_work).chain((!finished.is_empty()).then_some(of_history)));

        let (slots, mut found) =
            (ledger::effect::search::slots(&mut tx, filter.key.as_slice()).await?, BTreeMap::new());
        for mut conditions in queries {
            conditions.equals("rule", filter.rule.as_deref()).equals("revision", filter.revision.as_deref());
            conditions.equals("owner", filter.owner.as_deref()).equals("reason_code", filter.reason_code.as_deref());
            conditions.and("slot = any (?)", filter.key.map(|_| &slots));
            conditions.and("created_at >= ?", since).and("listed_at >= ?", since);
            conditions.page(("listed_at", "effect_key"), filter.cursor.as_deref(), limit)?;
            // An action that finishes between two reads is in both.
            let actions = fetch(effect, conditions, &mut tx, viewer.key.role).await?;
            found.extend(actions.into_iter().map(|action| (action.key, action)));
        }
        Ok(found.into_values())
    };
    // A bad cursor is the fault of the request, and must not be reported as that of a ledger.
    query::place(filter.cursor.as_deref())?;
    let effects = admin.effects_named(filter.effect.as_deref())?;
    let reads = Vec::from_iter(effects.iter().map(|effect| promptly(read(effect))));

    let (mut actions, mut unreachable) = (Vec::new(), Vec::new());
    for (effect, read) in effects.iter().zip(join_all(reads).await) {
        match read {
            Ok(found) => actions.extend(found),
            Err(error) => unreachable.push(format!("{}: {error}", effect.name.name)),
        }
    }
    actions.sort_by_key(|action| std::cmp::Reverse((action.listed_at, action.key)));
    Ok(Json(Page { unreachable, ..Page::of(actions, limit, |action| (action.listed_at, *action.key)) }))
}
