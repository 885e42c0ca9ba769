//! What a ledger keeps about a resource: the state that was applied, and never one that is only wanted. An action that
//! did not run therefore leaves no trace here.

use std::collections::BTreeMap;

use envelope::{EffectKey, SubjectKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Action, Position, Role, Stage, order::Tiebreak};

/// Ledgers store this as JSON. Rename nothing in it, and give a new field a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resource {
    /// By part: a CRM record's fields, or one unnamed part for the whole.
    pub(crate) applied: BTreeMap<String, Applied>,
    /// Rises whenever a state is offered, chosen or applied. A read from the provider counts only if it has not risen.
    pub(crate) version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quiet_period: Option<QuietPeriod>,
    /// The last subject for whom the ledger has noted this resource, so that it need not note it each time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<SubjectKey>,
}

/// An attempt that got no answer may still land, after a newer one, and leave the older state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct QuietPeriod {
    pub until: Timestamp,
    /// That attempt's key, if the resource's other actions have to wait. An upsert does not wait; it is made twice.
    pub of: Option<EffectKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub action: EffectKey,
    pub event_id: String,
    /// The rule's name and version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<(String, u32)>,
    pub position: i64,
    pub stage: Stage,
    /// A hash of the part's state.
    pub state: u64,
    /// The value itself, if it is kept. It is a list of one, since a null in an `Option` would be read back as none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub value: Vec<Value>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub terminal: bool,
    /// The highest position of a restoring event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<i64>,
    /// The highest position among the states that gave way to this terminal one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overruled: Option<i64>,
    /// The position of a terminal state whose attempt ended in doubt, and so may have overwritten this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub perhaps_terminated: Option<i64>,
    /// The state was read from the provider, so it may not be that of its event.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_read: bool,
    /// All that is known is that no newer state was applied. See [`crate::format_1`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bound: bool,
}

impl Resource {
    /// Notes that the action's state for `part` is at the destination. `restored` is the highest position of a restoring
    /// event, applied or not.
    pub(crate) fn apply(&mut self, action: &Action, position: &Position, part: &str, restored: Option<i64>) {
        let Some(&state) = position.parts.get(part) else { return };
        let (before, terminal) = (self.applied.get(part), position.is_terminal());
        let overruled = before.and_then(|old| if old.terminal { old.overruled } else { Some(old.position) });
        // A state that was chosen to follow a terminal one stands for all that gave way to that.
        let stands_for = overruled.filter(|_| !terminal && before.is_some_and(|old| old.terminal));
        let applied = Applied {
            action: action.key(),
            event_id: position.event_id.clone(),
            rule: Some((action.origin.rule.name.clone(), action.origin.rule.version)),
            position: position.number.max(stands_for.unwrap_or(i64::MIN)),
            stage: position.stage,
            state,
            value: Vec::from_iter(position.values.get(part).cloned()),
            terminal,
            restored,
            overruled: overruled.filter(|_| terminal),
            perhaps_terminated: None,
            is_read: position.tiebreak == Tiebreak::Read,
            is_bound: false,
        };
        self.applied.insert(part.to_owned(), applied);
        self.version += 1;
    }

    /// Notes that an attempt to write these parts may have had its effect. Only a terminal state needs this: any other
    /// is newer than what was applied, and whatever beats it is written anyway.
    pub(crate) fn doubt(&mut self, position: &Position, parts: &[String]) {
        for (_, applied) in self.applied.iter_mut().filter(|(part, _)| position.is_terminal() && parts.contains(part)) {
            applied.perhaps_terminated = applied.perhaps_terminated.max(Some(position.number));
        }
    }

    /// Keeps what later events need to know of a wanted state that will never be applied, as another has beaten it.
    pub(crate) fn remember(&mut self, position: &Position) {
        for (_, applied) in self.applied.iter_mut().filter(|(part, _)| position.parts.contains_key(*part)) {
            if position.role == Role::Restoring {
                applied.restored = applied.restored.max(Some(position.number));
            }
            if applied.terminal && !position.is_terminal() {
                applied.overruled = applied.overruled.max(Some(position.number));
            }
        }
    }
}
