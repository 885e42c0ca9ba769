use std::{num::NonZeroU32, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use config::{Rate, Section};
use jiff::Timestamp;
use ledger::effect::{Guarantee, Policy};

use crate::{Remote, runtime::lookup};

const HOUR: Duration = Duration::from_secs(3600);

/// How an effect retries.
#[derive(Clone, Copy)]
pub(crate) struct Retries {
    pub policy: Policy,
    pub first_delay: Duration,
}

impl Retries {
    pub fn read(section: &Section, mut guarantee: Guarantee) -> Self {
        let window = section.optional("dedupe_window");
        if let Guarantee::Repeatable { window: Some(default) } = &mut guarantee {
            *default = window.unwrap_or(*default);
        } else if window.is_some() {
            section.fault("dedupe_window", "this destination does not deduplicate by key", "remove it");
        }
        Self {
            policy: Policy { guarantee, retry_for: section.optional("retry_for").unwrap_or(72 * HOUR) },
            first_delay: section.optional("retry_delay").unwrap_or(Duration::from_secs(1)),
        }
    }

    /// The wait after `failures` earlier failures: it doubles up to `cap`, and jitter adds up to as much again.
    pub fn delay(&self, failures: u32, cap: Duration) -> Duration {
        let delays =
            ExponentialBuilder::new().with_min_delay(self.first_delay).with_max_delay(cap.max(self.first_delay));
        delays.with_jitter().without_max_times().build().nth(failures.min(32) as usize).unwrap_or(cap)
    }

    /// When to ask again about something that has been open `since` then: ever less often, down to hourly.
    pub fn recheck(&self, since: Timestamp, now: Timestamp) -> Timestamp {
        now + (now.duration_since(since).unsigned_abs() / 2).min(HOUR).max(self.first_delay)
    }

    pub fn backoff(&self, failures: u32) -> Duration {
        self.delay(failures, HOUR / 2)
    }
}

/// How one process calls a remote destination.
#[derive(Clone)]
pub(crate) struct Calls {
    pub concurrency: usize,
    pub batch: usize,
    pub rate: Option<Rate>,
    pub timeout: Duration,
    pub lease: Duration,
    /// How long after its timeout an attempt might still land.
    pub settle_time: Duration,
    pub lookup: Option<lookup::Settings>,
}

impl Calls {
    pub fn read<E: Remote>(section: &Section) -> Self {
        let lease = section.optional("lease").unwrap_or(Duration::from_secs(30));
        if lease < Duration::from_secs(1) {
            section.fault("lease", "a healthy worker could lose so short a lease", "write \"1s\" or more");
        }
        Self {
            concurrency: section.optional("concurrency").map_or(8, NonZeroU32::get) as usize,
            batch: E::BATCH.max(1),
            rate: section.optional("rate").or(E::INTERVAL.map(|interval| Rate { interval })),
            timeout: section.optional("timeout").unwrap_or(E::TIMEOUT),
            settle_time: section.optional("settle_time").unwrap_or(HOUR / 12),
            lookup: lookup::Settings::read(section),
            lease,
        }
    }
}
