//! One batch, one transaction: plan each event, have the machine take the plans, and apply what can be applied at once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use consumer::{Claim, Findings};
use envelope::{Batch, Bytes, Compression, EffectKey, Envelope, EventKey, Key};
use jiff::Timestamp;
use ledger::{
    Error, Ledger, Retention, Transaction,
    effect::{Caution, crashes, facts, pauses, queue, requests, transact_with},
    manifest::Manifest,
    marks::Mark,
    restores::Recovered,
};
use machine::{Command, Guard, Reception, Replay, Slice, Status};

use super::{
    Runtime, recall,
    suspects::{self, Lot},
    transactional::{self, Apply},
};
use crate::planner::{self, Planned};

/// A larger batch means that events come by the thousand each second.
const BUSY_BATCH: usize = 32;

/// Handing a thread's other tasks over takes longer than planning so many small events.
const QUICK_BATCH: usize = 32;

/// A failure in haste costs a whole claim, and often a wait for a lock, so after one failure more are expected for so many claims.
const EXPECT_FAILURES_FOR: u32 = 16;

/// `for_each` can make far more of a batch than its own size, so what is planned is claimed whenever it reaches this.
const PLANNED_BYTES: usize = 32 << 20;

/// Counting a million pending actions takes time, so that is done only after a rest of so many times what it last took.
const COUNTING_REST: u32 = 500;

pub(super) struct Claimer {
    pub runtime: Arc<Runtime>,
    /// The effect's name in keys, by which a replay names it.
    pub key: String,
    pub rules_hash: Key,
    pub retention: Retention,
    /// A transactional effect is applied in the claim's own transaction, so an action that succeeds never enters `work`.
    pub in_claim: Option<Arc<dyn Apply>>,
    /// A claim is first made in haste: it assumes that every statement succeeds and that no unlikely key exists, and takes
    /// the fewest round trips. If it fails it is made again with care.
    pub is_careful: AtomicBool,
    /// So many further claims set failing statements apart, while they are still hasty about keys.
    pub expects_failures: AtomicU32,
    /// When the pending actions are next counted.
    pub next_count: Mutex<Instant>,
}

impl Claim for Claimer {
    /// For spans: what came of each event that got a receipt.
    type Claimed = HashMap<EventKey, Reception>;

    /// Nothing until the effect is busy, and then up to 25 ms.
    fn gather(size: usize) -> Duration {
        Duration::from_micros(250) * size.saturating_sub(BUSY_BATCH).min(100) as u32
    }

    async fn claim(&self, ledger: &Ledger, batch: &Batch, manifest: &Manifest) -> Result<Self::Claimed, Error> {
        let suspects = &self.runtime.suspects;
        let wary = if batch.envelopes.is_empty() { None } else { suspects.wary(ledger).await? };
        let Some(_wary) = wary else {
            return self.claim_events(ledger, (batch, &batch.envelopes), manifest, false).await;
        };
        let lots = suspects.lots(ledger, &batch.envelopes).await?;
        let (process, no_positions) = (suspects.process, Batch::default());
        let (mut claimed, mut done) = (HashMap::new(), Vec::new());
        for (index, Lot { events, is_set_aside }) in lots.iter().enumerate() {
            let in_hand = ledger::column(events, suspects::identity);
            crashes::hand_over(ledger, process, &done, &in_hand).await?;
            // The batch counts as handled only with its last lot.
            let positions = if index + 1 == lots.len() { batch } else { &no_positions };
            let result = self.claim_events(ledger, (positions, events), manifest, *is_set_aside).await;
            if result.is_err() {
                // A claim that fails is no death.
                let _ = crashes::hand_over(ledger, process, &[], &[]).await;
            }
            claimed.extend(result?);
            done = in_hand;
        }
        crashes::hand_over(ledger, process, &done, &[]).await.map(|()| claimed)
    }

    fn outcome(claimed: &Self::Claimed, envelope: &Envelope) -> &'static str {
        match envelope.key().and_then(|key| claimed.get(&key)) {
            _ if envelope.replay.is_some() => "replayed",
            Some(outcome) => outcome.into(),
            None => "nothing_new",
        }
    }

    async fn recall(&self, ledger: &Ledger, marks: &[Mark], is_last_reading: bool) -> Result<Recovered, Error> {
        recall::marks(ledger, &self.runtime.policy, marks, is_last_reading).await
    }

    async fn doubt(&self, ledger: &Ledger, findings: Findings) -> Result<i64, Error> {
        recall::doubt(ledger, &self.runtime.policy, findings).await
    }

    async fn prune(&self, ledger: &Ledger) -> Result<bool, Error> {
        self.retention.prune_effect(ledger, Timestamp::now()).await
    }

    async fn export(&self, tx: &mut Transaction) -> Result<(), Error> {
        let (effect, started) = (self.runtime.name.clone(), Instant::now());
        let counts_pending = started >= *self.next_count.lock().unwrap();
        let states =
            Vec::from_iter(Status::UNFINISHED.into_iter().filter(|state| counts_pending || *state != Status::Pending));
        let counts = queue::counts(tx, &states).await?;
        if counts_pending && counts.get(&Status::Pending) > Some(&10_000) {
            *self.next_count.lock().unwrap() =
                started + (started.elapsed() * COUNTING_REST).min(Duration::from_secs(300));
        }
        for status in states {
            metrics::gauge!("hooklatch_actions", "effect" => effect.clone(), "state" => status.word())
                .set(counts.get(&status).copied().unwrap_or_default() as f64);
        }
        let oldest = queue::oldest_waiting(tx).await?;
        let waited = oldest.map_or(0.0, |since| Timestamp::now().duration_since(since).as_secs_f64());
        metrics::gauge!("hooklatch_oldest_waiting_seconds", "effect" => effect.clone()).set(waited);
        metrics::gauge!("hooklatch_erasures_overdue", "effect" => effect.clone())
            .set(requests::overdue_erasures(tx).await? as f64);
        metrics::gauge!("hooklatch_effect_paused", "effect" => effect)
            .set(f64::from(!pauses::current(tx).await?.is_empty()));
        Ok(())
    }
}

impl Claimer {
    /// Claims the events, and with the last of them the positions of `batch`.
    async fn claim_events(
        &self,
        ledger: &Ledger,
        (batch, mut events): (&Batch, &[Envelope]),
        manifest: &Manifest,
        is_set_aside: bool,
    ) -> Result<HashMap<EventKey, Reception>, Error> {
        let (mut claimed, no_positions) = (HashMap::new(), Batch::default());
        loop {
            let commands = self.plan(&mut events, manifest, is_set_aside);
            let positions = if events.is_empty() { batch } else { &no_positions };
            claimed.extend(self.claim_planned(ledger, positions, commands).await?);
            if events.is_empty() {
                return Ok(claimed);
            }
        }
    }

    async fn claim_planned(
        &self,
        ledger: &Ledger,
        batch: &Batch,
        commands: Vec<Command>,
    ) -> Result<HashMap<EventKey, Reception>, Error> {
        let is_careful = self.is_careful.load(Relaxed);
        let result = Box::pin(self.claim_with(ledger, batch, commands, is_careful)).await;
        self.is_careful.store(result.is_err(), Relaxed);
        let slice = match result {
            // If haste was not the cause, the careful claim will fail too, and say why.
            Err(Error::Database(_)) if !is_careful => return Err(Error::Race),
            result => result?,
        };
        let (has_failures, left) = (!slice.changes().attempts.is_empty(), self.expects_failures.load(Relaxed));
        self.expects_failures.store(if has_failures { EXPECT_FAILURES_FOR } else { left.saturating_sub(1) }, Relaxed);
        self.runtime.report(&slice).await;
        consumer::losses(batch).for_each(|_| self.runtime.wake_relay.notify_one());
        let receipts = slice.changes().receipts.iter().filter(|_| telemetry::trace::is_on());
        Ok(receipts.map(|event| (*event, slice.receipts[event].outcome)).collect())
    }

    async fn claim_with(
        &self,
        ledger: &Ledger,
        batch: &Batch,
        commands: Vec<Command>,
        is_careful: bool,
    ) -> Result<Slice, Error> {
        let applies_in_haste = self.in_claim.is_some() && !is_careful && self.expects_failures.load(Relaxed) == 0;
        let tx = ledger.begin_with(if applies_in_haste { transactional::LIMITS } else { "" }).await?;
        let caution = Caution { rules_hash: Some(self.rules_hash), is_hasty: !is_careful, ..Caution::default() };
        let mut turn = transact_with(tx, commands, &self.runtime.policy, Timestamp::now(), caution).await?;
        if let Some(effect) = &self.in_claim {
            transactional::attempt_new(&self.runtime, &**effect, &mut turn, !applies_in_haste).await?;
            if turn.slice().is_unverified {
                recall::own_facts(&self.runtime, &**effect, &mut turn.tx, &batch.envelopes).await?;
            }
        }
        for loss in consumer::losses(batch) {
            facts::relay_again(&mut turn.tx, loss).await?;
        }
        turn.record(batch);
        Ok(turn.commit().await?.1)
    }

    /// Takes events off the front. It is done before the transaction begins, so that it holds no locks. Duplicates are planned
    /// too, as only the ledger knows that they are.
    fn plan(&self, events: &mut &[Envelope], manifest: &Manifest, is_set_aside: bool) -> Vec<Command> {
        // Only large bodies are compressed.
        let is_quick =
            events.len() <= QUICK_BATCH && events.iter().all(|event| event.compression() == Compression::None);
        let mut plan_all = || {
            let (mut commands, mut bytes) = (Vec::with_capacity(events.len()), 0);
            while bytes < PLANNED_BYTES
                && let Some(event) = events.split_off_first()
            {
                let command = self.command(event, manifest, is_set_aside);
                if let Some(Command::Plan(offer) | Command::Replay(offer, _)) = &command {
                    bytes += offer.plans.iter().map(|plan| planner::size(plan, event)).sum::<usize>();
                }
                commands.extend(command);
            }
            commands
        };
        if is_quick { plan_all() } else { tokio::task::block_in_place(plan_all) }
    }

    /// Nothing if the envelope is not the effect's business.
    fn command(&self, event: &Envelope, manifest: &Manifest, is_set_aside: bool) -> Option<Command> {
        let replayed_to = event.replay.as_ref().map_or(&[][..], |replay| &replay.effects);
        if event.key().is_none() || !(replayed_to.is_empty() || replayed_to.contains(&self.key)) {
            return None;
        }
        // A replay is answered even for another source's event, as its runner waits for every effect.
        let planner = &self.runtime.planner;
        let planned = if is_set_aside { planner.fail(event, suspects::REASON) } else { planner.plan(event) };
        let planned = planned.or_else(|| event.replay.as_ref().map(|_| Planned::default()))?;
        // An effect that was added to a running system leaves the past alone, unless a replay or backfill names it.
        let is_named = event.named_effects.contains(&self.key) || !replayed_to.is_empty();
        let start = manifest.starts.get(&event.source).copied().flatten().filter(|_| !is_named);
        let mut offer = planned.offer(Arc::new(event.clone()), start);
        if Guard::Claim.is_off() {
            Arc::make_mut(&mut offer.event).event_key = Key::new_v4().as_bytes().to_vec().into();
            offer.plans.iter_mut().for_each(|plan| plan.key = Key::new_v4().into());
        }
        Some(match &event.replay {
            Some(options) => Command::Replay(offer, Arc::new(replay(options))),
            None => Command::Plan(offer),
        })
    }
}

fn replay(options: &envelope::Replay) -> Replay {
    let (id, key) = (Key::from_slice(&options.id).unwrap_or_default(), |bytes: &Bytes| {
        EffectKey::from(Key::from_slice(bytes).unwrap_or_default())
    });
    let versions = options.redo_versions.iter().copied().map(Some).chain(std::iter::repeat(None));
    Replay {
        id: id.into(),
        began_at: options.began_at().unwrap_or(Timestamp::MAX),
        is_preview: options.dry_run,
        replaces_version: options.replaces_version,
        only: options.only.iter().map(key).collect(),
        redo: BTreeMap::from_iter(options.redo.iter().map(key).zip(versions)),
    }
}
