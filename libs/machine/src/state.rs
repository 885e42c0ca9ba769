//! The states of an action. Each variant has the data that it needs and no other, so that an impossible action, such as
//! a dead one that may have happened, cannot be built.

use envelope::LeaseId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Reason, Terms, Text, policy::Doubt};

/// A state as users see it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Pending,
    Running,
    Done,
    Stale,
    Unknown,
    Held,
    Dead,
    Dismissed,
    Withdrawn,
}

impl Status {
    pub const UNFINISHED: [Self; 5] = [Self::Pending, Self::Running, Self::Unknown, Self::Held, Self::Dead];

    pub fn word(self) -> &'static str {
        self.into()
    }

    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Stale | Self::Dismissed | Self::Withdrawn)
    }

    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Unknown | Self::Held | Self::Dead)
    }
}

/// Ledgers store this as JSON. Rename nothing in it, and give a new field a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Pending(Pending),
    Running(Running),
    /// Held, because nothing in the events says whether its state is the latest.
    Tied {
        reason: Reason,
        /// When to read the object from the provider.
        read_at: Option<Timestamp>,
        /// The time before which it must not run once the tie is broken.
        due_at: Timestamp,
        doubt: Option<Doubt>,
    },
    /// Held, because its event is older than `max_age`.
    TooOld,
    /// Held, because something that it waits for has not come in time.
    Overdue {
        reason: Reason,
        doubt: Option<Doubt>,
    },
    Unknown {
        reason: Reason,
        doubt: Doubt,
        /// When lookups began, and when the next is due.
        lookups_since: Option<Timestamp>,
        look_up_at: Option<Timestamp>,
    },
    Dead(Reason),
    /// Dead, because its rule failed on its event. There is nothing to attempt.
    Unplanned(Reason),
    Finished(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub due_at: Timestamp,
    pub reason: Option<Reason>,
    pub doubt: Option<Doubt>,
    /// Another action of its resource goes first. Until that changes, this one is not due at any time.
    pub behind: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Running {
    pub lease: LeaseId,
    pub started_at: Timestamp,
    pub lease_ends_at: Timestamp,
    pub terms: Terms,
    /// This attempt may have reached the destination.
    pub is_sending: bool,
    /// The parts of its resource that it writes.
    pub parts: Vec<String>,
    /// About earlier attempts.
    pub doubt: Option<Doubt>,
    /// This attempt could no longer be stopped, but there is to be no other.
    pub cancelled: Option<Cancellation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cancellation {
    Imported,
    Erased,
}

/// How an action finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// One of the finished ones.
    pub status: Status,
    pub at: Timestamp,
    pub reason: Option<Reason>,
    /// It was not confirmed, but an attempt may have had its effect.
    pub in_doubt: bool,
    pub effect: Effect,
}

/// What the destination said of a success.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Effect {
    pub destination_id: Option<Text>,
    /// Its state `before` and `after`, as JSON.
    pub change: Option<String>,
}

impl State {
    pub fn pending(due_at: Timestamp, reason: Option<Reason>, doubt: Option<Doubt>) -> Self {
        Self::Pending(Pending { due_at, reason, doubt, behind: None })
    }

    pub fn unknown(reason: Reason, doubt: Doubt, now: Timestamp) -> Self {
        Self::Unknown { reason, doubt, lookups_since: None, look_up_at: Some(now) }
    }

    pub fn status(&self) -> Status {
        match self {
            Self::Pending(_) => Status::Pending,
            Self::Running(_) => Status::Running,
            Self::Tied { .. } | Self::TooOld | Self::Overdue { .. } => Status::Held,
            Self::Unknown { .. } => Status::Unknown,
            Self::Dead(_) | Self::Unplanned(_) => Status::Dead,
            Self::Finished(ending) => ending.status,
        }
    }

    pub fn reason(&self) -> Option<&Reason> {
        match self {
            Self::Pending(pending) => pending.behind.as_ref().or(pending.reason.as_ref()),
            Self::Running(_) => None,
            Self::TooOld => Some(&Reason::TooOld),
            Self::Tied { reason, .. }
            | Self::Overdue { reason, .. }
            | Self::Unknown { reason, .. }
            | Self::Dead(reason)
            | Self::Unplanned(reason) => Some(reason),
            Self::Finished(ending) => ending.reason.as_ref(),
        }
    }

    pub fn doubt(&self) -> Option<Doubt> {
        match self {
            Self::Pending(Pending { doubt, .. })
            | Self::Running(Running { doubt, .. })
            | Self::Tied { doubt, .. }
            | Self::Overdue { doubt, .. } => *doubt,
            Self::Unknown { doubt, .. } => Some(*doubt),
            Self::TooOld | Self::Dead(_) | Self::Unplanned(_) | Self::Finished(_) => None,
        }
    }

    /// When the effect next has to do something about it: attempt it, end its lease, read the provider or look it up.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self {
            Self::Pending(pending) => pending.behind.is_none().then_some(pending.due_at),
            Self::Running(running) => Some(running.lease_ends_at),
            Self::Tied { read_at: at, .. } | Self::Unknown { look_up_at: at, .. } => *at,
            Self::TooOld | Self::Overdue { .. } | Self::Dead(_) | Self::Unplanned(_) | Self::Finished(_) => None,
        }
    }
}
