//! Another system has done the work that has this key, so it must not be done here.

use envelope::EffectKey;
use jiff::Timestamp;

use crate::{
    Answer, Reason, Refusal, Slice, Status,
    state::{Cancellation, Running, State},
};

pub(crate) fn import(slice: &mut Slice, key: EffectKey, now: Timestamp) -> Result<Answer, Refusal> {
    let Some(action) = slice.actions.get(&key) else {
        if !slice.spent.insert(key) {
            return Err(Refusal::Repeat);
        }
        slice.changes.spent.insert(key);
        return Ok(Answer::Accepted);
    };
    match &action.state {
        State::Finished(ending) if ending.status != Status::Withdrawn => return Err(Refusal::Repeat),
        State::Running(running) if running.cancelled.is_some() => return Err(Refusal::Repeat),
        State::Running(running) if running.is_sending => {
            slice.enter(key, State::Running(Running { cancelled: Some(Cancellation::Imported), ..running.clone() }));
        }
        // A worker that has not begun to send finds that it has lost its lease.
        _ => slice.finish(key, Status::Done, Reason::Imported, now),
    }
    // An imported key is kept for good, even if it is made from an event's ID.
    slice.edit(key).origin.has_business_key = true;
    Ok(Answer::Accepted)
}

pub(super) fn end(slice: &mut Slice, key: EffectKey, now: Timestamp) {
    if !slice.actions[&key].status().is_finished() {
        slice.finish(key, Status::Done, Reason::Imported, now);
    }
}
