use envelope::{EffectKey, Key};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Cause, Reason};

/// What an effect made of one event. An event that has a receipt is not planned again, except by a replay.
#[derive(Clone, Debug, PartialEq)]
pub struct Receipt {
    pub event: Cause,
    /// The version of the event that the effect has.
    pub fingerprint: Key,
    pub claimed_at: Timestamp,
    pub outcome: Reception,
    pub reason: Option<Reason>,
    /// Every action that the event has asked for, also in replays. One may belong to another event with the same key.
    pub actions: Vec<EffectKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reception {
    NoRule,
    Skipped,
    Planned,
    /// It asks for no action, but actions may wait for it or be cancelled by it.
    Signal,
    /// Each of its actions belongs to an earlier event.
    SameAction,
    /// A rule failed on it.
    Failed,
}
