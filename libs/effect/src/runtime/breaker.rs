//! Decides what is failing: a lane, a group of lanes, or the destination as a whole. That part then pauses. It probes with one
//! action at a time, and a failed probe spends no attempt.
//!
//! A part pauses when several of its own parts fail with no success between. That never stops a lane whose last attempt
//! succeeded. Only a failure that is certainly the destination's, such as no connection, stops every lane.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use envelope::EffectKey;
use machine::{Lane, Outcome, Policy};
use tokio::time::Instant;

/// So many actions of a lane, lanes of a group or groups of the effect are taken for an outage. Only first attempts count:
/// later ones are more likely to be of the few actions that always fail.
const DISTINCT_FAILURES: usize = 5;

const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);

/// The most lanes that are remembered as healthy.
const REMEMBERED: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Part {
    Destination,
    Effect,
    Group(Lane),
    Lane(Lane),
}

pub(super) struct Breaker {
    policy: Policy,
    /// The lanes whose last attempt got a proper answer.
    healthy: HashSet<Lane>,
    /// For each part, those of its own parts that have failed since its last success.
    failing: HashMap<Part, HashSet<u128>>,
    pauses: HashMap<Part, Pause>,
}

struct Pause {
    reason: String,
    next_probe: Instant,
    failed_probes: u32,
    is_probing: bool,
}

/// What a lane may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Open,
    /// It may make one attempt, from then on.
    ProbeAt(Instant),
    /// A probe is under way.
    Closed,
}

/// An attempt that has ended.
pub(super) struct Observation {
    pub action: EffectKey,
    pub lane: Lane,
    pub is_first: bool,
    pub is_probe: bool,
}

fn parts(lane: Lane) -> [Part; 4] {
    [Part::Lane(lane), Part::Group(lane.group()), Part::Effect, Part::Destination]
}

impl Breaker {
    pub fn new(policy: Policy) -> Self {
        Self { policy, healthy: HashSet::new(), failing: HashMap::new(), pauses: HashMap::new() }
    }

    /// The paused parts that hold the lane back.
    fn holding(&self, lane: Lane) -> impl Iterator<Item = Part> + use<'_> {
        let is_healthy = self.healthy.contains(&lane);
        parts(lane)
            .into_iter()
            .filter(move |part| self.pauses.contains_key(part) && (!is_healthy || *part == Part::Destination))
    }

    pub fn access(&self, lane: Lane) -> Access {
        let pauses = || self.holding(lane).map(|part| &self.pauses[&part]);
        match pauses().map(|pause| pause.next_probe).max() {
            None => Access::Open,
            Some(_) if pauses().any(|pause| pause.is_probing) => Access::Closed,
            Some(at) => Access::ProbeAt(at),
        }
    }

    pub fn begin_probe(&mut self, lane: Lane) {
        for part in Vec::from_iter(self.holding(lane)) {
            self.pauses.entry(part).and_modify(|pause| pause.is_probing = true);
        }
    }

    /// Why anything is paused, for people.
    pub fn reason(&self) -> Option<String> {
        let (part, Pause { reason, .. }) = self.pauses.iter().min_by_key(|(part, _)| **part)?;
        let goes_on = *part != Part::Destination && !self.healthy.is_empty();
        Some(if goes_on {
            format!("{reason}, for some tenants, rules or paths; the others go on")
        } else {
            reason.clone()
        })
    }

    /// Lifts every pause.
    pub fn resume(&mut self) {
        (self.failing, self.pauses) = Default::default();
    }

    /// Forgets the failures of whatever has no work left, unless the destination has asked for a wait that is not over.
    pub fn keep_only(&mut self, lanes: impl Iterator<Item = Lane>, now: Instant) {
        let in_use = HashSet::<_>::from_iter(lanes.flat_map(parts));
        self.pauses.retain(|part, pause| in_use.contains(part) || pause.next_probe > now);
        if self.failing.len() > REMEMBERED {
            self.failing.retain(|part, _| in_use.contains(part));
        }
    }

    /// Takes note of an outcome, and gives the outcome to record.
    pub fn observe(&mut self, seen: &Observation, outcome: Outcome, now: Instant) -> Outcome {
        let Observation { lane, is_probe, .. } = *seen;
        let probed = Vec::from_iter(
            parts(lane)
                .into_iter()
                .filter(|part| is_probe && self.pauses.get(part).is_some_and(|pause| pause.is_probing)),
        );
        let (reason, after, paused) = match &outcome {
            Outcome::Done(_) | Outcome::Rejected(_) => {
                self.succeed(lane, is_probe);
                return outcome;
            }
            Outcome::Pause { reason, after } => (Some(reason), *after, Some(Part::Destination)),
            Outcome::PauseLane { reason, after } => (Some(reason), *after, Some(Part::Lane(lane))),
            Outcome::Retry { after, .. } if is_probe => (None, *after, None),
            Outcome::Retry { .. } | Outcome::Unknown(_) | Outcome::Inconclusive(_) => (None, None, None),
        };
        let mut pausing = Vec::from_iter(paused);
        if paused != Some(Part::Destination) {
            pausing.extend(self.fail(seen));
            // The destination has answered, so whatever is wrong now is not that it cannot be reached.
            if is_probe && paused.is_some() {
                self.pauses.remove(&Part::Destination);
            }
        }
        for part in HashSet::<_>::from_iter(pausing.iter().chain(&probed)) {
            if *part == Part::Destination && paused.is_some_and(|paused| paused != *part) {
                continue;
            }
            // A wait that one lane was asked for says nothing about the others.
            let after = after.filter(|_| paused.map_or(matches!(part, Part::Lane(_)), |paused| paused == *part));
            self.extend(*part, reason.map(String::as_str), after, probed.contains(part), now);
        }
        match outcome {
            Outcome::Retry { reason, after } if is_probe => Outcome::Pause { reason, after },
            outcome => outcome,
        }
    }

    fn succeed(&mut self, lane: Lane, is_probe: bool) {
        // A call that began before the pause proves nothing about the destination now.
        if !is_probe && self.holding(lane).next().is_some() {
            return;
        }
        for part in parts(lane) {
            self.failing.remove(&part);
            self.pauses.remove(&part);
        }
        if self.healthy.len() >= REMEMBERED {
            self.healthy.clear();
        }
        self.healthy.insert(lane);
    }

    /// Gives the parts that have now failed often enough to pause.
    fn fail(&mut self, Observation { action, lane, is_first, .. }: &Observation) -> Vec<Part> {
        self.healthy.remove(lane);
        let own = [action.as_u128(), lane.0 as u128, lane.group().0 as u128];
        let mut trips = |(part, own): &(Part, u128)| {
            let failing = self.failing.entry(*part).or_default();
            failing.len() < DISTINCT_FAILURES && failing.insert(*own) && failing.len() == DISTINCT_FAILURES
        };
        parts(*lane).into_iter().zip(own).filter(|part| *is_first && trips(part)).map(|(part, _)| part).collect()
    }

    fn extend(&mut self, part: Part, reason: Option<&str>, after: Option<Duration>, was_probed: bool, now: Instant) {
        let several = || Pause {
            reason: "several actions in a row have failed".into(),
            next_probe: now,
            failed_probes: 0,
            is_probing: false,
        };
        let pause = self.pauses.entry(part).or_insert_with(several);
        if let Some(reason) = reason {
            pause.reason = reason.to_owned();
        }
        pause.is_probing &= !was_probed;
        pause.failed_probes += u32::from(was_probed);
        let jitter = uuid::Uuid::new_v4().as_u64_pair().1;
        let delay = after.unwrap_or_else(|| self.policy.delay(pause.failed_probes, LONGEST_PROBE_DELAY, jitter));
        pause.next_probe = pause.next_probe.max(now + delay);
    }
}

#[cfg(test)]
mod tests {
    use envelope::Key;

    use super::*;

    fn lane(path: &str) -> Lane {
        Lane::new("tenant", "", "rule", Some(path))
    }

    impl Breaker {
        fn see(&mut self, lane: Lane, is_first: bool, outcome: Outcome) -> Outcome {
            let is_probe = self.access(lane) != Access::Open;
            self.begin_probe(lane);
            self.observe(
                &Observation { action: Key::new_v4().into(), lane, is_first, is_probe },
                outcome,
                Instant::now(),
            )
        }

        fn is_open(&self, path: &str) -> bool {
            self.access(lane(path)) == Access::Open
        }
    }

    fn breaker() -> Breaker {
        Breaker::new(Policy::default())
    }

    #[test]
    fn actions_that_keep_failing_do_not_pause_the_rest() {
        let mut breaker = breaker();
        (0..20).for_each(|_| _ = breaker.see(lane("a"), false, Outcome::retry("500")));
        assert_eq!(breaker.reason(), None);
    }

    #[test]
    fn a_lane_pauses_alone_until_a_probe_succeeds() {
        let mut breaker = breaker();
        (0..5).for_each(|_| _ = breaker.see(lane("a"), true, Outcome::retry("404")));
        assert!(!breaker.is_open("a") && breaker.is_open("b"));
        assert_eq!(breaker.see(lane("a"), true, Outcome::retry("404")).word(), "pause");

        let earlier = Observation { action: Key::max().into(), lane: lane("a"), is_first: true, is_probe: false };
        breaker.observe(&earlier, Outcome::done(), Instant::now());
        assert!(!breaker.is_open("a"));
        breaker.see(lane("a"), true, Outcome::done());
        assert_eq!(breaker.reason(), None);
    }

    #[test]
    fn many_failing_lanes_stop_new_ones_but_no_healthy_one() {
        let mut breaker = breaker();
        breaker.see(lane("healthy"), true, Outcome::done());
        "abcde".chars().for_each(|path| _ = breaker.see(lane(&path.to_string()), true, Outcome::retry("503")));
        assert!(breaker.is_open("healthy") && !breaker.is_open("new"));
        assert_eq!(breaker.access(Lane::new("another tenant", "", "rule", None)), Access::Open);

        breaker.see(lane("f"), true, Outcome::pause("no connection"));
        assert!(!breaker.is_open("healthy"));
        breaker.see(lane("healthy"), true, Outcome::done());
        assert!(breaker.is_open("new"));
    }

    #[test]
    fn a_wait_that_one_lane_is_asked_for_lasts_until_resume() {
        let (mut breaker, day) = (breaker(), Duration::from_secs(86_400));
        breaker.see(lane("a"), true, Outcome::PauseLane { reason: "429".into(), after: Some(day) });
        breaker.keep_only([].into_iter(), Instant::now());
        assert!(matches!(breaker.access(lane("a")), Access::ProbeAt(at) if at > Instant::now() + day / 2));
        assert!(breaker.is_open("b"));
        breaker.resume();
        assert!(breaker.is_open("a"));
    }
}
