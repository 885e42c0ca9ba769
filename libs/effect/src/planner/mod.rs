//! From an envelope to the actions that the rules ask for. Nothing here does I/O, or reads the clock or the ledger.

mod action;
mod resume;
mod signals;

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use envelope::{EffectKey, Envelope, KeyBuilder, Reach};
use json::Json;
use machine::{Offer, Signal};
use providers::Source;

pub(crate) use self::resume::{Known, Next};
use crate::{
    Effect, Event, PlanError, Rule,
    workflow::{ITEM, Results},
};

/// The most items of `for_each`, and the most bytes that one rule's actions for one event may take in the ledger.
const MAX_ITEMS: usize = 1000;
const MAX_BYTES: usize = 32 << 20;

pub(crate) trait Plan: Send + Sync {
    /// Nothing if the event is not from one of the effect's sources.
    fn plan(&self, envelope: &Envelope) -> Option<Planned>;

    /// The same without reading the event's body. Each rule for its type gives a dead letter with this reason.
    fn fail(&self, envelope: &Envelope, reason: &str) -> Option<Planned>;

    /// Goes on planning an action that has waited, with the variables that are `known` by now.
    fn resume(&self, envelope: &Arc<Envelope>, action: &machine::Origin, known: &Known) -> Next;

    fn results(&self, rule: &str) -> Option<Arc<Results>>;
}

/// What the rules make of one event.
#[derive(Default)]
pub(crate) struct Planned {
    pub plans: Vec<machine::Plan>,
    pub signals: Vec<Signal>,
    /// The resources of the plans, as the rules name them. Only `plan` shows these.
    pub resources: Vec<(EffectKey, String)>,
}

impl Planned {
    pub fn offer(self, event: Arc<Envelope>, start: Option<jiff::Timestamp>) -> Offer {
        Offer { event, plans: self.plans, signals: self.signals, start }
    }
}

/// About how many bytes a plan takes, in memory and in the ledger. Each action keeps a copy of its event.
pub(crate) fn size(plan: &machine::Plan, event: &Envelope) -> usize {
    1000 + event.body.len() + plan.work.as_ref().map_or(0, |work| work.input.len())
}

pub(crate) struct Planner<E: Effect> {
    /// The effect's name in keys.
    pub effect: String,
    pub rules: Vec<Rule<E::Rule>>,
    pub max_age: Option<Duration>,
}

impl<E: Effect> Plan for Planner<E> {
    fn plan(&self, envelope: &Envelope) -> Option<Planned> {
        self.plan_with(envelope, || envelope.payload().map_err(|error| error.to_string()))
    }

    fn fail(&self, envelope: &Envelope, reason: &str) -> Option<Planned> {
        self.plan_with(envelope, || Err(reason.to_owned()))
    }

    fn resume(&self, envelope: &Arc<Envelope>, action: &machine::Origin, known: &Known) -> Next {
        resume::resume(self, envelope, action, known)
    }

    fn results(&self, name: &str) -> Option<Arc<Results>> {
        self.rules.iter().filter(|rule| is_named(rule, name)).find_map(|rule| rule.steps.results.clone())
    }
}

/// An action knows its rule by the name that it had when it planned the action.
fn is_named<Own>(rule: &Rule<Own>, name: &str) -> bool {
    rule.name.name == name || rule.name.key == name
}

fn is_from(envelope: &Envelope, source: &Source) -> bool {
    (&source.scope.source, &source.scope.environment) == (&envelope.source, &envelope.environment)
}

/// A panic would otherwise take the process down each time that the event comes.
fn without_panic<T>(plan: impl FnOnce() -> Result<T, PlanError>) -> Result<T, String> {
    let planned = catch_unwind(AssertUnwindSafe(plan)).map_err(|_| "the effect panicked while planning")?;
    planned.map_err(|error| error.0)
}

impl<E: Effect> Planner<E> {
    fn plan_with(
        &self,
        envelope: &Envelope,
        payload: impl FnOnce() -> Result<envelope::Bytes, String>,
    ) -> Option<Planned> {
        envelope.key()?;
        let source = self.rules.iter().flat_map(Rule::sources).find(|source| is_from(envelope, source))?;
        let wants = |rule: &&Rule<_>| is_from(envelope, &rule.source) && rule.matcher.wants(&envelope.event_type);
        let (rules, listeners) = (Vec::from_iter(self.rules.iter().filter(wants)), self.listeners(envelope));
        let mut all = Planned::default();
        if rules.is_empty() && listeners.is_empty() {
            return Some(all);
        }

        let payload = payload();
        let body = payload
            .as_ref()
            .map_err(String::clone)
            .and_then(|payload| Json::reopen(payload).map_err(|error| error.to_string()));
        let event = body.map(|body| Event::new(envelope, source, body));
        let event = || event.as_ref().map_err(String::clone);

        for rule in rules {
            let (orders, has_position) =
                (E::ORDERS || rule.order.resource.is_some(), E::ORDERS || rule.order.position.is_some());
            let reaches = |has_key, has_resource| reaches::<E>(envelope.reach(), has_key, has_resource, has_position);
            let names_event = || rule.once_per.as_ref().is_some_and(|key| key.normalized().contains("event.id"));
            match event().and_then(|event| without_panic(|| self.apply_rule(rule, event, &mut all.resources))) {
                Ok(plans) => all.plans.extend(plans.into_iter().filter(|plan| {
                    let has_resource = match &plan.work {
                        Ok(work) if !rule.steps.is_deferred() => work.resource.is_some(),
                        _ => orders,
                    };
                    envelope.reach() == Reach::All || reaches(plan.once_per.is_some() && !names_event(), has_resource)
                })),
                Err(_) if !reaches(rule.once_per.is_some(), orders) => {}
                Err(reason) => all.plans.push(self.dead_letter(envelope, rule, reason)),
            }
        }
        for listener in listeners {
            match event().and_then(|event| without_panic(|| self.signal(listener, event))) {
                Ok(signal) => all.signals.extend(signal),
                // No work of the rule has failed, so nothing follows from this.
                Err(reason) => all.plans.push(machine::Plan {
                    followed: Default::default(),
                    ..self.dead_letter(envelope, listener.0, reason)
                }),
            }
        }
        // Rules that share a name share keys.
        let mut keys = HashSet::new();
        all.plans.retain(|plan| keys.insert(plan.key));
        Some(all)
    }

    fn apply_rule(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        resources: &mut Vec<(EffectKey, String)>,
    ) -> Result<Vec<machine::Plan>, PlanError> {
        let is_judged_by_item = rule.matcher.uses(ITEM);
        // An event that is already known to be unwanted must not take the key from one that is wanted.
        let accepts = |event: &Event| match rule.is_judged_late() {
            true => Ok(rule.matcher.may_accept(event.context())),
            false => rule.matcher.accepts(|| event.context()),
        };
        if !is_judged_by_item && !accepts(event)? {
            return Ok(Vec::new());
        }
        let mut plans = Vec::new();
        if let Some((list, item_key)) = &rule.steps.for_each {
            let mut bytes = 0;
            for item in list.elements(event.context(), MAX_ITEMS)? {
                let event = &event.with(ITEM, &item);
                if is_judged_by_item && !accepts(event)? {
                    continue;
                }
                let item = item_key.identifier(event.context())?;
                // One item that cannot be planned is a dead letter of its own, and the others go on.
                let own = (self.actions(rule, event, &item, resources))
                    .or_else(|error| self.failed_item(rule, event, item, error).map(|plan| vec![plan]))?;
                bytes += own.iter().map(|plan| size(plan, event.envelope)).sum::<usize>();
                if bytes > MAX_BYTES {
                    return Err(rules::Error("the actions of `for_each` take more than 32 MiB together".into()));
                }
                plans.extend(own);
            }
        } else {
            plans = self.actions(rule, event, "", resources)?;
        }
        let mut keys = HashSet::new();
        match (plans.len() < 2 || plans.iter().all(|plan| keys.insert(plan.key)), &rule.steps.for_each) {
            (true, _) => Ok(plans),
            (_, Some(_)) => Err(rules::Error("two items have the same `item_key`".into())),
            _ => Err(rules::Error("the rule gave two actions with one key; each needs an `item` of its own".into())),
        }
    }

    fn dead_letter(&self, event: &Envelope, rule: &Rule<E::Rule>, reason: String) -> machine::Plan {
        let key = self.failure_key(event, rule);
        machine::Plan {
            key,
            failure_key: key,
            rule: rule.identity(),
            item: String::new(),
            once_per: None,
            has_business_key: false,
            followed: rule.followed,
            work: Err(reason.into()),
        }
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
