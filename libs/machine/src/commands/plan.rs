//! An event becomes a receipt and actions.

use std::{collections::BTreeSet, sync::Arc};

use envelope::{EffectKey, Envelope, EventKey, ResourceKey};
use jiff::Timestamp;

use super::signal;
use crate::{
    Action, Answer, Attempt, Cause, Conditions, Followed, Forgotten, Lane, Needs, Origin, Policy, Position, Reason,
    Receipt, Reception, Refusal, Rule, Signal, Slice, Status, Tally, Text,
    action::Task,
    gate::{Gate, Trigger},
    state::State,
};

/// An event, and what the rules make of it.
#[derive(Clone, Debug)]
pub struct Offer {
    pub event: Arc<Envelope>,
    /// Their keys are distinct.
    pub plans: Vec<Plan>,
    pub signals: Vec<Signal>,
    /// The effect leaves alone what occurred before this time.
    pub start: Option<Timestamp>,
}

/// One action that a rule asks for.
#[derive(Clone, Debug)]
pub struct Plan {
    pub key: EffectKey,
    /// The key of the dead letter that this rule makes of this event if it fails on it.
    pub failure_key: EffectKey,
    pub rule: Rule,
    pub item: String,
    /// What the action happens once per, unless that is this event's ID.
    pub once_per: Option<Arc<str>>,
    pub has_business_key: bool,
    pub followed: Followed,
    /// Or why the rule failed.
    pub work: Result<Work, Text>,
}

#[derive(Clone, Debug)]
pub struct Work {
    /// The effect's input, as JSON. It is `null` while there is something to wait for or to fetch.
    pub input: Arc<str>,
    pub lane: Lane,
    pub resource: Option<(ResourceKey, Position)>,
    pub not_before: Option<Timestamp>,
    /// If no attempt has been made by then, a person decides.
    pub hold_after: Option<Timestamp>,
    pub conditions: Option<Conditions>,
}

/// What an unfinished action needs in order to run, or to be planned again. The machine only passes it on.
#[derive(Clone, Debug)]
pub struct Content {
    pub input: Option<Arc<str>>,
    pub event: Arc<Envelope>,
}

/// Whether an erasure at `erased_at` covers the event. What the person does afterwards is new, and is handled. An object
/// that was fetched looks new, but is not.
pub fn is_erased(event: &Envelope, erased_at: Timestamp) -> bool {
    let is_object = event.origin() == envelope::Origin::Fetched && (event.reach != 0 || event.occurred().is_none());
    is_object || event.received().min(event.began_at()) <= erased_at
}

impl Offer {
    pub fn event_key(&self) -> EventKey {
        self.event.key().unwrap_or_default()
    }

    pub(super) fn add_needs(&self, needs: &mut Needs) {
        let id = Arc::<str>::from(self.event.event_id.as_str());
        // A `once_per` value can be the ID of another event, which then has an action with this very key.
        let of_plan = |plan: &Plan| (*plan.key, plan.once_per.as_ref().unwrap_or(&id).clone());
        needs.event_ids.extend(self.plans.iter().map(of_plan).chain([(*self.event_key(), id.clone())]));
        needs.subjects.extend(self.event.subject());
        let resources = self.plans.iter().filter_map(|plan| plan.work.as_ref().ok()?.resource.as_ref());
        needs.resources.extend(resources.map(|(key, _)| *key));
        for conditions in self.plans.iter().filter_map(|plan| plan.work.as_ref().ok()?.conditions.as_ref()) {
            needs
                .signals
                .extend(conditions.awaited.iter().map(|(_, signal, _)| *signal).chain(conditions.cancelled_by));
        }
        needs.signals.extend(self.signals.iter().map(|signal| signal.key));
        needs.given.extend(self.signals.iter().map(|signal| signal.key));
    }

    /// Whether the ledger may have forgotten what it did with the event.
    pub(super) fn is_before_history(&self, policy: &Policy, now: Timestamp) -> bool {
        self.event.received() < now - policy.history
    }

    /// Why the event is not to be planned at all, live or in a replay.
    pub(super) fn objection(&self, slice: &Slice) -> Option<Reason> {
        let event = &self.event;
        let erased_at = event.subject().and_then(|subject| slice.tombstones.get(&subject));
        if erased_at.is_some_and(|at| is_erased(event, *at)) {
            return Some(Reason::Erased);
        }
        // By whole seconds, which is all that many providers give: the start's own second must count as after it.
        let is_before = |start: &Timestamp| {
            event.received() < *start || event.occurred().is_some_and(|at| at.as_second() < start.as_second())
        };
        self.start.filter(is_before).map(|start| Reason::BeforeStart { start })
    }

    fn cause(&self) -> Cause {
        let [source, id] = [&self.event.source, &self.event.event_id].map(|text| text.replace('\0', "\u{fffd}"));
        Cause { key: self.event_key(), source, id, subject: self.event.subject() }
    }

    /// A receipt that lists no action yet.
    pub(super) fn receipt(&self, now: Timestamp) -> Receipt {
        let failure = self.plans.iter().find_map(|plan| plan.work.as_ref().err());
        let (outcome, reason) = match failure {
            Some(detail) => (Reception::Failed, Some(Reason::PlanningFailed { detail: detail.clone() })),
            None if self.plans.is_empty() && self.signals.is_empty() => (Reception::NoRule, None),
            None if self.plans.is_empty() => {
                let rules = BTreeSet::from_iter(self.signals.iter().map(|signal| signal.rule.as_str()));
                (Reception::Signal, Some(Reason::Signalled { rules: Vec::from_iter(rules).join(", ").into() }))
            }
            None => (Reception::Planned, None),
        };
        // A receipt needs its subject only if it has something to erase.
        let event = Cause { subject: self.event.subject().filter(|_| failure.is_some()), ..self.cause() };
        Receipt { event, fingerprint: self.event.fingerprint(), claimed_at: now, outcome, reason, actions: Vec::new() }
    }

    /// The action that a plan asks for, before it meets the ledger.
    pub(super) fn action(&self, plan: Plan, is_replayed: bool, now: Timestamp) -> (Action, Content) {
        let Plan { key, rule, item, has_business_key, followed, work, .. } = plan;
        let received_at = self.event.received();
        let (lane, size) = work.as_ref().map(|work| (work.lane, work.input.len() as u32)).unwrap_or_default();
        let conditions = work.as_ref().ok().and_then(|work| Some((work.conditions.as_ref()?, work.not_before)));
        let gate = conditions.map(|(conditions, not_before)| {
            Box::new(Gate::new(conditions, received_at.min(now).max(not_before.unwrap_or(Timestamp::MIN)), now))
        });
        let trigger = (conditions.and_then(|(conditions, _)| conditions.cancelled_by))
            .map(|signal| Box::new(Trigger { signal, wanted_at: self.event.began_at(), heard: None }));
        // Whoever prepares it holds the event in memory.
        let size =
            if gate.as_ref().is_some_and(|gate| gate.needs_input()) { self.event.payload_size() as u32 } else { size };
        let ready_at = work.as_ref().ok().and_then(|work| work.not_before).filter(|time| *time > now);
        let (state, input, place, hold_after) = match work {
            Ok(Work { input, resource, not_before, hold_after, .. }) => {
                let due_at = not_before.map_or(now, |time| time.max(now));
                let reason = (due_at > now && gate.is_none()).then_some(Reason::Delayed { until: due_at });
                (State::pending(due_at, reason, None), Some(input), resource, hold_after)
            }
            Err(detail) => (State::Unplanned(Reason::PlanningFailed { detail }), None, None, None),
        };
        let (resource, position) = place.unzip();
        let created_at = if is_replayed { now } else { received_at.min(now) };
        let item = item.replace('\0', "\u{fffd}");
        let origin =
            Origin { key, event: self.cause(), rule, item, resource, has_business_key, is_replayed, created_at };
        let task = Some(Task {
            received_at,
            position,
            hold_after,
            lane,
            size,
            lost_leases: 0,
            gate,
            trigger,
            ready_at,
            followed,
        });
        (Action { origin, tally: Tally::default(), state, task }, Content { input, event: self.event.clone() })
    }
}

pub(crate) fn plan(slice: &mut Slice, mut offer: Offer, policy: &Policy, now: Timestamp) -> Result<Answer, Refusal> {
    let event_key = offer.event_key();
    if slice.claimed.contains(&event_key) || slice.receipts.contains_key(&event_key) {
        return Err(Refusal::Repeat);
    }
    // A stream that someone else set up may keep events for longer than the ledger keeps their receipts.
    let objection =
        offer.objection(slice).or_else(|| offer.is_before_history(policy, now).then_some(Reason::BeforeHistory));
    if objection.is_some() {
        (offer.plans, offer.signals) = Default::default();
    }
    signal::give(slice, &offer, now);
    let (mut receipt, mut has_own) = (offer.receipt(now), false);
    for plan in std::mem::take(&mut offer.plans) {
        receipt.actions.push(plan.key);
        let stored = slice.actions.get(&plan.key);
        if stored.map_or(!slice.spent.contains(&plan.key), |stored| stored.status() == Status::Withdrawn) {
            let (action, content) = offer.action(plan, false, now);
            admit(slice, action, content, policy, now);
            has_own = true;
        } else {
            signal::want_again(slice, plan.key, offer.event.began_at());
        }
    }

    if objection.is_some() {
        (receipt.outcome, receipt.reason) = (Reception::Skipped, objection);
    } else if let (false, Some(first)) = (has_own, receipt.actions.first()) {
        let owner = slice.actions.get(first).map(|owner| Reason::SameAction { event: (&owner.origin.event.id).into() });
        (receipt.outcome, receipt.reason) = (Reception::SameAction, owner.or(Some(Reason::KeySpent)));
    }
    let outcome = receipt.outcome;
    slice.receipts.insert(event_key, receipt);
    slice.changes.receipts.insert(event_key);
    Ok(Answer::Planned(outcome))
}

/// Stores a newly planned action. If one had its key before, it carries that one's tally on.
pub(super) fn admit(slice: &mut Slice, mut action: Action, content: Content, policy: &Policy, now: Timestamp) {
    let (key, event) = (action.key(), &content.event);
    let happened = event.received().min(event.occurred().unwrap_or(Timestamp::MAX));
    // A replay or a backfill can bring an event whose action a restore has lost without a trace.
    let may_be_forgotten = !slice.actions.contains_key(&key) && slice.blind_until.is_some_and(|until| happened < until);
    if let Some(old) = slice.actions.get(&key) {
        let redone = old.tally.redone + action.tally.redone;
        action.tally = Tally { version: old.tally.version + 1, first_attempt_at: None, redone, ..old.tally.clone() };
        slice.changes.attempts.extend(Attempt::first_success(old));
        // Another event may have asked for the action since this one did.
        let old = old.task.as_ref().and_then(|task| task.trigger.as_ref());
        if let Some((old, new)) = old.zip(action.task.as_mut().and_then(|task| task.trigger.as_mut())) {
            new.wanted_at = new.wanted_at.max(old.wanted_at);
        }
    }
    let is_held = action.is_too_old(now);
    slice.admit(action, content);
    if is_held {
        slice.enter(key, State::TooOld);
    }
    if may_be_forgotten {
        let forgotten = Forgotten { since: Some(happened), blind_until: Some(Timestamp::MAX), rekeyed_at: None };
        let _ = super::restore::put_in_doubt(slice, key, forgotten, policy, now);
    }
    signal::listen(slice, key, now);
}
