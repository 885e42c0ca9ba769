//! A replay plans an event again. It adds the actions that are missing, replaces those that were certainly not done, and
//! withdraws those that the rules no longer ask for.
//!
//! The verdicts are worked out first, by code that a preview and a real replay share. They depend on the replay's earlier
//! verdicts and never on the changes that those brought. So a preview, which makes no changes, gives the same verdicts
//! as its replay, however the events are cut into pages.

use std::collections::BTreeMap;

use envelope::{EffectKey, EventKey, ReplayId, SubjectKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::plan::admit;
use crate::{
    Action, Answer, Content, Guard, Offer, Plan, Policy, Reason, Receipt, Refusal, Slice, Status, Work,
    order::Tiebreak, state::State,
};

#[derive(Clone, Debug, Default)]
pub struct Replay {
    pub id: ReplayId,
    pub began_at: Timestamp,
    pub is_preview: bool,
    /// A person chose this version of the event over the one that was claimed.
    pub replaces_version: bool,
    /// The actions that a person chose. If there are any, all others are left alone.
    pub only: Vec<EffectKey>,
    /// Those of them that are to be done again, each with the version that the decision left it at.
    pub redo: BTreeMap<EffectKey, Option<u32>>,
}

/// What a replay does about an action. The later ones in this list count for more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Finished,
    InDoubt,
    /// It is running, or waits as another event's.
    Underway,
    /// It was certainly not done, and the rules no longer ask for it.
    Closed,
    /// It cannot run: its rule fails on the event, or the event is too old.
    Blocked,
    /// There was no such action.
    Added,
    /// It was certainly not done, and gets the new plan.
    Replaced,
    /// It was done, and a person asked for it to be done again.
    Redone,
}

impl Verdict {
    /// Whether the action has this replay's plan.
    fn is_planned(self) -> bool {
        self >= Self::Blocked
    }
}

/// What a replay made of one event.
#[derive(Clone, Debug, PartialEq)]
pub struct Replayed {
    pub replay: ReplayId,
    pub event: EventKey,
    pub subject: Option<SubjectKey>,
    pub is_preview: bool,
    pub skipped: Option<Reason>,
    pub rulings: Vec<Ruling>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ruling {
    pub action: EffectKey,
    pub rule: String,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
}

/// The changes that the verdicts call for.
#[derive(Default)]
struct Orders {
    rulings: Vec<Ruling>,
    /// The keys that the event's receipt is to list.
    asked_for: Vec<EffectKey>,
    admit: Vec<(Action, Content)>,
    close: Vec<(EffectKey, Status, Reason)>,
}

pub(crate) fn replay(
    slice: &mut Slice,
    offer: Offer,
    replay: &Replay,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let event = offer.event_key();
    if !slice.replayed.insert((replay.id, event)) {
        return Err(Refusal::Repeat);
    }
    let orders = Hearing::new(slice, &offer, replay, policy, now).map(|hearing| hearing.orders(now));
    let (skipped, rulings) = match orders {
        Err(reason) => (Some(reason), Vec::new()),
        Ok(orders) if replay.is_preview => (None, orders.rulings),
        Ok(Orders { rulings, asked_for, admit: actions, close }) => {
            update_receipt(slice, &offer, asked_for, now);
            close.into_iter().for_each(|(key, status, reason)| slice.finish(key, status, reason, now));
            actions.into_iter().for_each(|(action, content)| admit(slice, action, content, policy, now));
            if replay.only.is_empty() {
                super::signal::give(slice, &offer, now);
            }
            (None, rulings)
        }
    };
    for ruling in &rulings {
        slice.verdicts.insert((replay.id, ruling.action), ruling.verdict);
    }
    let (subject, is_preview) = (offer.event.subject(), replay.is_preview);
    slice.changes.replayed.push(Replayed { replay: replay.id, event, subject, is_preview, skipped, rulings });
    Ok(Answer::Accepted)
}

/// An event that the effect never got, such as one in a gap, has an ordinary receipt from now on.
fn update_receipt(slice: &mut Slice, offer: &Offer, mut asked_for: Vec<EffectKey>, now: Timestamp) {
    let (event, fingerprint) = (offer.event_key(), offer.event.fingerprint());
    let is_new = !slice.receipts.contains_key(&event);
    let receipt = slice.receipts.entry(event).or_insert_with(|| offer.receipt(now));
    asked_for.retain(|key| !receipt.actions.contains(key));
    if is_new || !asked_for.is_empty() || receipt.fingerprint != fingerprint {
        receipt.actions.extend(asked_for);
        receipt.fingerprint = fingerprint;
        slice.changes.receipts.insert(event);
    }
}

fn is_cancelled(action: &Action) -> bool {
    matches!(action.reason(), Some(Reason::Cancelled { .. }))
}

/// One event before a replay, with what the ledger has for it.
struct Hearing<'a> {
    slice: &'a Slice,
    offer: &'a Offer,
    replay: &'a Replay,
    policy: &'a Policy,
    receipt: Option<&'a Receipt>,
    /// The event's own actions that the replay is about.
    chosen: Vec<&'a Action>,
    /// The replay may only correct the chosen actions, and adds no other work.
    only_corrects: bool,
}

impl<'a> Hearing<'a> {
    /// The error says why the event is skipped.
    fn new(
        slice: &'a Slice,
        offer: &'a Offer,
        replay: &'a Replay,
        policy: &'a Policy,
        now: Timestamp,
    ) -> Result<Self, Reason> {
        let receipt = slice.receipts.get(&offer.event_key());
        if let Some(reason) = offer.objection(slice) {
            return Err(reason);
        }
        if !replay.replaces_version && receipt.is_some_and(|receipt| receipt.fingerprint != offer.event.fingerprint()) {
            return Err(Reason::OtherVersion);
        }
        let is_old = offer.is_before_history(policy, now);
        let is_accepted = replay.replaces_version && receipt.is_some() && !Guard::Acceptance.is_off();
        let only_corrects = is_old || is_accepted || !replay.only.is_empty();

        let mut hearing = Self { slice, offer, replay, policy, receipt, chosen: Vec::new(), only_corrects };
        let is_chosen = |action: &&Action| {
            action.origin.event.key == offer.event_key()
                && !hearing.earlier(action.key()).is_some_and(Verdict::is_planned)
                && (replay.only.is_empty() || replay.only.contains(&action.key()))
                && (hearing.is_unfinished(action) || hearing.is_to_redo(action))
        };
        hearing.chosen = hearing.listed().filter(is_chosen).collect();
        if is_old && hearing.chosen.is_empty() { Err(Reason::BeforeHistory) } else { Ok(hearing) }
    }

    fn orders(&self, now: Timestamp) -> Orders {
        let mut orders = Orders::default();
        for plan in &self.offer.plans {
            self.hear(plan, &mut orders, now);
        }
        for action in self.chosen.iter().filter(|action| self.is_idle(action)) {
            // If the rule now fails on this event, keep what it planned earlier. A template error must not cancel work.
            let is_kept = |plan: &Plan| {
                plan.key == action.key() || (plan.work.is_err() && plan.rule.name == action.origin.rule.name)
            };
            // Among several plans, the successor of an upgraded action cannot be told, so that action goes on as it is.
            let is_ambiguous = self.only_corrects
                && action.origin.item.is_empty()
                && self.plans_of(action).count() > 1
                && self.plans_of(action).all(|plan| self.predecessor(plan).is_none());
            if !self.offer.plans.iter().any(is_kept) && !is_ambiguous {
                let replay = self.replay.id;
                // An action that was to be done again may have been done before, so its key stays taken.
                let (status, reason) = match action.tally.has_redo {
                    true => (Status::Dismissed, Reason::RedoCancelled { replay }),
                    false => (Status::Withdrawn, Reason::Withdrawn { replay }),
                };
                let (action, rule) = (action.key(), action.origin.rule.name.clone());
                orders.rulings.push(Ruling { action, rule, verdict: Verdict::Closed, reason: Some(reason.clone()) });
                orders.close.push((action, status, reason));
            }
        }
        orders
    }

    fn hear(&self, plan: &Plan, orders: &mut Orders, now: Timestamp) {
        let (earlier, stored) = (self.earlier(plan.key), self.slice.actions.get(&plan.key));
        let predecessor = self.predecessor(plan);
        let is_allowed = !self.only_corrects || predecessor.is_some();
        // Of several events that ask for one action, the first speaks for it.
        if earlier.is_some_and(Verdict::is_planned) {
            return orders.asked_for.extend(is_allowed.then_some(plan.key));
        }
        let mut rule = |verdict, reason| {
            orders.rulings.push(Ruling { action: plan.key, rule: plan.rule.name.clone(), verdict, reason });
        };
        let verdict = self.verdict(plan, stored, earlier);
        if !verdict.is_planned() {
            let is_known = stored.is_some() || self.slice.spent.contains(&plan.key);
            let is_of_interest = self.replay.only.is_empty() || self.replay.only.contains(&plan.key);
            if earlier.is_none() && is_of_interest {
                rule(verdict, None);
            }
            return orders.asked_for.extend((is_known && !self.only_corrects).then_some(plan.key));
        }
        if !is_allowed {
            return;
        }

        let (mut action, content) = self.offer.action(plan.clone(), true, now);
        self.inherit(&mut action, predecessor, verdict);
        let failure = action.reason().filter(|_| action.status() == Status::Dead).cloned();
        let obstacle = failure.or(action.is_too_old(now).then_some(Reason::TooOld));
        rule(if obstacle.is_some() { Verdict::Blocked } else { verdict }, obstacle);
        if verdict != Verdict::Blocked {
            orders.asked_for.push(plan.key);
            orders.admit.push((action, content));
        }
    }

    fn verdict(&self, plan: &Plan, stored: Option<&Action>, earlier: Option<Verdict>) -> Verdict {
        let is_free = |action: &Action| match earlier {
            Some(Verdict::Closed) => !action.tally.has_redo,
            // Planning a cancelled action's own event again would only have it cancelled again.
            _ if is_cancelled(action) && !self.is_unfinished(action) => {
                let can_be_cancelled =
                    |work: &Work| work.conditions.as_ref().is_some_and(|all| all.cancelled_by.is_some());
                action.origin.event.key != self.offer.event_key() || !plan.work.as_ref().is_ok_and(can_be_cancelled)
            }
            _ => action.status() == Status::Withdrawn && !self.is_unfinished(action),
        };
        let Some(stored) = stored.filter(|stored| !is_free(stored)) else {
            return self.verdict_on_free_key(plan, stored.is_some());
        };
        let is_anothers = stored.origin.event.key != self.offer.event_key();
        match stored.status() {
            _ if earlier == Some(Verdict::Closed) => Verdict::Finished,
            _ if self.is_to_redo(stored) && !is_anothers => Verdict::Redone,
            // An action that rules from before planned may be closed when its own event comes, though this one wants it.
            _ if self.is_idle(stored) => {
                match is_anothers && self.policy.revisions.contains(&stored.origin.rule.revision) {
                    true => Verdict::Underway,
                    false => Verdict::Replaced,
                }
            }
            Status::Running => Verdict::Underway,
            _ if self.is_unfinished(stored) => Verdict::InDoubt,
            _ => Verdict::Finished,
        }
    }

    fn verdict_on_free_key(&self, plan: &Plan, was_withdrawn: bool) -> Verdict {
        // The receipt lists the key, so there was such an action, and only a finished one is ever pruned.
        let is_pruned = !was_withdrawn
            && self.receipt.is_some_and(|receipt| receipt.actions.contains(&plan.key))
            && !Guard::Pruned.is_off();
        // An operator closed this rule's dead letter for the event, so a replay must not create the action.
        let is_closed = self.slice.actions.get(&plan.failure_key).is_some_and(|letter| {
            matches!(letter.status(), Status::Done | Status::Dismissed) && !self.is_to_redo(letter)
        });
        let has_planned =
            || self.listed().any(|other| other.origin.rule.name == plan.rule.name && other.key() != plan.key);
        if is_pruned || is_closed || self.slice.spent.contains(&plan.key) {
            Verdict::Finished
        } else if plan.work.is_err() && has_planned() {
            // The rule's failure today is no dead letter, as the event has what the rule planned for it earlier.
            Verdict::Blocked
        } else if was_withdrawn {
            Verdict::Replaced
        } else {
            Verdict::Added
        }
    }

    /// The chosen action that the plan corrects. The plan has another key if, for one, the rule's version was raised.
    fn predecessor(&self, plan: &Plan) -> Option<&'a Action> {
        let is_predecessor = |old: &&Action| {
            let is_letter = old.key() == plan.failure_key;
            let is_same_rule = old.origin.rule.name == plan.rule.name;
            // Format 1 did not store items, so an upgraded action goes with its rule's only plan.
            let is_only_plan = || old.origin.item.is_empty() && self.plans_of(old).count() == 1;
            let is_same_item =
                old.origin.item == plan.item || plan.work.is_err() || is_only_plan() || Guard::Pruned.is_off();
            (self.is_idle(old) || self.is_to_redo(old))
                && (old.key() == plan.key || is_letter || (is_same_rule && is_same_item))
        };
        self.chosen.iter().copied().filter(is_predecessor).max_by_key(|old| old.key() == plan.key)
    }

    /// Gives a new plan what people and the provider have said about the one before it.
    fn inherit(&self, action: &mut Action, predecessor: Option<&Action>, verdict: Verdict) {
        action.tally.redone = u32::from(verdict == Verdict::Redone);
        let Some((old, task)) = predecessor.zip(action.task.as_mut()) else { return };
        let is_planned = !matches!(old.state, State::Unplanned(_));
        let is_released = is_planned && old.task.as_ref().is_some_and(|task| task.hold_after.is_none());
        if is_released || self.is_to_redo(old) {
            task.hold_after = None;
        }
        if let Some((old, new)) = old.position().zip(task.position.as_mut()).filter(|(old, new)| old.is_level_with(new))
        {
            new.tiebreak = if old.tiebreak == Tiebreak::Read { Tiebreak::Unread } else { old.tiebreak };
        }
    }

    /// What the action's rule asks for now.
    fn plans_of(&self, action: &Action) -> impl Iterator<Item = &Plan> {
        self.offer.plans.iter().filter(|plan| plan.rule.name == action.origin.rule.name)
    }

    fn listed(&self) -> impl Iterator<Item = &'a Action> + use<'a> {
        let slice = self.slice;
        self.receipt.into_iter().flat_map(|receipt| &receipt.actions).filter_map(|key| slice.actions.get(key))
    }

    fn earlier(&self, key: EffectKey) -> Option<Verdict> {
        self.slice.verdicts.get(&(self.replay.id, key)).copied()
    }

    /// An action that went stale or was cancelled during this replay still counts as unfinished. Whether the replay's other
    /// event had its effect before this one came depends only on the size of a page.
    fn is_unfinished(&self, action: &Action) -> bool {
        let is_by_other_event = action.status() == Status::Stale || is_cancelled(action);
        action.ending().is_none_or(|ending| is_by_other_event && ending.at >= self.replay.began_at)
    }

    /// Whether it is unfinished, not running, and certainly not done, so that a new plan may take its place.
    fn is_idle(&self, action: &Action) -> bool {
        self.is_unfinished(action) && action.status() != Status::Running && !action.is_in_doubt()
    }

    fn is_to_redo(&self, action: &Action) -> bool {
        let asked = self.replay.redo.get(&action.key());
        matches!(action.status(), Status::Done | Status::Dismissed)
            && asked.is_some_and(|version| version.is_none_or(|version| version == action.tally.version))
    }
}
