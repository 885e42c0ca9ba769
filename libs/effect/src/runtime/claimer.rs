//! One batch, one transaction: receipts, resource positions, the fast path, actions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use consumer::Claim;
use envelope::{Envelope, Key, Origin};
use jiff::Timestamp;
use ledger::{
    Error, Transaction,
    effect::{
        Action, Heads, State, actions,
        receipts::{self, Receipt},
        resources,
    },
    manifest::Manifest,
};

use super::{Runtime, transactional};
use crate::planner::Plan;

pub(super) struct Claimer {
    pub runtime: Arc<Runtime>,
    pub planner: Arc<dyn Plan>,
    /// A transactional effect is applied in the claim's own transaction, which saves writing each action twice.
    pub in_claim: Option<Arc<dyn transactional::Apply>>,
}

impl Claim for Claimer {
    /// The actions of each event that is the effect's business, by its index in the batch.
    type Prepared = Vec<(usize, Vec<Action>)>;
    type Claimed = Vec<Action>;

    /// Duplicates are planned too, and their plans thrown away. That way a receipt is written once, with its result.
    fn prepare(&self, envelopes: &[Envelope]) -> Self::Prepared {
        let (now, mut seen) = (Timestamp::now(), HashSet::new());
        let events = envelopes
            .iter()
            .enumerate()
            .filter(|(_, event)| event.origin() != Origin::Replay && seen.insert(event.key()));
        tokio::task::block_in_place(|| {
            events.filter_map(|(index, event)| Some((index, self.planner.plan(event, now)?))).collect()
        })
    }

    async fn claim(
        &self,
        tx: &mut Transaction,
        envelopes: &[Envelope],
        plans: Self::Prepared,
        manifest: &Manifest,
    ) -> Result<Vec<Action>, Error> {
        if plans.is_empty() {
            return Ok(Vec::new());
        }
        let now = Timestamp::now();
        let receipt = |(index, actions): (usize, _)| {
            let skipped = skip_reason(&envelopes[index], manifest);
            Receipt { event: &envelopes[index], actions: if skipped.is_some() { Vec::new() } else { actions }, skipped }
        };
        let mut receipts: Vec<_> = plans.into_iter().map(receipt).collect();
        let claimed = receipts::claim(tx, &receipts, now).await?;
        receipts.retain(|receipt| receipt.event.key().is_some_and(|key| claimed.contains(&key)));
        let events: HashMap<_, _> = receipts.iter().map(|receipt| (receipt.event.key(), receipt.event)).collect();

        let mut new = new_actions(tx, receipts).await?;
        let heads = advance(tx, &new, now).await?;
        let mut ready = Vec::new();
        for action in new.iter_mut().filter(|action| action.state == State::Pending && action.due_at <= Some(now)) {
            ready.extend(self.runtime.judge(action, &heads, now).map(|parts| (action, parts)));
        }
        if let Some(effect) = &self.in_claim {
            transactional::attempt(&self.runtime, &**effect, tx, ready).await?;
        }
        actions::insert(tx, &new, |action| events[&Some(action.event_key)]).await?;
        Ok(new)
    }

    fn committed(&self, actions: Vec<Action>) {
        self.runtime.report(&actions);
        if actions.iter().any(|action| action.state == State::Pending) {
            self.runtime.wake.notify_one();
        }
    }
}

/// An effect that was added to a running system leaves the past alone.
fn skip_reason(event: &Envelope, manifest: &Manifest) -> Option<String> {
    let start = (*manifest.starts.get(&event.source)?)?;
    // By whole seconds, which is all that many providers give: the start's own second must count as after it.
    let is_before =
        event.received() < start || event.occurred().is_some_and(|occurred| occurred.as_second() < start.as_second());
    is_before.then(|| format!("it occurred before the effect began to read this source, at {start:.0}"))
}

/// The planned actions that no earlier event has brought, in this batch or before.
async fn new_actions(tx: &mut Transaction, receipts: Vec<Receipt<'_>>) -> Result<Vec<Action>, Error> {
    let keys: Vec<Key> = receipts.iter().flat_map(|receipt| &receipt.actions).map(|action| action.key).collect();
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let mut taken = actions::existing(tx, &keys).await?;
    let (mut new, mut repeats) = (Vec::new(), Vec::new());
    for receipt in receipts.into_iter().filter(|receipt| !receipt.actions.is_empty()) {
        let (before, first) = (new.len(), receipt.actions[0].key);
        new.extend(receipt.actions.into_iter().filter(|action| taken.insert(action.key)));
        if new.len() == before {
            // The earlier event may be in this batch, with its action not stored yet.
            let earlier = new.iter().find(|action| action.key == first).map(|action| action.event_key);
            repeats.extend(receipt.event.key().map(|event| (event, earlier)));
        }
    }
    receipts::mark_same_action(tx, &repeats).await?;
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
