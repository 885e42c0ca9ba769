//! What must be true, in terms of what the destination got and what people asked for. It knows no state of the machine.

use std::collections::{BTreeMap, BTreeSet};

use envelope::EffectKey;
use jiff::Timestamp;
use machine::{Guarantee, Role, Terms};

use crate::{Checked, ensure, life::Event, rules::Job};

#[derive(Default)]
pub(crate) struct Reference {
    /// The attempts that took effect, or may have, since the action's last redo. The flag says that it was confirmed.
    attempts: BTreeMap<EffectKey, Vec<(Terms, Timestamp, bool)>>,
    /// A job may happen once for each version of its rule under which an event or a plain replay asked for it.
    versions: BTreeMap<Job, BTreeSet<u32>>,
    keys_used: BTreeMap<Job, BTreeSet<EffectKey>>,
    extra_for_redos: BTreeMap<Job, usize>,
    /// Keys that were imported, and so must not be attempted.
    pub forbidden: BTreeSet<EffectKey>,
    /// The events that the rules still want, and no person has dismissed.
    pub wanted: BTreeSet<usize>,
}

impl Reference {
    pub fn ask_for(&mut self, job: Job, version: u32) {
        self.versions.entry(job).or_default().insert(version);
    }

    /// A recovery plans an event again, perhaps with other rules. That must not make anything happen a second time.
    pub fn allow_once(&mut self, job: Job, version: u32) {
        self.versions.entry(job).or_insert_with(|| [version].into());
    }

    pub fn redo(&mut self, key: EffectKey, jobs: &[Job]) {
        self.attempts.remove(&key);
        self.forbidden.remove(&key);
        jobs.iter().for_each(|job| *self.extra_for_redos.entry(*job).or_default() += 1);
    }

    pub fn may_have_happened(&self, key: EffectKey) -> bool {
        self.attempts.contains_key(&key)
    }

    /// Nothing is attempted again, unless the destination makes that safe.
    pub fn allow_attempt(&self, key: EffectKey, terms: Terms, now: Timestamp) -> Checked {
        let is_safe_after = |(then, at, confirmed): &(Terms, Timestamp, bool)| match (then.guarantee, terms.guarantee) {
            (Guarantee::UPSERT, Guarantee::UPSERT) => true,
            (Guarantee::Repeatable { window: Some(window) }, _) => *then == terms && now < *at + window && !confirmed,
            _ => false,
        };
        ensure(!self.forbidden.contains(&key), || format!("attempted though imported: {key}"))?;
        ensure(self.attempts.get(&key).into_iter().flatten().all(is_safe_after), || format!("attempted twice: {key}"))
    }

    pub fn note_attempt(&mut self, job: Job, key: EffectKey, attempt: (Terms, Timestamp, bool)) -> Checked {
        self.attempts.entry(key).or_default().push(attempt);
        let keys = self.keys_used.entry(job).or_default();
        keys.insert(key);
        let allowed = self.versions.get(&job).map_or(0, BTreeSet::len) + self.extra_for_redos.get(&job).unwrap_or(&0);
        ensure(keys.len() <= allowed, || format!("done again under another key: {job:?}"))
    }

    /// A part is at an event that is at least as new as every wanted one. `writers` are all the events for that part.
    pub fn check_part(&self, writers: &[(usize, Event)], written: Option<usize>) -> Checked {
        let states = Vec::from_iter(writers.iter().filter_map(|(index, event)| match *event {
            Event::State { position, role, .. } => Some((*index, position, role)),
            _ => None,
        }));
        let wanted = Vec::from_iter(states.iter().filter(|(index, ..)| self.wanted.contains(index)));
        let is_newest = |restored: Option<i64>| {
            let rank = |(_, position, role): &(usize, i64, Role)| match role {
                Role::Terminal => (if restored > Some(*position) { 0 } else { 2 }, *position),
                _ => (1, *position),
            };
            states.iter().find(|(index, ..)| Some(*index) == written).map(rank)
                >= wanted.iter().copied().map(rank).max()
        };
        // A restoring event that was dismissed in the end may have let others through while it was wanted.
        let restoring = |state: &(usize, i64, Role)| (state.2 == Role::Restoring).then_some(state.1);
        let surely = wanted.iter().copied().filter_map(restoring).max();
        let holds = is_newest(surely) || states.iter().map(restoring).any(|perhaps| is_newest(perhaps.max(surely)));
        ensure(holds, || format!("not at the newest wanted event: {written:?} of {wanted:?}"))
    }
}
