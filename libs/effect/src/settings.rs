//! The keys that every effect has, and those that every remote effect has.

use std::time::Duration;

use config::{Identity, Period, Rate, Section};
use machine::{Guarantee, Policy};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Remote, runtime::lookup};

#[derive(Default, Deserialize, JsonSchema)]
struct RetryKeys {
    /// The first wait after a failure.
    retry_delay: Option<Period>,
    /// After this, a failing action is a dead letter.
    retry_for: Option<Period>,
    /// How long after the first attempt the destination remembers an idempotency key.
    dedupe_window: Option<Period>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct CallKeys {
    /// Calls per time, for all processes together.
    rate: Option<Rate>,
    /// The limit for one attempt.
    timeout: Option<Period>,
    /// How long until the attempts of a worker that has died are closed.
    lease: Option<Period>,
    /// How long an attempt that got no answer might still land.
    settle_time: Option<Period>,
}

fn or(time: Option<Period>, usual: Duration) -> Duration {
    time.map_or(usual, |time| time.0)
}

pub(crate) fn policy(section: &Section, mut guarantee: Guarantee) -> Policy {
    let (keys, mut policy) = (section.read::<RetryKeys>().unwrap_or_default(), Policy::default());
    if let Guarantee::Repeatable { window: Some(window) } = &mut guarantee {
        *window = or(keys.dedupe_window, *window);
    } else if keys.dedupe_window.is_some() {
        section.fault("dedupe_window", "this destination does not deduplicate by key", "remove it");
    }
    policy.terms.guarantee = guarantee;
    policy.retry_delay = or(keys.retry_delay, policy.retry_delay);
    policy.retry_for = or(keys.retry_for, policy.retry_for);
    policy
}

/// How one process calls a remote destination.
#[derive(Clone)]
pub(crate) struct Calls {
    pub concurrency: usize,
    pub batch: usize,
    pub rate: Option<Rate>,
    pub timeout: Duration,
    pub lookup: Option<lookup::Settings>,
    pub destination: Identity,
}

impl Calls {
    /// `asked` are the keys that had been read when the effect had read its own. What the machine needs goes into `policy`.
    pub fn read<E: Remote>(section: &Section, asked: &[String], policy: &mut Policy) -> Self {
        let (keys, lookup) = (section.read::<CallKeys>().unwrap_or_default(), lookup::Settings::read(section));
        policy.lease = or(keys.lease, policy.lease);
        policy.settle_time = or(keys.settle_time, policy.settle_time);
        policy.lookup_for = lookup.as_ref().and_then(|lookup| lookup.lasts).unwrap_or(policy.lookup_for);
        if policy.lease < Duration::from_secs(1) {
            section.fault("lease", "a healthy worker could lose so short a lease", "write \"1s\" or more");
        }
        let own = asked.iter().map(String::as_str).filter(|key| !["kind", "was", "database", "rules"].contains(key));
        Self {
            concurrency: section.count("concurrency", 10_000).unwrap_or(8) as usize,
            batch: E::BATCH.max(1),
            rate: keys.rate.or(E::INTERVAL.map(|interval| Rate { interval })),
            timeout: or(keys.timeout, E::TIMEOUT),
            destination: section.identity(E::DESTINATION_KEYS.map_or_else(|| own.collect(), <[_]>::to_vec)),
            lookup,
        }
    }
}
