//! A ledger in memory. It gives every command everything that it has, where PostgreSQL reads only what the command says
//! that it needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use envelope::{EffectKey, EventKey, ReplayId, ResourceKey, SignalKey, SubjectKey};
use jiff::Timestamp;
use machine::{Action, Listeners, Receipt, Resource, Slice, Verdict};

const WEEK: i64 = 7 * 86_400;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Each with when it was last stored.
    pub actions: BTreeMap<EffectKey, (Action, Timestamp)>,
    pub receipts: BTreeMap<EventKey, (Receipt, Timestamp)>,
    pub inputs: BTreeMap<EffectKey, Arc<str>>,
    pub spent: BTreeSet<EffectKey>,
    pub resources: BTreeMap<ResourceKey, Resource>,
    /// Each with when it was last stored.
    pub signals: BTreeMap<SignalKey, (Listeners, Timestamp)>,
    pub tombstones: BTreeMap<SubjectKey, Timestamp>,
    pub is_paused: bool,
    pub(crate) replayed: BTreeSet<(ReplayId, EventKey)>,
    pub(crate) verdicts: BTreeMap<(ReplayId, EffectKey), Verdict>,
}

impl Memory {
    pub(crate) fn slice(&self, resources: &[ResourceKey]) -> Slice {
        let mut slice = Slice::default();
        self.actions.values().for_each(|(action, _)| slice.add(action.clone()));
        slice.receipts.extend(self.receipts.iter().map(|(key, (receipt, _))| (*key, receipt.clone())));
        slice.resources.extend(resources.iter().map(|key| (*key, Resource::default())).chain(self.resources.clone()));
        slice.signals.extend(self.signals.iter().map(|(key, (listeners, ..))| (*key, listeners.clone())));
        slice.spent.extend(&self.spent);
        slice.tombstones.extend(&self.tombstones);
        slice.replayed.extend(&self.replayed);
        slice.verdicts.extend(&self.verdicts);
        slice.is_paused = self.is_paused;
        slice
    }

    pub(crate) fn store(&mut self, slice: &Slice, now: Timestamp) {
        let changes = slice.changes();
        self.inputs.extend(changes.contents.iter().filter_map(|(key, content)| Some((*key, content.input.clone()?))));
        for action in changes.actions.iter().filter_map(|key| slice.action(*key)) {
            if action.status().is_finished() {
                self.inputs.remove(&action.key());
            }
            self.actions.insert(action.key(), (action.clone(), now));
        }
        self.receipts.extend(changes.receipts.iter().map(|key| (*key, (slice.receipts[key].clone(), now))));
        self.resources.extend(changes.resources.iter().map(|key| (*key, slice.resources[key].clone())));
        for (key, listeners) in &slice.signals {
            let (known, at) = self.signals.entry(*key).or_insert_with(|| (Listeners::default(), now));
            *known = listeners.clone();
            known.actions.sort();
            known.actions.dedup();
            if changes.signals.contains_key(key) {
                *at = now;
            }
        }
        self.spent.extend(&changes.spent);
        for replayed in &changes.replayed {
            self.replayed.insert((replayed.replay, replayed.event));
            self.verdicts
                .extend(replayed.rulings.iter().map(|ruling| ((replayed.replay, ruling.action), ruling.verdict)));
        }
    }

    /// Forgets what was stored in the weeks that had ended by `before`. A receipt stays while its event has work left.
    pub(crate) fn prune(&mut self, before: Timestamp, now: Timestamp) {
        let is_expired = |at: &Timestamp| at.as_second() / WEEK < before.as_second() / WEEK;
        let is_gone =
            |_: &EffectKey, (action, at): &mut (Action, Timestamp)| action.status().is_finished() && is_expired(at);
        let gone = self.actions.extract_if(.., is_gone);
        self.spent.extend(gone.filter(|(_, (action, _))| action.keeps_its_key()).map(|(key, _)| key));
        let is_unfinished =
            |key: &EffectKey| self.actions.get(key).is_some_and(|(action, _)| !action.status().is_finished());
        self.signals.retain(|_, (listeners, at)| {
            if *at < before && listeners.actions.iter().any(is_unfinished) {
                *at = now;
            }
            *at >= before
        });
        self.receipts.retain(|event, (_, at)| {
            let is_work =
                |(action, _): &(Action, _)| action.origin().event.key == *event && !action.status().is_finished();
            if is_expired(at) && self.actions.values().any(is_work) {
                *at = now;
            }
            !is_expired(at)
        });
    }
}
