//! Takes an action through its gate. The effect first gathers what the action has waited for. It then fetches, plans the event
//! again with all of that, and reports the input, which every attempt will use.

use std::{sync::Arc, time::Duration};

use envelope::{EffectKey, Envelope, SignalKey};
use jiff::Timestamp;

use super::attempt::LONGEST_BACKOFF;
use crate::{Answer, Content, Policy, Reason, Refusal, Slice, Status, Text, Work, gate::Gate, state::State};

/// How long one process has the preparation to itself.
const LEASE: Duration = Duration::from_secs(45);

/// What the effect needs in order to make an action's input.
#[derive(Clone, Debug, PartialEq)]
pub struct Gathered {
    pub awaited: Vec<(String, SignalKey)>,
    /// The action's version. A preparation counts only while the action still has it.
    pub version: u32,
}

#[derive(Clone, Debug)]
pub enum Preparation {
    /// What the rule with this revision now makes of the event, or why it fails.
    Planned { event: Arc<Envelope>, revision: String, work: Result<Box<Work>, Text> },
    /// With what was awaited and fetched, the rule asks for nothing.
    Unwanted,
    /// A fetch has failed. If that may pass, `retry_after` is the least time to wait.
    NotFetched { detail: Text, retry_after: Option<Duration> },
}

/// `read_until` is the time up to which the ledger has read the whole stream.
pub(crate) fn gather(
    slice: &mut Slice,
    key: EffectKey,
    read_until: Timestamp,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    // The event that cancels it may be on the stream already.
    let reached = if action.is_cancellable() { read_until.min(now) } else { now };
    let (Some(gate), true) = (action.gate().cloned(), action.prepare_at().is_some_and(|at| at <= reached)) else {
        return Err(Refusal::NotDue);
    };
    if let Some((names, _)) = gate.missing() {
        slice.enter(key, State::Overdue { reason: Reason::NeverCame { names }, doubt: action.state.doubt() });
        return Ok(Answer::Accepted);
    }
    if !gate.needs_input() {
        set_gate(slice, key, None);
        return Ok(Answer::Accepted);
    }
    let awaited = gate.awaited.iter().map(|awaited| (awaited.name.clone(), awaited.signal)).collect();
    let version = action.tally.version;
    set_gate(slice, key, Some(Gate { retry_at: Some(now + LEASE), ..gate }));
    Ok(Answer::Gathered(Gathered { awaited, version }))
}

pub(crate) fn prepare(
    slice: &mut Slice,
    (key, version): (EffectKey, u32),
    preparation: Preparation,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    let is_current = action.prepare_at().is_some() && action.tally.version == version;
    let mut gate = action.gate().filter(|_| is_current).cloned().ok_or(Refusal::NotDue)?;
    gate.retry_at = None;
    // Only a restored ledger has an action that is in doubt before it is prepared.
    let doubt = action.state.doubt();
    let fail = |state: fn(Reason) -> State, reason| match doubt {
        Some(doubt) => State::unknown(Reason::FailedInDoubt { then: Box::new(reason) }, doubt, now),
        None => state(reason),
    };
    let state = match preparation {
        Preparation::Planned { event, revision, work: Ok(work) } => {
            let (mut action, Work { input, lane, resource, .. }) = (action.clone(), *work);
            let (resource, position) = resource.unzip();
            (action.origin.resource, action.origin.rule.revision) = (resource, revision);
            if let Some(task) = &mut action.task {
                (task.position, task.lane, task.size, task.gate) = (position, lane, input.len() as u32, None);
                task.ready_at = Some(gate.opens_at);
            }
            slice.admit(action, Content { input: Some(input), event });
            return Ok(Answer::Accepted);
        }
        Preparation::Planned { work: Err(detail), .. } => fail(State::Unplanned, Reason::PlanningFailed { detail }),
        Preparation::Unwanted if doubt.is_some() => fail(State::Dead, Reason::Unwanted),
        Preparation::Unwanted => {
            // The key of an action that was to be done again stays taken.
            let status = if action.tally.has_redo { Status::Dismissed } else { Status::Withdrawn };
            slice.finish(key, status, Reason::Unwanted, now);
            return Ok(Answer::Accepted);
        }
        Preparation::NotFetched { detail, retry_after } => {
            let (since, count) = gate.failures.take().unwrap_or((now, 0));
            let reason = Reason::FetchFailed { detail };
            if let Some(least) = retry_after.filter(|_| now < since + policy.retry_for) {
                let wait = policy.delay(count, LONGEST_BACKOFF, key.as_u64_pair().0 ^ u64::from(count)).max(least);
                let (retry_at, failures) = (Some(now + wait), Some((since, count + 1)));
                set_gate(slice, key, Some(Gate { retry_at, failures, reason, ..gate }));
                return Ok(Answer::Accepted);
            }
            fail(State::Dead, reason)
        }
    };
    set_gate(slice, key, Some(Gate { reason: Reason::Preparing, ..gate }));
    slice.enter(key, state);
    Ok(Answer::Accepted)
}

/// A person has said to go on without what is missing, or a mark shows that nothing was.
pub(super) fn stop_waiting(slice: &mut Slice, key: EffectKey, now: Timestamp) {
    let gate = slice.edit(key).task.as_mut().and_then(|task| task.gate.as_mut());
    gate.into_iter().filter(|gate| gate.missing().is_some()).for_each(|gate| gate.stop_waiting(None, now));
}

fn set_gate(slice: &mut Slice, key: EffectKey, gate: Option<Gate>) {
    if let Some(task) = &mut slice.edit(key).task {
        task.ready_at = task.gate.as_ref().map(|gate| gate.opens_at);
        task.gate = gate.map(Box::new);
    }
}
