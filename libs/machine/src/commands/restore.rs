//! A ledger that was restored has forgotten attempts and decisions. The stream has not, because each was published as a
//! **mark**: a summary of the action just after it. An action counts its marks, so the one with the highest number stands,
//! in whatever order they are read back.
//!
//! The marks are read twice: before the ledger reads its lost events again, and after. Nothing is attempted meanwhile.

use std::time::Duration;

use envelope::{EffectKey, EventKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::attempt::cancel;
use crate::{
    Action, Answer, Command, Effect, Ending, Guarantee, Guard, Needs, Policy, Reason, Refusal, Slice, Status, Tally,
    order::Tiebreak,
    policy::Doubt,
    resource::QuietPeriod,
    state::{Cancellation, Pending, Running, State},
};

/// An event can have been received a little before the newest that the ledger still knows, and been read after it.
const EARLIER: Duration = Duration::from_secs(60);

/// It has keys and IDs, and nothing else of an event. Streams keep it as JSON. Rename nothing in it, and give a new field
/// a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    action: EffectKey,
    event_key: EventKey,
    event_id: String,
    rule: String,
    item: String,
    tally: Tally,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Fate {
    /// Nothing has happened that would keep it from running.
    Waiting {
        doubt: Option<Doubt>,
        is_exempt_from_age: bool,
        has_won_tie: bool,
        #[serde(default)]
        awaits_nothing: bool,
    },
    /// An attempt is about to be made, or has ended in doubt.
    Unknown(Doubt),
    Dead,
    Finished {
        status: Status,
        in_doubt: bool,
        /// A person ended it, and not an attempt.
        is_decided: bool,
    },
    /// Whatever its event and the rules make of it is right.
    Unchanged,
}

/// What a recovery knows about attempts that left no mark.
#[derive(Clone, Copy, Debug, Default)]
pub struct Forgotten {
    /// The ledger was restored to about this time. Without it, there is no sign that the ledger has lost anything.
    pub since: Option<Timestamp>,
    /// The marks from before this time have left the stream.
    pub blind_until: Option<Timestamp>,
    /// A rule's version was raised at this time, so the events from before it were read again with other keys than at first.
    pub rekeyed_at: Option<Timestamp>,
}

impl Mark {
    pub(crate) fn of(action: &Action) -> Self {
        let fate = match &action.state {
            State::Running(Running { terms, doubt, started_at, .. }) => {
                let doubt = Doubt { since: doubt.map_or(*started_at, |doubt| doubt.since), terms: Some(*terms) };
                if terms.guarantee.is_repeatable() { Fate::waiting(action, Some(doubt)) } else { Fate::Unknown(doubt) }
            }
            State::Pending(_) | State::Tied { .. } | State::TooOld | State::Overdue { .. } => {
                Fate::waiting(action, action.state.doubt())
            }
            State::Unknown { doubt, .. } => Fate::Unknown(*doubt),
            State::Dead(_) => Fate::Dead,
            State::Unplanned(_) | State::Finished(Ending { status: Status::Withdrawn, .. }) => Fate::Unchanged,
            State::Finished(Ending { status, in_doubt, reason, .. }) => {
                let is_decided = *status == Status::Dismissed || matches!(reason, Some(Reason::Decided { .. }));
                Fate::Finished { status: *status, in_doubt: *in_doubt, is_decided }
            }
        };
        let origin = &action.origin;
        Self {
            action: origin.key,
            event_key: origin.event.key,
            event_id: origin.event.id.clone(),
            rule: origin.rule.name.clone(),
            item: origin.item.clone(),
            tally: action.tally.clone(),
            fate,
        }
    }

    pub(super) fn add_needs(&self, is_last_reading: bool, needs: &mut Needs) {
        needs.actions.push(self.action);
        needs.receipts.extend(is_last_reading.then_some(self.event_key));
        needs.event_ids.extend([*self.action, *self.event_key].map(|key| (key, self.event_id.as_str().into())));
    }
}

impl Fate {
    fn waiting(action: &Action, doubt: Option<Doubt>) -> Self {
        let is_exempt_from_age = action.tally.first_attempt_at.is_some()
            || action.task.as_ref().is_some_and(|task| task.hold_after.is_none());
        let has_won_tie = action.position().is_some_and(|position| position.tiebreak == Tiebreak::Chosen);
        let awaits_nothing = action.gate().is_none_or(|gate| gate.missing().is_none());
        Self::Waiting { doubt, is_exempt_from_age, has_won_tie, awaits_nothing }
    }

    fn may_have_happened(self) -> bool {
        match self {
            Self::Waiting { doubt, .. } => doubt.is_some(),
            Self::Unknown(_) => true,
            Self::Finished { status, in_doubt, .. } => in_doubt || status == Status::Done,
            Self::Dead | Self::Unchanged => false,
        }
    }
}

/// The action that gets a mark if the command succeeds. A transactional attempt is undone with its ledger, so it needs none.
/// One that can safely be repeated needs none before it is made.
pub(crate) fn to_mark(slice: &Slice, command: &Command, policy: &Policy) -> Option<EffectKey> {
    let is_marked = match command {
        Command::Lease(..) => !policy.terms.guarantee.is_repeatable(),
        Command::Report(key, ..) | Command::GiveBack(key, _) | Command::Expire(key) => {
            matches!(&slice.action(*key)?.state, State::Running(running) if !running.terms.is_transactional())
        }
        Command::Decide(..) | Command::Found(_, Ok(true)) => true,
        _ => false,
    };
    command.action().filter(|_| is_marked && !Guard::Marks.is_off())
}

/// `Refusal::Repeat` says that the ledger had not forgotten the mark.
pub(crate) fn recall(
    slice: &mut Slice,
    mark: &Mark,
    is_last_reading: bool,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let (key, mut fate) = (mark.action, mark.fate);
    // A transactional effect's write was lost with the ledger, so it has to be made again.
    if policy.terms.is_transactional() && matches!(fate, Fate::Finished { is_decided: false, .. }) {
        fate = Fate::Unchanged;
    }
    let Some(action) = slice.actions.get(&key) else {
        return match (is_last_reading, slice.spent.contains(&key)) {
            (true, _) => Ok(recall_without_action(slice, mark, fate, policy, now)),
            (false, true) => Err(Refusal::Repeat),
            (false, false) => Ok(Answer::NotYet),
        };
    };
    if mark.tally.marks <= action.tally.marks {
        return Err(Refusal::Repeat);
    }
    // A replay that has yet to be read again may give the action a new plan.
    if !is_last_reading && action.task.is_none() && !matches!(fate, Fate::Finished { .. }) {
        return Ok(Answer::NotYet);
    }
    meet(slice, key, fate, policy, now);
    let tally = &mut slice.edit(key).tally;
    *tally = Tally { version: mark.tally.version.max(tally.version), ..mark.tally.clone() };
    Ok(Answer::Accepted)
}

/// The action's event has left the stream, or the rules have changed and now give it another key.
fn recall_without_action(slice: &mut Slice, mark: &Mark, fate: Fate, policy: &Policy, now: Timestamp) -> Answer {
    if !fate.may_have_happened() && !matches!(fate, Fate::Finished { .. }) {
        return Answer::NotYet;
    }
    if slice.spent.insert(mark.action) {
        slice.changes.spent.insert(mark.action);
    }
    let is_successor = |action: &&Action| {
        (&action.origin.rule.name, &action.origin.item) == (&mark.rule, &mark.item)
            && (action.tally.marks == 0 || !action.is_in_doubt())
    };
    let listed = slice.receipts.get(&mark.event_key).into_iter().flat_map(|receipt| &receipt.actions);
    let successors = listed.filter_map(|key| slice.actions.get(key)).filter(is_successor);
    for key in Vec::from_iter(successors.map(Action::key)) {
        // The destination does not know the new idempotency key.
        let fate = match fate {
            Fate::Waiting { doubt: Some(doubt), .. } => Fate::Unknown(doubt),
            fate => fate,
        };
        meet(slice, key, fate, policy, now);
    }
    Answer::Accepted
}

fn meet(slice: &mut Slice, key: EffectKey, fate: Fate, policy: &Policy, now: Timestamp) {
    let action = &slice.actions[&key];
    let cancelled = cancellation(action).filter(|_| fate != Fate::Unchanged);
    match (fate, &action.state) {
        (_, State::Finished(ending)) => {
            let status = match fate {
                Fate::Finished { status: Status::Done, .. } => Status::Done,
                Fate::Finished { status: Status::Dismissed, .. } if ending.status == Status::Withdrawn => {
                    Status::Dismissed
                }
                // The key of a withdrawn action is free, and this one's must not be.
                _ if ending.status == Status::Withdrawn && fate.may_have_happened() => Status::Dismissed,
                _ => ending.status,
            };
            let in_doubt = match fate {
                Fate::Finished { status: Status::Done, in_doubt, .. } => in_doubt,
                _ => ending.in_doubt || (status != Status::Done && fate.may_have_happened()),
            };
            let reason = if status == ending.status { ending.reason.clone() } else { Some(Reason::Restored) };
            slice.enter(key, State::Finished(Ending { status, in_doubt, reason, ..ending.clone() }));
        }
        (Fate::Finished { status, in_doubt, is_decided }, _) => {
            let decided = || Reason::Decided { actor: "a person".into(), note: "read back after a restore".into() };
            let reason = if is_decided { decided() } else { Reason::Restored };
            slice.finish(key, status, reason.clone(), now);
            let ending = Ending { status, at: now, reason: Some(reason), in_doubt, effect: Effect::default() };
            slice.enter(key, State::Finished(ending));
        }
        (Fate::Unchanged, _) | (_, State::Unplanned(_)) => {}
        (Fate::Dead, _) => slice.enter(key, State::Dead(Reason::Restored)),
        (Fate::Unknown(doubt), _) => {
            note_doubt(slice, key, policy, now);
            slice.enter(key, State::unknown(Reason::Forgotten, doubt, now));
        }
        (Fate::Waiting { doubt, is_exempt_from_age, has_won_tie, awaits_nothing }, state) => {
            let due_at = if let State::Pending(pending) = state { pending.due_at } else { now };
            if let Some(task) = slice.edit(key).task.as_mut().filter(|_| is_exempt_from_age) {
                task.hold_after = None;
            }
            if has_won_tie {
                slice.break_tie(key, Tiebreak::Chosen);
            }
            if awaits_nothing {
                super::prepare::stop_waiting(slice, key, now);
            }
            if doubt.is_some() {
                note_doubt(slice, key, policy, now);
            }
            slice.enter(key, State::pending(due_at, None, doubt));
        }
    }
    cancel(slice, key, cancelled, now);
}

/// An import or erasure that waits for the end of the action's attempt.
fn cancellation(action: &Action) -> Option<Cancellation> {
    if let State::Running(running) = &action.state { running.cancelled } else { None }
}

/// Notes on the action's resource that its state may be at the destination, or on its way there.
fn note_doubt(slice: &mut Slice, key: EffectKey, policy: &Policy, now: Timestamp) {
    let action = &slice.actions[&key];
    let Some((resource, position)) = action.origin.resource.zip(action.position().cloned()) else { return };
    let of = (policy.terms.guarantee != Guarantee::UPSERT).then(|| action.attempt_key());
    let resource = slice.edit_resource(resource);
    resource.doubt(&position, &Vec::from_iter(position.parts.keys().cloned()));
    resource.quiet_period = Some(QuietPeriod { until: now + policy.settle_time, of });
}

/// Puts an unfinished action in doubt if it may have had an attempt that left no mark. If it cannot have had one, an event that cancels it now takes effect.
pub(crate) fn doubt(
    slice: &mut Slice,
    key: EffectKey,
    forgotten: Forgotten,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let answer = put_in_doubt(slice, key, forgotten, policy, now);
    let is_unverified = std::mem::take(&mut slice.is_unverified);
    let is_withdrawn = super::signal::withdraw_if_cancelled(slice, key, now);
    slice.is_unverified = is_unverified;
    if is_withdrawn { Ok(Answer::Accepted) } else { answer }
}

pub(super) fn put_in_doubt(
    slice: &mut Slice,
    key: EffectKey,
    forgotten: Forgotten,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let (action, guarantee) = (slice.find(key)?, policy.terms.guarantee);
    let is_blind = forgotten.blind_until.is_some_and(|until| action.received_at().is_some_and(|at| at < until));
    // Under the old version, its event may have been just another of an action that is done.
    let is_rekeyed = action.origin.has_business_key
        && action.tally.marks == 0
        && forgotten
            .since
            .zip(forgotten.rekeyed_at)
            .zip(action.received_at())
            .is_some_and(|((since, until), at)| (since - EARLIER..until).contains(&at));
    let since = forgotten.since.map(|since| since.max(action.origin.created_at).min(now));
    let doubt = since.map(|since| Doubt { since, terms: Some(policy.terms) });
    let earliest =
        |new: Doubt| action.state.doubt().map_or(new, |old| Doubt { since: old.since.min(new.since), ..old });
    // Its signals have been read again too, so what is missing now was missing before.
    let has_passed_gate = action.gate().is_none_or(|gate| gate.missing().is_none() && gate.opens_at <= now);
    let state = match (&action.state, doubt.map(earliest)) {
        _ if policy.terms.is_transactional() => return Err(Refusal::NotDue),
        (State::Unknown { .. } | State::Unplanned(_) | State::Finished(_), _) => return Err(Refusal::NotDue),
        (_, Some(doubt)) if is_rekeyed || (is_blind && guarantee != Guarantee::UPSERT) => {
            State::unknown(Reason::Forgotten, doubt, now)
        }
        // The commit that said "sending" may be all that a failover has lost.
        (State::Running(running), _) => State::Running(Running { is_sending: true, ..running.clone() }),
        (State::Pending(pending), Some(doubt))
            if guarantee.is_repeatable() && pending.due_at <= now && has_passed_gate =>
        {
            State::Pending(Pending { doubt: Some(doubt), ..pending.clone() })
        }
        (State::Tied { reason, read_at, due_at, .. }, Some(doubt)) if guarantee.is_repeatable() => {
            State::Tied { reason: reason.clone(), read_at: *read_at, due_at: *due_at, doubt: Some(doubt) }
        }
        // It was young enough to be attempted in the time that the ledger has lost.
        (State::TooOld, Some(doubt)) if guarantee.is_repeatable() && !action.is_too_old(doubt.since) => {
            State::unknown(Reason::Forgotten, doubt, now)
        }
        _ => return Err(Refusal::NotDue),
    };
    let cancelled = cancellation(action).filter(|_| state.status() != Status::Running);
    slice.enter(key, state);
    cancel(slice, key, cancelled, now);
    Ok(Answer::Accepted)
}
