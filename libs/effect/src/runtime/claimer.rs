//! One batch, one transaction: receipts, resource positions, the fast path, actions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use consumer::Claim;
use envelope::{Compression, Envelope, Key};
use jiff::Timestamp;
use ledger::{
    Error, Guard, Retention, Transaction,
    effect::{
        Action, Heads, State, actions, pauses,
        receipts::{self, Receipt},
        resources,
    },
    erasures::Tombstones,
    manifest::Manifest,
};

use super::{BEFORE_HISTORY, Runtime, replays, transactional};
use crate::planner::Plan;

/// A larger batch means that events come by the thousand each second.
const BUSY_BATCH: usize = 32;

/// Handing a thread's other tasks over takes longer than planning so many small events.
const QUICK_BATCH: usize = 32;

pub(super) struct Claimer {
    pub runtime: Arc<Runtime>,
    /// The effect's name in keys, by which a replay names it.
    pub key: String,
    pub planner: Arc<dyn Plan>,
    pub retention: Retention,
    /// A transactional effect is applied in the claim's own transaction, which saves writing each action twice.
    pub in_claim: Option<Arc<dyn transactional::Apply>>,
}

#[derive(Default)]
pub(super) struct Claimed {
    actions: Vec<Action>,
    /// For spans: by event, for those that got a receipt.
    outcomes: HashMap<Option<Key>, &'static str>,
}

impl Claim for Claimer {
    /// The actions of each envelope that is the effect's business, by its index in the batch.
    type Prepared = Vec<(usize, Vec<Action>)>;
    type Claimed = Claimed;

    /// Nothing until the effect is busy, and then up to 25 ms.
    fn gather(size: usize) -> Duration {
        Duration::from_micros(250) * size.saturating_sub(BUSY_BATCH).min(100) as u32
    }

    /// Duplicates are planned too, and their plans thrown away. That way a receipt is written once, with its result.
    fn prepare(&self, envelopes: &[Envelope]) -> Self::Prepared {
        let (now, mut seen) = (Timestamp::now(), HashSet::new());
        let plan = |(index, event): (usize, &Envelope)| {
            let is_new = seen.insert((event.key(), event.replay.as_ref().map(|replay| replay.id.clone())));
            let is_addressed = event
                .replay
                .as_ref()
                .is_none_or(|replay| replay.effects.is_empty() || replay.effects.contains(&self.key));
            // A replay is answered even for another source's event, as its runner waits for every effect.
            let actions = (is_new && is_addressed).then(|| self.planner.plan(event, now))?;
            Some((index, actions.or_else(|| event.replay.as_ref().map(|_| Vec::new()))?))
        };
        let plan_all = || envelopes.iter().enumerate().filter_map(plan).collect();
        // Only large bodies are compressed.
        let is_quick =
            envelopes.len() <= QUICK_BATCH && envelopes.iter().all(|event| event.compression() == Compression::None);
        if is_quick { plan_all() } else { tokio::task::block_in_place(plan_all) }
    }

    async fn claim(
        &self,
        tx: &mut Transaction,
        envelopes: &[Envelope],
        plans: Self::Prepared,
        manifest: &Manifest,
    ) -> Result<Claimed, Error> {
        let (now, started) = (Timestamp::now(), Instant::now());
        let tombstones = Tombstones::of(tx, envelopes).await?;
        // Live events first, and then each replay's.
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (index, actions) in plans {
            let mut receipt = Receipt { event: &envelopes[index], actions, skipped: None };
            let erased = tombstones.cover(receipt.event).then(|| "its subject was erased".to_owned());
            if let Some(reason) = erased.or_else(|| self.skip_reason(receipt.event, manifest, now)) {
                receipt.skip(reason);
            }
            groups.entry(receipt.event.replay.as_ref().map(|replay| &replay.id)).or_default().push(receipt);
        }

        let mut claimed = Claimed::default();
        for receipts in groups.into_values() {
            let events: HashMap<_, _> = receipts.iter().map(|receipt| (receipt.event.key(), receipt.event)).collect();
            let mut new = match &receipts[0].event.replay {
                Some(replay) => {
                    replays::claim(&self.runtime, tx, replay, receipts, now - self.retention.history).await?
                }
                None => new_actions(tx, receipts, &mut claimed.outcomes, now).await?,
            };
            self.start(tx, &mut new, now, started).await?;
            actions::insert(tx, &new, |action| events[&Some(action.event_key)]).await?;
            claimed.actions.append(&mut new);
        }
        Ok(claimed)
    }

    fn outcome(claimed: &Claimed, envelope: &Envelope) -> &'static str {
        claimed.outcomes.get(&envelope.key()).unwrap_or(if envelope.replay.is_some() {
            &"replayed"
        } else {
            &"nothing_new"
        })
    }

    fn committed(&self, _: &[Envelope], Claimed { actions, .. }: Claimed) {
        self.runtime.report(&actions);
        if actions.iter().any(|action| action.state == State::Pending) {
            self.runtime.wake.notify_one();
        }
    }

    async fn prune(&self, tx: &mut Transaction) -> Result<bool, Error> {
        self.retention.prune_effect(tx, Timestamp::now()).await
    }

    async fn export(&self, tx: &mut Transaction) -> Result<(), Error> {
        let (effect, unfinished) = (self.runtime.name.clone(), actions::unfinished(tx).await?);
        for state in [State::Pending, State::Running, State::Unknown, State::Held, State::Dead] {
            let count = unfinished.counts.get(&state).copied().unwrap_or_default();
            metrics::gauge!("hooklatch_actions", "effect" => effect.clone(), "state" => state.word()).set(count as f64);
        }
        let waited =
            unfinished.oldest_waiting.map_or(0.0, |since| Timestamp::now().duration_since(since).as_secs_f64());
        metrics::gauge!("hooklatch_oldest_waiting_seconds", "effect" => effect.clone()).set(waited);
        metrics::gauge!("hooklatch_effect_paused", "effect" => effect)
            .set(f64::from(!pauses::current(tx).await?.is_empty()));
        Ok(())
    }
}

impl Claimer {
    fn skip_reason(&self, event: &Envelope, manifest: &Manifest, now: Timestamp) -> Option<String> {
        // A stream that someone else set up may keep events for longer than the ledger keeps their receipts.
        if event.replay.is_none() && event.received() < now - self.retention.history {
            return Some(BEFORE_HISTORY.into());
        }
        // An effect that was added to a running system leaves the past alone, unless a replay or backfill names it.
        let is_named = event.named_effects.contains(&self.key)
            || event.replay.as_ref().is_some_and(|replay| !replay.effects.is_empty());
        let start = (*manifest.starts.get(&event.source).filter(|_| !is_named)?)?;
        // By whole seconds, which is all that many providers give: the start's own second must count as after it.
        let is_before = event.received() < start
            || event.occurred().is_some_and(|occurred| occurred.as_second() < start.as_second());
        is_before.then(|| format!("it occurred before the effect began to read this source, at {start:.0}"))
    }

    /// Orders the new actions, and applies those that can be applied here. A claim that has been slow since it `started`
    /// leaves them to the worker.
    async fn start(
        &self,
        tx: &mut Transaction,
        new: &mut [Action],
        now: Timestamp,
        started: Instant,
    ) -> Result<(), Error> {
        let heads = advance(tx, new, now).await?;
        let mut ready = Vec::new();
        for action in new.iter_mut().filter(|action| action.state == State::Pending && action.due_at <= Some(now)) {
            ready.extend(self.runtime.judge(action, &heads, now).map(|lead| (action, lead)));
        }
        match self.in_claim.as_ref().filter(|_| started.elapsed() < transactional::APPLY_WITHIN) {
            Some(effect) if !ready.is_empty() && !pauses::is_held_by_operator(tx).await? => {
                transactional::attempt(&self.runtime, &**effect, tx, ready).await.map(drop)
            }
            _ => Ok(()),
        }
    }
}

/// Claims the receipts, and gives the actions that no earlier event has brought, in this batch or before.
async fn new_actions(
    tx: &mut Transaction,
    mut receipts: Vec<Receipt<'_>>,
    outcomes: &mut HashMap<Option<Key>, &'static str>,
    now: Timestamp,
) -> Result<Vec<Action>, Error> {
    let claimed = receipts::claim(tx, &receipts, now).await?;
    if Guard::Claim.is_off() {
        let actions = receipts.into_iter().flat_map(|receipt| receipt.actions);
        return Ok(actions.map(|action| Action { key: Key::new_v4(), ..action }).collect());
    }
    receipts.retain(|receipt| receipt.event.key().is_some_and(|key| claimed.contains(&key)));
    if telemetry::trace::is_on() {
        outcomes.extend(receipts.iter().map(|receipt| (receipt.event.key(), receipt.outcome().0)));
    }

    let keys: Vec<Key> = receipts.iter().flat_map(|receipt| &receipt.actions).map(|action| action.key).collect();
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let (mut taken, withdrawn) = actions::taken(tx, &keys).await?;
    let (mut new, mut repeats) = (Vec::new(), Vec::new());
    for receipt in receipts.into_iter().filter(|receipt| !receipt.actions.is_empty()) {
        let (before, first) = (new.len(), receipt.actions[0].key);
        new.extend(receipt.actions.into_iter().filter(|action| taken.insert(action.key)));
        if new.len() == before {
            // The earlier event may be in this batch, with its action not stored yet.
            let earlier = new.iter().find(|action| action.key == first).map(|action| action.event_key);
            repeats.extend(receipt.event.key().map(|event| (event, earlier)));
            outcomes.insert(receipt.event.key(), "same_action");
        }
    }
    receipts::mark_same_action(tx, &repeats).await?;
    for old in &withdrawn {
        new.iter_mut().filter(|action| action.key == old.key).for_each(|action| action.succeed(old, false));
    }
    Ok(new)
}

/// Moves the resources' heads on by the new actions, and gives them.
async fn advance(tx: &mut Transaction, new: &[Action], now: Timestamp) -> Result<HashMap<Key, Heads>, Error> {
    let before = resources::lock(tx, new).await?;
    let mut heads = before.clone();
    for action in new {
        if let Some((heads, claim)) =
            action.resource.and_then(|resource| heads.get_mut(&resource)).zip(action.content.claim.as_ref())
        {
            heads.advance(action.key, claim);
        }
    }
    resources::save_changed(tx, &before, &heads, now).await?;
    Ok(heads)
}
