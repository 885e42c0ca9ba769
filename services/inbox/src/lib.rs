//! The inbox keeps every delivery and each event's payload, and quarantines what a person should see.
//! Effects do not wait for it: each makes its own claim.

mod recall;
mod verdict;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use consumer::{Claim, Consumer, Shared};
use envelope::{Batch, DeliveryId, Envelope, Key, Origin};
use jiff::Timestamp;
use ledger::{
    Ledger, Schema, Transaction,
    inbox::{self, Entry, Verdict},
    manifest::Manifest,
    marks::Mark,
    names::Names,
    restores::Recovered,
};
use stream::Stream;
use telemetry::Process;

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
    let marks = consumer.marks(&stream);
    consumer.start(Inbox { shared: shared.clone() }, (stream, marks), true, process);
}

struct Inbox {
    shared: Shared,
}

impl Claim for Inbox {
    /// The verdict on each delivery that is newly on record.
    type Claimed = HashMap<DeliveryId, Verdict>;

    /// No effect waits for the inbox.
    fn gather(_: usize) -> Duration {
        Duration::from_millis(100)
    }

    async fn claim(&self, ledger: &Ledger, batch: &Batch, _: &Manifest) -> Result<Self::Claimed, ledger::Error> {
        // A replay comes from here, and is not another delivery.
        let deliveries = Vec::from_iter(batch.envelopes.iter().filter(|envelope| envelope.origin() != Origin::Replay));
        let mut tx = ledger.begin().await?;
        let entries = verdict::judge(&deliveries, inbox::read(&mut tx, &deliveries).await?);
        inbox::commit(tx, &entries, batch, Timestamp::now()).await?;
        report(&entries);
        Ok(entries.iter().map(|entry| (entry.delivery.delivery(), entry.verdict)).collect())
    }

    fn outcome(verdicts: &Self::Claimed, envelope: &Envelope) -> &'static str {
        verdicts.get(&envelope.delivery()).map_or("nothing_new", Into::into)
    }

    async fn recall(&self, ledger: &Ledger, marks: &[Mark], _: bool) -> Result<Recovered, ledger::Error> {
        recall::marks(ledger, marks).await
    }

    async fn prune(&self, ledger: &Ledger) -> Result<bool, ledger::Error> {
        self.shared.retention.prune_inbox(ledger, Timestamp::now()).await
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

fn report(entries: &[Entry]) {
    let mut counts = BTreeMap::<(_, &str), u64>::new();
    for Entry { delivery: envelope, verdict, .. } in entries {
        let (delivery, source, word) = (envelope.delivery(), &envelope.source, <&str>::from(verdict));
        if matches!(verdict, Verdict::Changed | Verdict::Unusable) {
            let trace_id = telemetry::trace::id(&envelope.traceparent);
            tracing::warn!(source, verdict = word, %delivery, trace_id, "a delivery is quarantined");
        }
        *counts.entry((source, word)).or_default() += 1;
    }
    for ((source, verdict), count) in counts {
        metrics::counter!("hooklatch_deliveries_total", "source" => source.clone(), "verdict" => verdict)
            .increment(count);
    }
}
