//! From an envelope to the ledger's actions. Nothing here does I/O.

use std::{
    collections::{BTreeMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use envelope::{Envelope, Key, KeyBuilder, Reach};
use jiff::Timestamp;
use json::Json;
use ledger::effect::{self as stored, Claim, Content, Role, Stage, State, Trace};
use rules::Matcher;

use crate::{Action, Effect, Event, PlanError, Rule, plan::state_hash};

pub(crate) trait Plan: Send + Sync {
    /// The actions of an event, or nothing if it is not from one of the effect's sources.
    fn plan(&self, envelope: &Envelope, now: Timestamp) -> Option<Vec<stored::Action>>;
}

pub(crate) struct Planner<E: Effect> {
    /// The effect's name in keys.
    pub effect: String,
    pub rules: Vec<Rule<E::Rule>>,
    pub max_age: Option<Duration>,
}

impl<E: Effect> Plan for Planner<E> {
    fn plan(&self, envelope: &Envelope, now: Timestamp) -> Option<Vec<stored::Action>> {
        let event_key = envelope.key()?;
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

        let payload = envelope.payload().map_err(|error| error.to_string());
        let body = payload
            .as_ref()
            .map_err(String::clone)
            .and_then(|payload| Json::reopen(payload).map_err(|error| error.to_string()));
        let event = body.map(|body| Event::new(envelope, source, body));

        let mut actions = Vec::new();
        for rule in rules {
            let blank = stored::Action {
                event_key,
                rule: rule.name.name.clone(),
                rule_version: rule.version,
                revision: rule.revision.clone(),
                created_at: if envelope.replay.is_some() { now } else { envelope.received().min(now) },
                due_at: Some(now),
                failure_key: envelope.replay.as_ref().map(|_| self.dead_letter_key(event_key, rule)),
                is_replayed: envelope.replay.is_some(),
                content: Content { trace: trace(envelope), ..Content::default() },
                ..stored::Action::default()
            };
            let planned = event.as_ref().map_err(String::clone).and_then(|event| {
                // A panic would otherwise take the process down on every redelivery of this batch.
                let planned = catch_unwind(AssertUnwindSafe(|| self.apply_rule(rule, event, &blank)));
                planned.map_or_else(
                    |_| Err("the effect panicked while planning".into()),
                    |planned| planned.map_err(|error| error.0),
                )
            });
            let has_position = E::ORDERS || rule.order.position.is_some();
            let reaches = |has_key, has_resource| reaches::<E>(envelope.reach(), has_key, has_resource, has_position);
            let names_event = || rule.once_per.as_ref().is_some_and(|key| key.normalized().contains("event.id"));
            let planned = match planned {
                Ok(mut planned) if envelope.reach() != Reach::All => {
                    planned
                        .retain(|action| reaches(action.has_business_key && !names_event(), action.resource.is_some()));
                    Ok(planned)
                }
                Err(_) if !reaches(rule.once_per.is_some(), E::ORDERS || rule.order.resource.is_some()) => continue,
                planned => planned,
            };
            actions.extend(planned.unwrap_or_else(|reason| {
                let mut dead = stored::Action { key: self.dead_letter_key(event_key, rule), ..blank };
                dead.stop(State::Dead, Some(reason), now);
                vec![dead]
            }));
        }
        // Rules that share a name share keys.
        let mut keys = HashSet::new();
        actions.retain(|action| keys.insert(action.key));
        Some(actions)
    }
}

impl<E: Effect> Planner<E> {
    fn apply_rule(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        blank: &stored::Action,
    ) -> Result<Vec<stored::Action>, PlanError> {
        if !rule.matcher.accepts(|| event.context())? {
            return Ok(Vec::new());
        }
        let mut keys = HashSet::new();
        let store = |action| match self.store(rule, event, action, blank.clone())? {
            action if keys.insert(action.key) => Ok(action),
            _ => Err(rules::Error("the rule gave two actions with one key; each needs an `item` of its own".into())),
        };
        E::plan(&rule.own, event)?.into_iter().map(store).collect()
    }

    fn store(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        action: Action<E::Input>,
        blank: stored::Action,
    ) -> Result<stored::Action, PlanError> {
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

        // serde_json reserves one object key. A value with it could be stored, and would then fail every reader.
        if action.values.values().any(|value| serde_json::from_str::<serde_json::Value>(&value.to_string()).is_err()) {
            return Err(rules::Error("a value that the ledger is to keep could not be read back".into()));
        }
        let claim = resource.as_ref().map(|_| {
            let whole = || BTreeMap::from([(String::new(), state_hash(&input))]);
            let parts = if action.parts.is_empty() { whole() } else { action.parts };
            claim(rule, event, action.terminal, parts).map(|claim| Claim { values: action.values, ..claim })
        });
        let not_before = rule.not_before.as_ref().map(|time| time.time(event.context())).transpose()?;
        // An action that was scheduled is not late until its time has come.
        let born = event.occurred_at.unwrap_or(event.envelope.received()).max(not_before.unwrap_or(Timestamp::MIN));
        let hold_after = rule.max_age.or(self.max_age).and_then(|age| born.checked_add(age).ok());

        let (scope, account) = (&event.source.scope, event.account.unwrap_or_default());
        let once_per = once_per.as_deref().unwrap_or(event.id);
        Ok(stored::Action {
            key: scope.effect_key(account, &self.effect, (&rule.name.key, rule.version), once_per, &action.item),
            resource: resource.map(|resource| match action.is_shared {
                true => scope.shared_resource_key(&self.effect, &resource),
                false => scope.resource_key(account, &self.effect, &resource),
            }),
            has_business_key: once_per != event.id,
            due_at: blank.due_at.max(not_before),
            content: Content { input: Some(input), claim: claim.transpose()?, hold_after, ..blank.content.clone() },
            ..blank
        })
    }

    /// Made from the event, since the business key may be the very thing that is missing.
    fn dead_letter_key(&self, event_key: Key, rule: &Rule<E::Rule>) -> Key {
        KeyBuilder::new("dead letter").part(event_key).part(&self.effect).part(&rule.name.key).finish()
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

fn trace(event: &Envelope) -> Option<Trace> {
    let Envelope { traceparent, source, event_id, event_type, .. } = event;
    (!traceparent.is_empty()).then(|| Trace {
        traceparent: traceparent.clone(),
        source: source.clone(),
        event_id: event_id.clone(),
        event_type: event_type.clone(),
    })
}

fn claim<Own>(
    rule: &Rule<Own>,
    event: &Event,
    terminal: bool,
    parts: BTreeMap<String, u64>,
) -> Result<Claim, PlanError> {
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
    Ok(Claim {
        event_id: ledger::clean(event.id).into_owned(),
        position,
        stage: stage(event.event_type),
        role,
        parts,
        values: BTreeMap::new(),
        is_settled: false,
    })
}

/// Providers spell it `customer.created`, `orders/create` or `contact.creation`.
fn stage(event_type: &str) -> Stage {
    match event_type.rsplit(['.', '/', '_']).next() {
        Some("create" | "created" | "creation" | "opened") => Stage::Created,
        Some("delete" | "deleted" | "deletion") => Stage::Deleted,
        _ => Stage::Updated,
    }
}
