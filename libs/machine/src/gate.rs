//! What has to happen before an action may be attempted, and what would cancel it.
//!
//! An action with a **gate** can be in any unfinished state, but while it is pending it is not due. It is instead prepared at
//! the time that its gate gives, which removes the gate. Ledgers store all of this as JSON, so rename nothing in it, and give
//! a new field a default.

use std::time::Duration;

use envelope::SignalKey;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Reason, Text};

/// What a rule's `wait_for`, `fetch` and `cancel_on` ask of one action.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// Each with its name, and how long it is waited for.
    pub awaited: Vec<(String, SignalKey, Duration)>,
    pub fetches: bool,
    pub cancelled_by: Option<SignalKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gate {
    pub awaited: Vec<Awaited>,
    pub fetches: bool,
    /// When its delay ends and all that it awaits had arrived.
    pub opens_at: Timestamp,
    /// When the lease of whoever prepares it ends, or a failed fetch is tried again.
    pub retry_at: Option<Timestamp>,
    /// When fetches began to fail, and how many have.
    pub failures: Option<(Timestamp, u32)>,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Awaited {
    pub name: String,
    pub signal: SignalKey,
    /// When a person is asked. Nothing once it has come, or a person has said to go on without it.
    pub until: Option<Timestamp>,
}

/// What cancels an action.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trigger {
    pub signal: SignalKey,
    /// When the newest event that asks for the action occurred. Only an event from then on cancels it.
    pub wanted_at: Timestamp,
    pub heard: Option<Heard>,
}

/// The newest event that has given a signal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Heard {
    pub(crate) occurred_at: Timestamp,
    pub(crate) event_id: String,
    pub(crate) received_at: Timestamp,
}

impl Gate {
    /// The time of waiting counts from `now`, or from `opens_at` if that is later.
    pub fn new(conditions: &Conditions, opens_at: Timestamp, now: Timestamp) -> Self {
        let awaited = |(name, signal, time): &(String, SignalKey, Duration)| Awaited {
            name: name.clone(),
            signal: *signal,
            until: Some(opens_at.max(now).saturating_add(*time).unwrap_or(Timestamp::MAX)),
        };
        let (awaited, fetches) = (conditions.awaited.iter().map(awaited).collect(), conditions.fetches);
        let mut gate = Self { awaited, fetches, opens_at, retry_at: None, failures: None, reason: Reason::Preparing };
        gate.explain(now);
        gate
    }

    /// Whether the action's input is yet to be made.
    pub fn needs_input(&self) -> bool {
        self.fetches || !self.awaited.is_empty()
    }

    /// The names of what has not come, and when the first of those is overdue.
    pub fn missing(&self) -> Option<(Text, Timestamp)> {
        let missing = self.awaited.iter().filter(|awaited| awaited.until.is_some());
        let until = missing.clone().filter_map(|awaited| awaited.until).min()?;
        Some((Vec::from_iter(missing.map(|awaited| format!("`{}`", awaited.name))).join(" and ").into(), until))
    }

    pub fn prepare_at(&self) -> Timestamp {
        self.missing().map_or(self.opens_at.max(self.retry_at.unwrap_or(Timestamp::MIN)), |(_, until)| until)
    }

    /// Stops waiting for the signal, or without one for any.
    pub fn stop_waiting(&mut self, signal: Option<SignalKey>, now: Timestamp) {
        let is_meant = |awaited: &&mut Awaited| signal.is_none_or(|signal| signal == awaited.signal);
        self.awaited.iter_mut().filter(is_meant).for_each(|awaited| awaited.until = None);
        self.explain(now);
    }

    fn explain(&mut self, now: Timestamp) {
        self.reason = match self.missing() {
            Some((names, until)) => Reason::Awaiting { names, until },
            None if self.opens_at > now => Reason::Delayed { until: self.opens_at },
            None => Reason::Preparing,
        };
    }
}

impl Trigger {
    /// The event that cancels the action, if one has come.
    pub fn pulled_by(&self) -> Option<&Heard> {
        self.heard.as_ref().filter(|heard| heard.occurred_at >= self.wanted_at)
    }
}
