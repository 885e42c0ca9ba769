//! Claim, then acknowledge.

use std::{sync::Arc, time::Duration};

use envelope::{Batch, Envelope};
use ledger::{Ledger, Transaction, manifest::Manifest, marks::Mark, restores::Recovered};
use stream::{Stream, Subscription};
use telemetry::{
    Condition, Shutdown,
    trace::{self, Traced},
};
use tracing::Span;

use crate::{Consumer, Error, Findings, in_time};

/// How long the next batch gathers after one that had only marks. A busy effect publishes hundreds of such messages a second,
/// and a transaction for each, in every consumer, would cost more than the marks themselves.
const GATHER_MARKS: Duration = Duration::from_millis(25);

/// What a consumer writes for a batch.
pub trait Claim: Send + Sync + 'static {
    type Claimed: Send;

    /// How long to let the next batch gather after one of `size` that left nothing waiting. A transaction costs as much as
    /// dozens of events in it, so a busy consumer that never waited would spend most of its time on small ones.
    fn gather(size: usize) -> Duration;

    /// Claims the batch in one transaction, and records its positions there. It may be called again with the same batch,
    /// whether or not the first transaction committed. `manifest` is as it was when the consumer joined the stream.
    fn claim(
        &self,
        ledger: &Ledger,
        batch: &Batch,
        manifest: &Manifest,
    ) -> impl Future<Output = Result<Self::Claimed, ledger::Error>> + Send;

    /// A word for what came of one envelope, for its span.
    fn outcome(claimed: &Self::Claimed, envelope: &Envelope) -> &'static str;

    /// Applies those of the consumer's marks that a restore has made its ledger forget. It gets each mark once before the
    /// lost events are claimed again, and once after.
    fn recall(
        &self,
        ledger: &Ledger,
        marks: &[Mark],
        is_last_reading: bool,
    ) -> impl Future<Output = Result<Recovered, ledger::Error>> + Send;

    /// Ends a recovery by putting in doubt whatever may have happened without a mark. Gives how many actions a restore has
    /// left unknown.
    fn doubt(&self, _: &Ledger, _: Findings) -> impl Future<Output = Result<i64, ledger::Error>> + Send {
        async { Ok(0) }
    }

    /// Forgets a small batch of what has expired, and gives whether there may be more.
    fn prune(&self, ledger: &Ledger) -> impl Future<Output = Result<bool, ledger::Error>> + Send;

    /// Sets the gauges that are read from the ledger.
    fn export(&self, tx: &mut Transaction) -> impl Future<Output = Result<(), ledger::Error>> + Send;
}

/// Whenever it cannot claim, a consumer leaves the stream, so that it holds no messages that another process could.
pub(crate) async fn run(
    consumer: Consumer,
    claim: Arc<impl Claim>,
    stream: Arc<dyn Stream>,
    condition: Condition,
    shutdown: Shutdown,
) {
    let mut delays = telemetry::reconnect_delays();
    loop {
        // Anew each time, as the last connection may have gone silent.
        let consumer = Consumer { ledger: consumer.ledger.for_claims(), ..consumer.clone() };
        let Some(joined) = shutdown.run_until_cancelled(consumer.join(&*stream)).await else { return };
        let result = async {
            let (mut subscription, manifest) = joined?;
            condition.ok();
            let followed = consumer
                .follow(&*stream, &mut *subscription, &*claim, &manifest, &shutdown, || {
                    delays = telemetry::reconnect_delays()
                })
                .await;
            subscription.close().await;
            followed
        };
        if let Err(error) = result.await {
            condition.failing(error.to_string());
        }
        shutdown.run_until_cancelled(tokio::time::sleep(delays.next().unwrap_or_default())).await;
    }
}

impl Consumer {
    async fn join(&self, stream: &dyn Stream) -> Result<(Box<dyn Subscription>, Manifest), Error> {
        let manifest = in_time(async { self.own_manifest(&mut self.ledger.begin().await?).await }).await?;
        Ok((stream.subscribe(&self.name).await?, manifest))
    }

    async fn follow<C: Claim>(
        &self,
        stream: &dyn Stream,
        subscription: &mut dyn Subscription,
        claim: &C,
        manifest: &Manifest,
        shutdown: &Shutdown,
        mut on_progress: impl FnMut(),
    ) -> Result<(), Error> {
        while let Some(batch) = shutdown.run_until_cancelled(subscription.next()).await {
            let batch = batch?;
            let spans = self.spans(stream, &batch.envelopes);
            let claimed = ledger::retry_races(|| in_time(claim.claim(&self.ledger, &batch, manifest))).await?;
            self.report::<C>(&batch, &spans, &claimed);
            drop(spans);
            // Only now: acknowledged before the commit, a crash would lose the batch.
            subscription.acknowledge().await;
            on_progress();
            let has_only_marks = batch.envelopes.is_empty() && !batch.marks.is_empty();
            let wait = C::gather(batch.envelopes.len()).max(if has_only_marks { GATHER_MARKS } else { Duration::ZERO });
            if !batch.is_behind() && !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        Ok(())
    }

    fn report<C: Claim>(&self, batch: &Batch, spans: &[Span], claimed: &C::Claimed) {
        spans
            .iter()
            .zip(&batch.envelopes)
            .for_each(|(span, envelope)| span.outcome(C::outcome(claimed, envelope), false));
        if let count @ 1.. = batch.misdated {
            tracing::warn!(
                consumer = self.name,
                count,
                "corrected times of receipt that cannot be right; set the clock of ingress"
            );
        }
        if let count @ 1.. = batch.undecodable.len() {
            metrics::counter!("hooklatch_undecodable_total", "consumer" => self.name.clone()).increment(count as u64);
            tracing::warn!(
                consumer = self.name,
                count,
                "passed over messages that are not envelopes; see the table `undecodable`"
            );
        }
    }

    /// One in each envelope's own trace, and then for several envelopes one that links them.
    fn spans(&self, stream: &dyn Stream, envelopes: &[Envelope]) -> Vec<Span> {
        if !trace::is_on() {
            return Vec::new();
        }
        let (system, name) = stream.destination();
        let span = |envelope: Option<&Envelope>| {
            telemetry::span!(
                format_args!("process {name}"),
                "consumer",
                messaging.system = system,
                messaging.operation.name = "process",
                "messaging.operation.type" = "process",
                messaging.destination.name = name,
                messaging.consumer.group.name = self.name,
                messaging.batch.message_count = envelope.is_none().then_some(envelopes.len() as i64),
                effect = self.name.strip_prefix("effect-"),
                source = envelope.map(|envelope| envelope.source.as_str()),
                event.id = envelope.map(|envelope| envelope.event_id.as_str()),
                "event.type" = envelope.map(|envelope| envelope.event_type.as_str())
            )
        };
        let batch = (envelopes.len() > 1)
            .then(|| span(None).linked_to(envelopes.iter().map(|envelope| envelope.traceparent.as_str())));
        envelopes.iter().map(|envelope| span(Some(envelope)).child_of(&envelope.traceparent)).chain(batch).collect()
    }
}
