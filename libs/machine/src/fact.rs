//! When an action tells other rules of its end.

use envelope::EffectKey;
use serde::{Deserialize, Serialize};

use crate::{Action, Reason, Status, Text};

/// Which of an action's ends some rule follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Followed {
    pub done: bool,
    pub dead: bool,
}

impl Followed {
    pub(crate) fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// An action is done or dead. The key and the status identify the fact, so telling it again does no harm.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    pub action: EffectKey,
    pub status: Status,
    pub reason: Option<Reason>,
    pub destination_id: Option<Text>,
    /// What the rule's `result.*` took from the destination's answer.
    pub result: serde_json::Map<String, serde_json::Value>,
}

impl Fact {
    /// The fact for the state that the action has just entered, if one is to be told.
    pub(crate) fn of(action: &mut Action) -> Option<Self> {
        let (status, reason) = (action.status(), action.reason().cloned());
        // If another system has done the work, it has also done what follows.
        let is_own_work = reason != Some(Reason::Imported);
        let followed = &mut action.task.as_mut()?.followed;
        let is_told = match status {
            Status::Done => followed.done && is_own_work,
            Status::Dead => std::mem::take(&mut followed.dead),
            _ => false,
        };
        let destination_id = || action.ending()?.effect.destination_id.clone();
        is_told.then(|| Self {
            action: action.key(),
            status,
            reason,
            destination_id: destination_id(),
            result: Default::default(),
        })
    }
}
