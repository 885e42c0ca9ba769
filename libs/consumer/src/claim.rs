//! Claim, then acknowledge.

use std::sync::Arc;

use envelope::{Batch, Envelope};
use ledger::{Transaction, journal, manifest::Manifest};
use stream::{Stream, Subscription};
use telemetry::{Condition, Shutdown};

use crate::{Consumer, Error, in_time};

/// What a consumer writes for a batch.
pub trait Claim: Send + Sync + 'static {
    type Prepared: Send;
    type Claimed: Send;

    /// The work that needs no database. It is done first, so that it holds no locks.
    fn prepare(&self, envelopes: &[Envelope]) -> Self::Prepared;

    /// May be called again with the same envelopes, whether or not the first transaction committed.
    fn claim(
        &self,
        tx: &mut Transaction,
        envelopes: &[Envelope],
        prepared: Self::Prepared,
        manifest: &Manifest,
    ) -> impl Future<Output = Result<Self::Claimed, ledger::Error>> + Send;

    /// For what must not happen unless the claim is committed, such as counting it.
    fn committed(&self, claimed: Self::Claimed);
}

/// Whenever it cannot claim, a consumer leaves the stream, so that it holds no messages that another process could.
pub(crate) async fn run(
    consumer: Consumer,
    claim: impl Claim,
    stream: Arc<dyn Stream>,
    condition: Condition,
    shutdown: Shutdown,
) {
    let mut delays = telemetry::reconnect_delays();
    while let Some(joined) = shutdown.run_until_cancelled(consumer.join(&*stream)).await {
        let result = async {
            let mut subscription = joined?;
            condition.ok();
            let followed =
                consumer.follow(&mut *subscription, &claim, &shutdown, || delays = telemetry::reconnect_delays()).await;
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
    async fn join(&self, stream: &dyn Stream) -> Result<Box<dyn Subscription>, Error> {
        in_time(async { self.begin().await.map(drop) }).await?;
        Ok(stream.subscribe(&self.name).await?)
    }

    async fn follow(
        &self,
        subscription: &mut dyn Subscription,
        claim: &impl Claim,
        shutdown: &Shutdown,
        mut on_progress: impl FnMut(),
    ) -> Result<(), Error> {
        while let Some(batch) = shutdown.run_until_cancelled(subscription.next()).await {
            let batch = batch?;
            // Each lost race means that a rival committed, so this ends.
            while let Err(error) = in_time(self.commit(&batch, claim, claim.prepare(&batch.envelopes))).await {
                if !matches!(&error, Error::Ledger(error) if error.is_race()) || shutdown.is_cancelled() {
                    return Err(error);
                }
            }
            // Only now: acknowledged before the commit, a crash would lose the batch.
            subscription.acknowledge().await;
            on_progress();
        }
        Ok(())
    }

    async fn commit<C: Claim>(&self, batch: &Batch, claim: &C, prepared: C::Prepared) -> Result<(), Error> {
        let (mut tx, manifest) = self.begin().await?;
        let claimed = claim.claim(&mut tx, &batch.envelopes, prepared, &manifest).await?;
        journal::record(&mut tx, batch).await?;
        tx.commit().await?;

        claim.committed(claimed);
        if let count @ 1.. = batch.undecodable.len() {
            metrics::counter!("hooklatch_undecodable_total", "consumer" => self.name.clone()).increment(count as u64);
            tracing::warn!(
                consumer = self.name,
                count,
                "passed over messages that are not envelopes; see the table `undecodable`"
            );
        }
        Ok(())
    }

    /// A process with old rules would give an event a receipt without the action that a new rule wants.
    async fn begin(&self) -> Result<(Transaction, Manifest), Error> {
        let mut tx = self.ledger.begin().await?;
        let manifest = self.manifest(&mut tx).await?;
        if manifest.rules_hash == self.rules_hash { Ok((tx, manifest)) } else { Err(Error::OtherRules) }
    }
}
