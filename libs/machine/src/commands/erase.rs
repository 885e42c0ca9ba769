//! Removing what is known of a person. Keys and positions stay, so that nothing repeats.

use envelope::{EffectKey, ResourceKey};
use jiff::Timestamp;

use crate::{
    Answer, Effect, Ending, Reason, Refusal, Slice, Status, Text,
    state::{Cancellation, Running, State},
};

/// What an erased action had done, which may have to be erased elsewhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Erased {
    pub may_have_arrived: bool,
    pub destination_id: Option<Text>,
}

pub(crate) fn action(slice: &mut Slice, key: EffectKey, now: Timestamp) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    let erased = Erased {
        may_have_arrived: action.status() == Status::Done || action.is_in_doubt() || action.is_sending(),
        destination_id: action.ending().and_then(|ending| ending.effect.destination_id.clone()),
    };
    match &action.state {
        State::Running(running) if running.is_sending => {
            slice.enter(key, State::Running(Running { cancelled: Some(Cancellation::Erased), ..running.clone() }));
            // The attempt must not leave its values on the resource when it succeeds.
            if let Some(position) = slice.edit(key).position_mut() {
                position.values.clear();
            }
        }
        _ => end(slice, key, now),
    }
    Ok(Answer::Erased(erased))
}

pub(super) fn end(slice: &mut Slice, key: EffectKey, now: Timestamp) {
    slice.changes.facts.retain(|fact| fact.action != key);
    let action = &slice.actions[&key];
    match action.ending() {
        None => slice.finish(key, Status::Dismissed, Reason::Erased, now),
        Some(ending) if action.has_text() => {
            let ending = Ending { reason: Some(Reason::Erased), effect: Effect::default(), ..ending.clone() };
            slice.enter(key, State::Finished(ending));
        }
        Some(_) => return,
    }
    slice.edit(key).origin.event.subject = None;
}

pub(crate) fn values(slice: &mut Slice, key: ResourceKey) -> Result<Answer, Refusal> {
    let resource = slice.edit_resource(key);
    resource.applied.values_mut().for_each(|applied| applied.value.clear());
    resource.subject = None;
    Ok(Answer::Accepted)
}
