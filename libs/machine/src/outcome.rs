use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a destination outside the ledger's database makes safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guarantee {
    /// Sending again gives the same one result: a key that the destination remembers for `window`, or without a
    /// window an upsert.
    Repeatable { window: Option<Duration> },
    /// An attempt that may have arrived is never repeated.
    Unrepeatable,
    /// The same, but the effect itself marks its point of no return, so that a crash before it is a plain retry.
    UnrepeatableOnceMarked,
}

impl Guarantee {
    /// For a destination with idempotency keys. Most keep them for 24 hours.
    pub const KEYED: Self = Self::Repeatable { window: Some(Duration::from_secs(23 * 3600)) };
    pub const UPSERT: Self = Self::Repeatable { window: None };

    pub fn is_repeatable(self) -> bool {
        matches!(self, Self::Repeatable { .. })
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Repeatable { window: Some(_) } => "keyed",
            Self::Repeatable { window: None } => "upsert",
            Self::Unrepeatable | Self::UnrepeatableOnceMarked => "unrepeatable",
        }
    }
}

/// How an attempt ended. Its text goes into the ledger for a person to read.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done(Done),
    /// Certainly not done, and worth trying again, no sooner than `after`.
    Retry {
        reason: String,
        after: Option<Duration>,
    },
    /// Certainly not done, and it never will be.
    Rejected(String),
    /// It may or may not have happened, and it may still be on its way.
    Unknown(String),
    /// It may or may not have happened, but the destination has answered, so it cannot happen later.
    Inconclusive(String),
    /// Certainly not done, and the trouble is the destination's, not this action's. The reason is also logged, so it
    /// must not hold anything from an event.
    Pause {
        reason: String,
        after: Option<Duration>,
    },
    /// The same, where the trouble may be only that of the action's lane, such as one tenant's credentials.
    PauseLane {
        reason: String,
        after: Option<Duration>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Done {
    /// The destination's ID for the result.
    pub id: Option<String>,
    /// The destination's state before and after, where it is known.
    pub change: Option<(Value, Value)>,
    /// Something about the result that a person should know.
    pub note: Option<String>,
    /// What the rule's `result.*` takes from the destination's answer, for the rules that follow this one.
    pub result: Option<Box<serde_json::Map<String, Value>>>,
}

impl Outcome {
    pub fn done() -> Self {
        Self::Done(Done::default())
    }

    pub fn done_as(id: impl ToString) -> Self {
        Self::Done(Done { id: Some(id.to_string()), ..Done::default() })
    }

    pub fn retry(reason: impl ToString) -> Self {
        Self::Retry { reason: reason.to_string(), after: None }
    }

    pub fn pause(reason: impl ToString) -> Self {
        Self::Pause { reason: reason.to_string(), after: None }
    }

    /// What can be said of an attempt that gave no answer.
    pub fn of_silence(is_sending: bool, cause: &str) -> Self {
        match is_sending {
            true => Self::Unknown(format!("{cause} after sending had begun")),
            false => Self::retry(format_args!("{cause} before anything was sent")),
        }
    }

    /// The same outcome for each action of a call that failed as a whole.
    pub fn for_all<T>(self, attempts: &[T]) -> Vec<Self> {
        vec![self; attempts.len()]
    }

    pub fn word(&self) -> &'static str {
        match self {
            Self::Done(_) => "done",
            Self::Retry { .. } => "retry",
            Self::Rejected(_) => "rejected",
            Self::Unknown(_) | Self::Inconclusive(_) => "unknown",
            Self::Pause { .. } | Self::PauseLane { .. } => "pause",
        }
    }

    /// The reason, or for a success the destination's ID.
    pub fn detail(&self) -> Option<&str> {
        match self {
            Self::Done(done) => done.id.as_deref(),
            Self::Retry { reason, .. }
            | Self::Rejected(reason)
            | Self::Unknown(reason)
            | Self::Inconclusive(reason)
            | Self::Pause { reason, .. }
            | Self::PauseLane { reason, .. } => Some(reason),
        }
    }
}
