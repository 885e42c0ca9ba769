//! The inbox keeps every delivery and each event's payload, and quarantines what a person should see.
//! Effects do not wait for it: each makes its own claim.

mod verdict;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use consumer::{Claim, Consumer, Shared};
use envelope::{Envelope, Key, Origin};
use jiff::Timestamp;
use ledger::{
    Schema, Transaction,
    erasures::Tombstones,
    inbox::{self, Verdict},
    journal,
    manifest::Manifest,
    names::Names,
    payloads,
};
use stream::Stream;
use telemetry::Process;

const CHANGED: &str = "the event ID was seen before with other content; the first version stands";

/// `effects` are recorded here because a renamed effect has no ledger of its own that could notice.
pub fn consumer(shared: &Shared, effects: Names) -> Result<Consumer, config::Fault> {
    let mut names = consumer::shared_names(&shared.sources);
    names.entries.extend(effects.entries);
    names.retired.extend(effects.retired);
    Ok(Consumer {
        name: "inbox".into(),
        ledger: shared.database.inbox()?,
        schemas: vec![Schema::JOURNAL, Schema::INBOX],
        rules_hash: Key::nil(),
        names,
        sources: Vec::new(),
    })
}

pub fn start(consumer: Consumer, shared: &Shared, stream: Arc<dyn Stream>, process: &mut Process) {
    consumer.start(Inbox { shared: shared.clone() }, stream, true, process);
}

struct Inbox {
    shared: Shared,
}

impl Claim for Inbox {
    type Prepared = ();
    /// The verdict on each delivery that is newly on record.
    type Claimed = HashMap<Key, &'static str>;

    /// No effect waits for the inbox.
    fn gather(_: usize) -> Duration {
        Duration::from_millis(100)
    }

    fn prepare(&self, _: &[Envelope]) {}

    async fn claim(
        &self,
        tx: &mut Transaction,
        envelopes: &[Envelope],
        (): (),
        _: &Manifest,
    ) -> Result<Self::Claimed, ledger::Error> {
        // A replay comes from here, and is not another delivery. The broker may bring one delivery twice in a batch.
        let mut seen = HashSet::new();
        let deliveries = envelopes.iter().filter(|envelope| envelope.origin() != Origin::Replay);
        let deliveries: Vec<_> = deliveries.filter(|delivery| seen.insert(delivery.delivery())).collect();

        // An erased person's event still claims its key, so that nothing asks for it again, but leaves nothing else.
        let tombstones = Tombstones::of(tx, envelopes).await?;
        let (erased, mut deliveries): (Vec<_>, Vec<_>) =
            deliveries.into_iter().partition(|delivery| tombstones.cover(delivery));
        let erased = ledger::column(&erased, |delivery| Envelope { object_id: String::new(), ..(*delivery).clone() });
        deliveries.extend(&erased);

        let mut keys = HashSet::new();
        let candidates: Vec<_> =
            deliveries.iter().copied().filter(|delivery| delivery.key().is_some_and(|key| keys.insert(key))).collect();
        let won = inbox::claim(tx, &candidates).await?;
        let (first, others): (Vec<_>, Vec<_>) =
            deliveries.into_iter().partition(|delivery| won.contains(&delivery.delivery()));
        let (later, quarantined) = record_later(tx, &others, &tombstones).await?;
        let kept = first.iter().copied().filter(|delivery| !tombstones.cover(delivery)).chain(quarantined);
        payloads::add(tx, &Vec::from_iter(kept)).await?;

        let later = later.into_iter().map(|(delivery, verdict)| (delivery, verdict.word()));
        let all = Vec::from_iter(first.into_iter().map(|delivery| (delivery, "first")).chain(later));
        let counts = all.iter().map(|(delivery, verdict)| (delivery.received(), delivery.source.as_str(), *verdict));
        journal::Counts::from_iter(counts).add(tx).await?;
        Ok(all.into_iter().map(|(delivery, verdict)| (delivery.delivery(), verdict)).collect())
    }

    fn committed(&self, envelopes: &[Envelope], mut verdicts: Self::Claimed) {
        let mut counts = BTreeMap::<_, u64>::new();
        for envelope in envelopes {
            let (delivery, source) = (envelope.delivery(), &envelope.source);
            let Some(verdict) = verdicts.remove(&delivery) else { continue };
            if matches!(verdict, "changed" | "unusable") {
                let trace_id = telemetry::trace::id(&envelope.traceparent);
                tracing::warn!(source, verdict, %delivery, trace_id, "a delivery is quarantined");
            }
            *counts.entry((source, verdict)).or_default() += 1;
        }
        for ((source, verdict), count) in counts {
            metrics::counter!("hooklatch_deliveries_total", "source" => source.clone(), "verdict" => verdict)
                .increment(count);
        }
    }

    fn outcome(verdicts: &Self::Claimed, envelope: &Envelope) -> &'static str {
        verdicts.get(&envelope.delivery()).unwrap_or(&"nothing_new")
    }

    async fn prune(&self, tx: &mut Transaction) -> Result<bool, ledger::Error> {
        self.shared.retention.prune_inbox(tx, Timestamp::now()).await
    }

    async fn export(&self, tx: &mut Transaction) -> Result<(), ledger::Error> {
        metrics::gauge!("hooklatch_quarantine_open").set(inbox::open_quarantine(tx).await? as f64);
        for source in self.shared.sources.iter() {
            let is_silent = match source.silent_after {
                Some(time) => inbox::is_silent(tx, &source.scope, Timestamp::now() - time).await?,
                None => false,
            };
            metrics::gauge!("hooklatch_source_silent", "source" => source.name.clone()).set(f64::from(is_silent));
        }
        Ok(())
    }
}

/// Records the deliveries that claimed nothing. Gives those that are new, and those that went into quarantine.
async fn record_later<'e>(
    tx: &mut Transaction,
    deliveries: &[&'e Envelope],
    tombstones: &Tombstones,
) -> Result<(Vec<(&'e Envelope, Verdict)>, Vec<&'e Envelope>), ledger::Error> {
    if deliveries.is_empty() {
        return Ok(Default::default());
    }
    let claimed = inbox::claimed(tx, &Vec::from_iter(deliveries.iter().filter_map(|delivery| delivery.key()))).await?;
    let judge = |delivery: &&'e Envelope| {
        Some((*delivery, verdict::of(delivery, delivery.key().and_then(|key| claimed.get(&key)))?))
    };
    let mut later: Vec<_> = deliveries.iter().filter_map(judge).collect();
    let added = inbox::add_deliveries(tx, &later).await?;
    later.retain(|(delivery, _)| added.contains(&delivery.delivery()));

    let reason = |(delivery, verdict): &(&'e Envelope, Verdict)| match verdict {
        Verdict::Duplicate => None,
        Verdict::Changed => Some((*delivery, CHANGED)),
        Verdict::Unusable => Some((*delivery, delivery.quarantine_reason.as_str())),
    };
    let suspects: Vec<_> =
        later.iter().filter(|(delivery, _)| !tombstones.cover(delivery)).filter_map(reason).collect();
    let entered = if suspects.is_empty() { HashSet::new() } else { inbox::quarantine(tx, &suspects).await? };
    let quarantined =
        suspects.into_iter().map(|(delivery, _)| delivery).filter(|delivery| entered.contains(&delivery.delivery()));
    Ok((later, quarantined.collect()))
}
