//! From an envelope to the actions that the rules ask for. Nothing here does I/O, or reads the clock or the ledger.

use std::{
    collections::{BTreeMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use envelope::{EffectKey, Envelope, KeyBuilder, Reach};
use jiff::Timestamp;
use json::Json;
use machine::{Position, Role, Stage, Work};
use rules::Matcher;

use crate::{Action, Effect, Event, PlanError, Rule, plan::state_hash};

pub(crate) trait Plan: Send + Sync {
    /// Nothing if the event is not from one of the effect's sources.
    fn plan(&self, envelope: &Envelope) -> Option<Vec<machine::Plan>>;

    /// The same without reading the event's body. Each rule for its type gives a dead letter with this reason.
    fn fail(&self, envelope: &Envelope, reason: &str) -> Option<Vec<machine::Plan>>;
}

pub(crate) struct Planner<E: Effect> {
    /// The effect's name in keys.
    pub effect: String,
    pub rules: Vec<Rule<E::Rule>>,
    pub max_age: Option<Duration>,
}

impl<E: Effect> Plan for Planner<E> {
    fn plan(&self, envelope: &Envelope) -> Option<Vec<machine::Plan>> {
        self.plan_with(envelope, || envelope.payload().map_err(|error| error.to_string()))
    }

    fn fail(&self, envelope: &Envelope, reason: &str) -> Option<Vec<machine::Plan>> {
        self.plan_with(envelope, || Err(reason.to_owned()))
    }
}

impl<E: Effect> Planner<E> {
    fn plan_with(
        &self,
        envelope: &Envelope,
        payload: impl FnOnce() -> Result<envelope::Bytes, String>,
    ) -> Option<Vec<machine::Plan>> {
        envelope.key()?;
        let is_its_source = |rule: &&Rule<_>| {
            let scope = &rule.source.scope;
            (&scope.source, &scope.environment) == (&envelope.source, &envelope.environment)
        };
        let mut rules = self.rules.iter().filter(is_its_source).peekable();
        let source = &rules.peek()?.source;
        let rules: Vec<_> = rules.filter(|rule| rule.matcher.wants(&envelope.event_type)).collect();
        if rules.is_empty() {
            return Some(Vec::new());
        }

        let payload = payload();
        let body = payload
            .as_ref()
            .map_err(String::clone)
            .and_then(|payload| Json::reopen(payload).map_err(|error| error.to_string()));
        let event = body.map(|body| Event::new(envelope, source, body));

        let mut plans = Vec::new();
        for rule in rules {
            let planned = event.as_ref().map_err(String::clone).and_then(|event| {
                // A panic would otherwise take the process down on every redelivery of this batch.
                let planned = catch_unwind(AssertUnwindSafe(|| self.apply_rule(rule, event)));
                planned.map_or_else(
                    |_| Err("the effect panicked while planning".into()),
                    |planned| planned.map_err(|error| error.0),
                )
            });
            let has_position = E::ORDERS || rule.order.position.is_some();
            let reaches = |has_key, has_resource| reaches::<E>(envelope.reach(), has_key, has_resource, has_position);
            let names_event = || rule.once_per.as_ref().is_some_and(|key| key.normalized().contains("event.id"));
            match planned {
                Ok(planned) => plans.extend(planned.into_iter().filter(|plan| {
                    let has_resource = plan.work.as_ref().is_ok_and(|work| work.resource.is_some());
                    envelope.reach() == Reach::All || reaches(plan.once_per.is_some() && !names_event(), has_resource)
                })),
                Err(_) if !reaches(rule.once_per.is_some(), E::ORDERS || rule.order.resource.is_some()) => {}
                Err(reason) => {
                    let (key, item) = (self.failure_key(envelope, rule), String::new());
                    let (rule, work) = (rule.identity(), Err(reason.into()));
                    plans.push(machine::Plan {
                        key,
                        failure_key: key,
                        rule,
                        item,
                        once_per: None,
                        has_business_key: false,
                        work,
                    });
                }
            }
        }
        // Rules that share a name share keys.
        let mut keys = HashSet::new();
        plans.retain(|plan| keys.insert(plan.key));
        Some(plans)
    }

    fn apply_rule(&self, rule: &Rule<E::Rule>, event: &Event) -> Result<Vec<machine::Plan>, PlanError> {
        if !rule.matcher.accepts(|| event.context())? {
            return Ok(Vec::new());
        }
        let mut keys = HashSet::new();
        let complete = |action| match self.complete(rule, event, action)? {
            plan if keys.insert(plan.key) => Ok(plan),
            _ => Err(rules::Error("the rule gave two actions with one key; each needs an `item` of its own".into())),
        };
        E::plan(&rule.own, event)?.into_iter().map(complete).collect()
    }

    /// Adds what the rule's common keys say to an action that the effect has planned.
    fn complete(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        action: Action<E::Input>,
    ) -> Result<machine::Plan, PlanError> {
        let evaluate = |given: Option<String>, expression: &Option<rules::Expression>| match (given, expression) {
            (Some(given), _) if given.is_empty() => {
                Err(rules::Error("the effect gave an empty key or resource".into()))
            }
            (None, Some(expression)) => expression.identifier(event.context()).map(Some),
            (given, _) => Ok(given),
        };
        let once_per = evaluate(action.once_per, &rule.once_per)?;
        let resource = evaluate(action.resource, &rule.order.resource)?;
        let input = serde_json::to_string(&action.input)
            .map_err(|error| rules::Error(format!("the action is not JSON: {error}")))?;

        // serde_json reserves one object key, and limits nesting. A value that breaks either rule could be stored, and
        // would then fail every reader. The brackets stand for the levels that the ledger puts around it.
        let is_readable =
            |value| serde_json::from_str::<serde_json::Value>(&format!("[[[[[[[[{value}]]]]]]]]")).is_ok();
        if !action.values.values().all(is_readable) {
            return Err(rules::Error("a value that the ledger is to keep could not be read back".into()));
        }
        let (scope, account) = (&event.source.scope, event.account.unwrap_or_default());
        let resource = resource.map(|resource| {
            let key = match action.is_shared {
                true => scope.shared_resource_key(&self.effect, &resource),
                false => scope.resource_key(account, &self.effect, &resource),
            };
            let whole = || BTreeMap::from([(String::new(), state_hash(&input))]);
            let parts = if action.parts.is_empty() { whole() } else { action.parts };
            place(rule, event, action.terminal).map(|place| (key, Position::new(event.id, place, parts, action.values)))
        });
        let not_before = rule.not_before.as_ref().map(|time| time.time(event.context())).transpose()?;
        // An action that was scheduled is not late until its time has come.
        let born = event.occurred_at.unwrap_or(event.envelope.received()).max(not_before.unwrap_or(Timestamp::MIN));
        let hold_after = rule.max_age.or(self.max_age).and_then(|age| born.checked_add(age).ok());

        let once_per = once_per.as_deref().unwrap_or(event.id);
        let lane = machine::Lane::new(&scope.tenant, account, &rule.name.key, action.lane.as_deref());
        let is_replayed = event.envelope.replay.is_some();
        Ok(machine::Plan {
            key: scope.effect_key(account, &self.effect, (&rule.name.key, rule.version), once_per, &action.item),
            // Only a replay looks at it, and it costs a hash.
            failure_key: if is_replayed { self.failure_key(event.envelope, rule) } else { EffectKey::default() },
            rule: rule.identity(),
            item: action.item,
            once_per: (once_per != event.id).then(|| once_per.into()),
            has_business_key: once_per != event.id || rule.has_business_keys,
            work: Ok(Work { input: input.into(), lane, resource: resource.transpose()?, not_before, hold_after }),
        })
    }

    /// Made from the event, since the business key may be the very thing that is missing.
    fn failure_key(&self, event: &Envelope, rule: &Rule<E::Rule>) -> EffectKey {
        KeyBuilder::new("dead letter").part(&event.event_key).part(&self.effect).part(&rule.name.key).finish().into()
    }
}

/// The effects that insist on a business key are those that write to people.
fn reaches<E: Effect>(reach: Reach, has_business_key: bool, has_resource: bool, has_position: bool) -> bool {
    match reach {
        Reach::All => true,
        // A pushed copy has a later time of its own, so by that it would be a newer state.
        Reach::Keyed => has_business_key || (has_resource && has_position),
        Reach::State => has_resource && !E::NEEDS_ONCE_PER,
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
