//! Decides when a destination as a whole is failing. While it is, the effect probes with one action at a time, and
//! a failed probe spends no attempt.

use std::{collections::HashSet, time::Duration};

use envelope::EffectKey;
use machine::{Outcome, Policy};
use tokio::time::Instant;

/// This many actions failing their first attempts, with no success between, are taken for an outage. Later attempts
/// do not count: they are more likely to be the few actions that always fail.
const DISTINCT_FAILURES: usize = 5;

const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Breaker {
    policy: Policy,
    failing: HashSet<EffectKey>,
    pause: Option<Pause>,
}

struct Pause {
    reason: String,
    next_probe: Instant,
    failed_probes: u32,
}

impl Breaker {
    pub fn new(policy: Policy) -> Self {
        Self { policy, failing: HashSet::new(), pause: None }
    }

    /// While paused: why, and when the next probe may go.
    pub fn pause(&self) -> Option<(&str, Instant)> {
        self.pause.as_ref().map(|pause| (pause.reason.as_str(), pause.next_probe))
    }

    /// Takes note of an outcome, and gives the outcome to record.
    pub fn observe(
        &mut self,
        action: EffectKey,
        number: u32,
        is_probe: bool,
        outcome: Outcome,
        now: Instant,
    ) -> Outcome {
        match outcome {
            // A call that began before the pause proves nothing about the destination now.
            Outcome::Done(_) | Outcome::Rejected(_) if is_probe || self.pause.is_none() => {
                (self.failing, self.pause) = Default::default()
            }
            Outcome::Done(_) | Outcome::Rejected(_) => {}
            Outcome::Pause { ref reason, after } => self.extend(Some(reason), after, is_probe, now),
            Outcome::Retry { reason, after } if is_probe => {
                self.extend(None, after, true, now);
                return Outcome::Pause { reason, after };
            }
            Outcome::Retry { .. } | Outcome::Unknown(_) | Outcome::Inconclusive(_) => {
                self.failing.extend((number == 1).then_some(action));
                if is_probe || self.failing.len() >= DISTINCT_FAILURES {
                    self.extend(None, None, is_probe, now);
                }
            }
        }
        outcome
    }

    fn extend(&mut self, reason: Option<&str>, after: Option<Duration>, is_probe: bool, now: Instant) {
        let several =
            || Pause { reason: "several actions in a row have failed".into(), next_probe: now, failed_probes: 0 };
        let pause = self.pause.get_or_insert_with(several);
        if let Some(reason) = reason {
            pause.reason = reason.to_owned();
        }
        pause.failed_probes += u32::from(is_probe);
        let jitter = uuid::Uuid::new_v4().as_u64_pair().1;
        let delay = after.unwrap_or_else(|| self.policy.delay(pause.failed_probes, LONGEST_PROBE_DELAY, jitter));
        pause.next_probe = pause.next_probe.max(now + delay);
    }
}

#[cfg(test)]
mod tests {
    use envelope::Key;

    use super::*;

    fn breaker() -> Breaker {
        Breaker::new(Policy::default())
    }

    #[test]
    fn actions_that_keep_failing_do_not_pause_the_rest() {
        let mut breaker = breaker();
        for action in 0..20 {
            breaker.observe(Key::from_u128(action).into(), 2, false, Outcome::retry("500"), Instant::now());
        }
        assert!(breaker.pause().is_none());
    }

    #[test]
    fn distinct_failures_pause_until_a_probe_succeeds() {
        let (mut breaker, now) = (breaker(), Instant::now());
        for action in 0..5 {
            breaker.observe(Key::from_u128(action).into(), 1, false, Outcome::retry("500"), now);
        }
        assert_eq!(breaker.observe(Key::max().into(), 1, true, Outcome::retry("500"), now).word(), "pause");
        breaker.observe(Key::max().into(), 1, false, Outcome::done(), now);
        assert!(breaker.pause().is_some());
        breaker.observe(Key::max().into(), 1, true, Outcome::done(), now);
        assert!(breaker.pause().is_none());
    }

    #[test]
    fn the_destination_can_say_how_long() {
        let (mut breaker, now, minute) = (breaker(), Instant::now(), Duration::from_secs(60));
        breaker.observe(
            Key::max().into(),
            1,
            false,
            Outcome::Pause { reason: "quota".into(), after: Some(minute) },
            now,
        );
        breaker.observe(Key::nil().into(), 1, false, Outcome::retry("500"), now);
        assert_eq!(breaker.pause(), Some(("quota", now + minute)));
    }
}
