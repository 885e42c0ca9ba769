//! Events that actions wait for, or are cancelled by. The ledger keeps the newest event of each **signal**, and the actions that
//! listen for it. So it makes no difference which of the two comes first.

use std::sync::Arc;

use envelope::{EffectKey, SignalKey, SubjectKey};
use jiff::Timestamp;

use crate::{Heard, Offer, Reason, Slice, Status, state::State};

/// A signal that an event gives.
#[derive(Clone, Debug)]
pub struct Signal {
    pub key: SignalKey,
    /// The rule that listens for it.
    pub rule: String,
    /// The event's body, if an action may need it. The machine only passes it on.
    pub body: Option<Arc<str>>,
}

/// What the ledger has for one signal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listeners {
    pub heard: Option<Heard>,
    /// It may include actions that no longer listen.
    pub actions: Vec<EffectKey>,
}

/// What is stored with a signal's newest event.
#[derive(Clone, Debug)]
pub struct Note {
    pub subject: Option<SubjectKey>,
    pub body: Option<Arc<str>>,
}

pub(super) fn give(slice: &mut Slice, offer: &Offer, now: Timestamp) {
    let (event, event_id) = (&offer.event, offer.event.unique_id().replace('\0', "\u{fffd}"));
    let heard = Heard { occurred_at: event.began_at(), event_id, received_at: event.received() };
    for Signal { key, body, .. } in &offer.signals {
        let known = slice.signals.entry(*key).or_default();
        if known.heard.as_ref().is_some_and(|newest| *newest > heard) {
            continue;
        }
        known.heard = Some(heard.clone());
        slice.changes.signals.insert(*key, Note { subject: event.subject(), body: body.clone() });
        for action in known.actions.clone() {
            tell(slice, action, *key, &heard, now);
            withdraw_if_cancelled(slice, action, now);
        }
    }
}

/// Has a newly planned action listen for its signals, and tells it of those that have been given.
pub(super) fn listen(slice: &mut Slice, key: EffectKey, now: Timestamp) {
    let Some(task) = &slice.actions[&key].task else { return };
    let awaited = task.gate.iter().flat_map(|gate| &gate.awaited).map(|awaited| awaited.signal);
    for signal in Vec::from_iter(awaited.chain(task.trigger.as_ref().map(|trigger| trigger.signal))) {
        let known = slice.signals.entry(signal).or_default();
        known.actions.push(key);
        slice.changes.listeners.insert((signal, key));
        if let Some(heard) = known.heard.clone() {
            tell(slice, key, signal, &heard, now);
        }
    }
    withdraw_if_cancelled(slice, key, now);
}

/// Another event asks for an action that exists. If it is newer, an event between the two no longer cancels the action, just
/// as it would not if that had come first.
pub(super) fn want_again(slice: &mut Slice, key: EffectKey, at: Timestamp) {
    let trigger = slice.actions.get(&key).and_then(|action| action.task.as_ref()?.trigger.as_ref());
    if trigger.is_some_and(|trigger| trigger.wanted_at < at) {
        slice.edit(key).task.iter_mut().flat_map(|task| &mut task.trigger).for_each(|trigger| trigger.wanted_at = at);
    }
}

fn tell(slice: &mut Slice, key: EffectKey, signal: SignalKey, heard: &Heard, now: Timestamp) {
    let Some(mut task) = slice.actions.get(&key).and_then(|action| action.task.clone()) else { return };
    if let Some(trigger) = task.trigger.as_mut().filter(|trigger| trigger.signal == signal) {
        trigger.heard = Some(heard.clone());
    }
    if let Some(gate) = &mut task.gate
        && gate.awaited.iter().any(|awaited| awaited.signal == signal && awaited.until.is_some())
    {
        gate.opens_at = gate.opens_at.max(heard.received_at.min(now));
        gate.stop_waiting(Some(signal), now);
    }
    if slice.actions[&key].task.as_ref() != Some(&task) {
        slice.edit(key).task = Some(task);
        // It was late, but it has come. If more is missing, the action is held again when it is prepared.
        if let State::Overdue { doubt, .. } = slice.actions[&key].state {
            slice.enter(key, State::pending(now, None, doubt));
        }
    }
}

/// Gives whether it did. An action that may have happened goes on, and so does one that a person has had done again.
pub(crate) fn withdraw_if_cancelled(slice: &mut Slice, key: EffectKey, now: Timestamp) -> bool {
    let Some((action, task)) = slice.actions.get(&key).and_then(|action| Some((action, action.task.as_ref()?))) else {
        return false;
    };
    let Some(heard) = task.trigger.as_ref().and_then(|trigger| trigger.pulled_by()) else { return false };
    // A restored ledger does not know yet whether the action was attempted, unless the event came before it fell due.
    let was_in_time = task.gate.as_ref().is_some_and(|gate| heard.received_at <= gate.opens_at);
    let may_have_happened = action.is_in_doubt() || action.is_sending() || (slice.is_unverified && !was_in_time);
    if may_have_happened || action.tally.has_redo {
        return false;
    }
    let reason = Reason::Cancelled { event: (&heard.event_id).into() };
    slice.finish(key, Status::Withdrawn, reason, now);
    true
}
