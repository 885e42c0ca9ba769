//! Shares a worker's calls out. Groups take turns, and so do the lanes of a group, so that no backlog delays another lane.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use machine::Lane;
use tokio::time::Instant;

/// How long a lane counts as present after its last call.
const PRESENT_FOR: Duration = Duration::from_secs(600);

/// The lanes that have work, and whose turn it is.
pub(super) struct Turns {
    /// The attempts that may be under way at once.
    capacity: usize,
    /// So many of those are kept from any one lane or group while there are others. One whose calls hang then stops no other.
    reserve: usize,
    /// When each lane's first action is due.
    due: BTreeMap<Lane, Instant>,
    /// By lane, and by group with `true`.
    running: HashMap<(Lane, bool), usize>,
    /// When each had its last turn.
    served: HashMap<(Lane, bool), Instant>,
    /// The last lane and group, each with when another last had a turn.
    last: [Option<(Lane, Option<Instant>)>; 2],
}

fn keys(lane: Lane) -> [(Lane, bool); 2] {
    [(lane, false), (lane.group(), true)]
}

impl Turns {
    /// Attempts that share a call share its fate, so with batches nothing is kept in reserve.
    pub fn new(concurrency: usize, batch: usize) -> Self {
        let reserve = if batch == 1 && concurrency > 2 { concurrency.div_ceil(4) } else { 0 };
        let (due, running, served, last) = Default::default();
        Self { capacity: concurrency * batch, reserve, due, running, served, last }
    }

    /// `lanes` are all that have pending actions after the lane `after`, and up to `until`.
    pub fn update(
        &mut self,
        (after, until): (Option<Lane>, Option<Lane>),
        lanes: impl Iterator<Item = (Lane, Instant)>,
    ) {
        self.due.retain(|lane, _| Some(*lane) <= after || until.is_some_and(|until| *lane > until));
        self.due.extend(lanes);
        if self.served.len() > 4 * (self.due.len() + 1000) {
            self.served.clear();
        }
    }

    /// The lanes with pending actions, each with when its first is due.
    pub fn due(&self) -> impl Iterator<Item = (Lane, Instant)> {
        self.due.iter().map(|(lane, at)| (*lane, *at))
    }

    /// Those, and the lanes with attempts under way.
    pub fn in_use(&self) -> impl Iterator<Item = Lane> {
        self.due.keys().copied().chain(self.running.keys().filter(|(_, is_group)| !is_group).map(|(lane, _)| *lane))
    }

    /// The lane had fewer due actions than it was given turns.
    pub fn exhaust(&mut self, lane: Lane) {
        self.due.remove(&lane);
    }

    /// Deals up to `free` attempts out to the lanes that are due and open, and gives how many each gets.
    pub fn deal(&self, free: usize, is_open: impl Fn(Lane) -> bool, now: Instant) -> Vec<(Lane, usize)> {
        let mut groups = BTreeMap::<Lane, Vec<Lane>>::new();
        for (lane, _) in self.due().filter(|(lane, at)| *at <= now && is_open(*lane)) {
            groups.entry(lane.group()).or_default().push(lane);
        }
        let running = |key| self.running.get(&key).copied().unwrap_or_default();
        let place = |key| (running(key), self.served.get(&key).copied());
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_cached_key(|(group, _)| place((*group, true)));
        groups.truncate(free);
        groups
            .iter_mut()
            .for_each(|(_, lanes)| lanes.sort_by_cached_key(|lane| (place((*lane, false)), self.due[lane])));

        let (mut dealt, mut left) = (HashMap::<(Lane, bool), usize>::new(), free);
        let mut next = vec![0; groups.len()];
        loop {
            let before = left;
            for ((_, lanes), next) in groups.iter().zip(&mut next) {
                let has_room = |lane: &Lane| {
                    keys(*lane).iter().all(|key| running(*key) + dealt.get(key).unwrap_or(&0) < self.share(*key, now))
                };
                let found =
                    (0..lanes.len()).map(|step| (*next + step) % lanes.len()).find(|index| has_room(&lanes[*index]));
                if let Some(index) = found.filter(|_| left > 0) {
                    keys(lanes[index]).into_iter().for_each(|key| *dealt.entry(key).or_default() += 1);
                    (*next, left) = (index + 1, left - 1);
                }
            }
            if left == 0 || left == before {
                return dealt
                    .into_iter()
                    .filter(|((_, is_group), _)| !is_group)
                    .map(|((lane, _), count)| (lane, count))
                    .collect();
            }
        }
    }

    fn share(&self, (lane, is_group): (Lane, bool), now: Instant) -> usize {
        let has_others = self.last[usize::from(is_group)]
            .is_some_and(|(last, another_at)| last != lane || another_at.is_some_and(|at| now < at + PRESENT_FOR));
        if has_others || lane.is_one_of_many() { self.capacity - self.reserve } else { self.capacity }
    }

    pub fn begin(&mut self, lane: Lane, now: Instant) {
        for (key, last) in keys(lane).into_iter().zip(&mut self.last) {
            *self.running.entry(key).or_default() += 1;
            self.served.insert(key, now);
            *last =
                Some((key.0, last.and_then(|(last, another_at)| if last == key.0 { another_at } else { Some(now) })));
        }
    }

    pub fn end(&mut self, lane: Lane) {
        for key in keys(lane) {
            if self.running.get_mut(&key).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
                self.running.remove(&key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(lanes: &[Lane]) -> Turns {
        let mut turns = Turns::new(8, 1);
        turns.update((None, None), lanes.iter().map(|lane| (*lane, Instant::now())));
        turns
    }

    fn dealt(turns: &Turns, free: usize, lane: Lane) -> usize {
        turns.deal(free, |_| true, Instant::now()).iter().filter(|dealt| dealt.0 == lane).map(|dealt| dealt.1).sum()
    }

    #[test]
    fn an_only_lane_gets_every_call_and_one_of_many_leaves_some() {
        let (only, account) = (Lane::new("t", "", "r", None), Lane::new("t", "acct_1", "r", None));
        assert_eq!((dealt(&turns(&[only]), 8, only), dealt(&turns(&[account]), 8, account)), (8, 6));
    }

    #[test]
    fn a_group_with_many_lanes_gets_no_more_turns_than_another() {
        let small = Lane::new("small", "", "r", None);
        let many = Vec::from_iter((0..100).map(|path| Lane::new("large", "", "r", Some(&path.to_string()))));
        let mut turns = turns(&[&many[..], &[small]].concat());
        assert_eq!(dealt(&turns, 8, small), 4);
        turns.begin(many[0], Instant::now());
        assert_eq!(dealt(&turns, 1, small), 1);
    }
}
