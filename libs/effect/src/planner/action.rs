//! What a rule's common keys add to the actions that its effect plans.

use std::collections::BTreeMap;

use envelope::EffectKey;
use jiff::Timestamp;
use machine::{Lane, Position, Role, Stage, Text, Work};
use rules::{Expression, Matcher};

use super::Planner;
use crate::{Action, Effect, Event, PlanError, Rule, plan::state_hash};

impl<E: Effect> Planner<E> {
    /// The plans for an event, or for one `item` of it.
    pub(super) fn actions(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        item: &str,
        resources: &mut Vec<(EffectKey, String)>,
    ) -> Result<Vec<machine::Plan>, PlanError> {
        if rule.steps.is_deferred() {
            let once_per = evaluate(None, &rule.once_per, event)?;
            let work = self.timed(rule, event, once_per.as_deref(), bare_work(rule, event, "null".into(), None))?;
            return Ok(vec![self.identify(rule, event, once_per, item.to_owned(), Ok(work))]);
        }
        let complete = |mut action: Action<E::Input>| {
            let once_per = evaluate(action.once_per.take(), &rule.once_per, event)?;
            let item = match (item, std::mem::take(&mut action.item)) {
                ("", own) => own,
                (item, own) if own.is_empty() => item.to_owned(),
                (item, own) => rules::join_identifier(&[item.to_owned(), own]),
            };
            let (work, resource) = self.work(rule, event, action)?;
            let work = self.timed(rule, event, once_per.as_deref(), work)?;
            let plan = self.identify(rule, event, once_per, item, Ok(work));
            resources.extend(resource.map(|resource| (plan.key, resource)));
            Ok(plan)
        };
        E::plan(&rule.own, event)?.into_iter().map(complete).collect()
    }

    /// It has the item's own key, so that planning it again puts the item's action in its place.
    pub(super) fn failed_item(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        item: String,
        error: PlanError,
    ) -> Result<machine::Plan, PlanError> {
        Ok(self.identify(rule, event, evaluate(None, &rule.once_per, event)?, item, Err(error.0.into())))
    }

    /// Also gives the name of its resource.
    pub(super) fn work(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        action: Action<E::Input>,
    ) -> Result<(Work, Option<String>), PlanError> {
        let resource = evaluate(action.resource, &rule.order.resource, event)?;
        let input = serde_json::to_string(&action.input)
            .map_err(|error| rules::Error(format!("the action is not JSON: {error}")))?;

        // serde_json reserves one object key, and limits nesting. A value that breaks either rule could be stored, and
        // would then fail every reader. The brackets stand for the levels that the ledger puts around it.
        let is_readable =
            |value| serde_json::from_str::<serde_json::Value>(&format!("[[[[[[[[{value}]]]]]]]]")).is_ok();
        if !action.values.values().all(is_readable) {
            return Err(rules::Error("a value that the ledger is to keep could not be read back".into()));
        }
        let (scope, account) = (event.source.scope_of(event.envelope), event.account.unwrap_or_default());
        let placed = resource.as_ref().map(|resource| {
            let key = match action.is_shared {
                true => scope.shared_resource_key(&self.effect, resource),
                false => scope.resource_key(account, &self.effect, resource),
            };
            let state = E::state(&action.input).and_then(|state| serde_json::to_string(&state).ok());
            let whole = || BTreeMap::from([(String::new(), state_hash(state.as_ref().unwrap_or(&input)))]);
            let parts = if action.parts.is_empty() { whole() } else { action.parts };
            place(rule, event, action.terminal).map(|place| (key, Position::new(event.id, place, parts, action.values)))
        });
        Ok((Work { resource: placed.transpose()?, ..bare_work(rule, event, input, action.lane.as_deref()) }, resource))
    }

    /// Adds when the action may run, and what it waits for.
    fn timed(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        once_per: Option<&str>,
        work: Work,
    ) -> Result<Work, PlanError> {
        let happened = event.occurred_at.unwrap_or(event.envelope.received());
        let delayed = rule.steps.delay.map(|delay| happened.checked_add(delay).unwrap_or(Timestamp::MAX));
        let not_before = rule.not_before.as_ref().map(|time| time.time(event.context())).transpose()?.max(delayed);
        // An action is not late until its time has come, nor while it may wait for an event.
        let due = happened.max(not_before.unwrap_or(Timestamp::MIN));
        let born = due.checked_sub(event.envelope.inherited_age()).unwrap_or(Timestamp::MIN);
        let wait = rule.steps.waits.iter().map(|wait| wait.time).max().unwrap_or_default();
        let too_old = rule.max_age.or(self.max_age).and_then(|age| born.checked_add(age + wait).ok());
        // A replay may bring the event that cancels the action much later, or not at all. So a person decides after it.
        let is_overdue = !rule.steps.cancels.is_empty() && event.envelope.replayed_at().is_some_and(|at| due <= at);
        let hold_after = if is_overdue { Some(due) } else { too_old };
        let conditions = self.conditions(rule, event, once_per.unwrap_or(event.id))?;
        Ok(Work { not_before, hold_after, conditions, ..work })
    }

    fn identify(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        once_per: Option<String>,
        item: String,
        work: Result<Work, Text>,
    ) -> machine::Plan {
        let (scope, account) = (event.source.scope_of(event.envelope), event.account.unwrap_or_default());
        let (once_per, is_replayed) = (once_per.as_deref().unwrap_or(event.id), event.envelope.replay.is_some());
        machine::Plan {
            key: scope.effect_key(account, &self.effect, (&rule.name.key, rule.version), once_per, &item),
            // Only a replay looks at it, and it costs a hash.
            failure_key: if is_replayed { self.failure_key(event.envelope, rule) } else { EffectKey::default() },
            rule: rule.identity(),
            item,
            once_per: (once_per != event.id).then(|| once_per.into()),
            has_business_key: once_per != event.id || rule.has_business_keys,
            followed: rule.followed,
            work,
        }
    }
}

fn bare_work<Own>(rule: &Rule<Own>, event: &Event, input: String, path: Option<&str>) -> Work {
    let lane = Lane::new(event.tenant, event.account.unwrap_or_default(), &rule.name.key, path);
    Work { input: input.into(), lane, resource: None, not_before: None, hold_after: None, conditions: None }
}

/// What the effect has `given` counts before the rule's expression.
fn evaluate(
    given: Option<String>,
    expression: &Option<Expression>,
    event: &Event,
) -> Result<Option<String>, PlanError> {
    match (given, expression) {
        (Some(given), _) if given.is_empty() => Err(rules::Error("the effect gave an empty key or resource".into())),
        (None, Some(expression)) => expression.identifier(event.context()).map(Some),
        (given, _) => Ok(given),
    }
}

fn place<Own>(rule: &Rule<Own>, event: &Event, terminal: bool) -> Result<(i64, Stage, Role), PlanError> {
    let position = match &rule.order.position {
        Some(position) => position.position(event.context())?,
        None => (event.envelope.object_version.or(event.envelope.occurred_at)).ok_or_else(|| {
            rules::Error("the event has no time or version to be ordered by; give the rule a `position`".into())
        })?,
    };
    let is_in = |types: &Option<Matcher>| types.as_ref().is_some_and(|types| types.wants(event.event_type));
    let role = match (terminal || is_in(&rule.order.terminal), is_in(&rule.order.restoring)) {
        (true, _) => Role::Terminal,
        (_, true) => Role::Restoring,
        _ => Role::Ordinary,
    };
    Ok((position, stage(event.event_type), role))
}

/// Providers spell it `customer.created`, `orders/create` or `contact.creation`.
fn stage(event_type: &str) -> Stage {
    match event_type.rsplit(['.', '/', '_']).next() {
        Some("create" | "created" | "creation" | "opened") => Stage::Created,
        Some("delete" | "deleted" | "deletion") => Stage::Deleted,
        _ => Stage::Updated,
    }
}
