//! The settings of an effect that the machine goes by.

use std::{collections::BTreeSet, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use envelope::Key;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Guarantee;

const HOUR: Duration = Duration::from_secs(3600);

/// Decisions, imports and erasures read none of this, so admin gives them the default.
#[derive(Clone, Debug)]
pub struct Policy {
    pub terms: Terms,
    /// The wait after the first failure.
    pub retry_delay: Duration,
    /// How long after the first attempt a failing action is given up.
    pub retry_for: Duration,
    /// How long a worker has an action to itself, unless it renews the lease.
    pub lease: Duration,
    /// How long after its end an attempt that got no answer might still land.
    pub settle_time: Duration,
    /// How long an unknown outcome is looked up.
    pub lookup_for: Duration,
    /// How long the ledger remembers an event.
    pub history: Duration,
    /// The revisions of the effect's rules as they are now.
    pub revisions: BTreeSet<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            terms: Terms { guarantee: Guarantee::Unrepeatable, destination: Key::nil() },
            retry_delay: Duration::from_secs(1),
            retry_for: 72 * HOUR,
            lease: Duration::from_secs(30),
            settle_time: HOUR / 12,
            lookup_for: HOUR,
            history: 120 * 24 * HOUR,
            revisions: BTreeSet::new(),
        }
    }
}

impl Policy {
    /// The wait after `failures` earlier failures. It doubles up to `cap`, and jitter adds up to as much again.
    pub fn delay(&self, failures: u32, cap: Duration, jitter_seed: u64) -> Duration {
        let delays = ExponentialBuilder::new()
            .with_min_delay(self.retry_delay)
            .with_max_delay(cap.max(self.retry_delay))
            .with_jitter()
            .with_jitter_seed(jitter_seed);
        delays.without_max_times().build().nth(failures.min(32) as usize).unwrap_or(cap)
    }

    /// When to ask again about something that has been open `since` then: ever less often, down to hourly.
    pub(crate) fn next_question(&self, since: Timestamp, now: Timestamp) -> Timestamp {
        now + (now.duration_since(since).unsigned_abs() / 2).min(HOUR).max(self.retry_delay)
    }
}

/// Where an attempt goes, and what is safe there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub guarantee: Guarantee,
    /// A hash of whatever tells this destination from another.
    pub destination: Key,
}

impl Terms {
    /// A transactional effect has no destination but its ledger's own database.
    pub fn is_transactional(&self) -> bool {
        self.destination.is_nil()
    }
}

/// An attempt may have had its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Doubt {
    /// When the first such attempt began.
    pub since: Timestamp,
    /// The terms of the last such attempt. The effect may have been given others since. Format 1 did not record them,
    /// only that they allowed another attempt.
    pub terms: Option<Terms>,
}

impl Doubt {
    /// Whether an attempt under `terms` cannot make the effect happen a second time.
    pub fn allows(&self, terms: &Terms, now: Timestamp) -> bool {
        let then = self.terms.filter(|_| !crate::Guard::Terms.is_off()).unwrap_or(*terms);
        match (then.guarantee, terms.guarantee) {
            (Guarantee::UPSERT, Guarantee::UPSERT) => true,
            (Guarantee::Repeatable { window: Some(first) }, Guarantee::Repeatable { window: Some(second) }) => {
                then.destination == terms.destination && now < self.since + first.min(second)
            }
            _ => false,
        }
    }
}
