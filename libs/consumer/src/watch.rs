//! Keeps an eye on a consumer's ledger, backlog and losses, whether or not it is able to claim.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use ledger::{journal, manifest, restores, retention};
use stream::{Extent, Stream};
use telemetry::{Condition, Shutdown};

use crate::{
    Claim, Consumer, Error, gaps, in_time, loss, recovery,
    rewrites::{self, Checked},
};

const CHECK_LEDGER_EVERY: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_secs(300);
const CHECK_STREAM_EVERY: Duration = Duration::from_secs(5);

pub(crate) async fn run(
    consumer: Consumer,
    claim: Arc<impl Claim>,
    stream: Arc<dyn Stream>,
    (condition, recovery): (Condition, Condition),
    shutdown: Shutdown,
) {
    let ledger = async {
        loop {
            match in_time(async { consumer.manifest(&mut consumer.ledger.begin().await?).await }).await {
                Ok(_) => condition.ok(),
                Err(error) => condition.failing(error.to_string()),
            }
            tokio::time::sleep(CHECK_LEDGER_EVERY).await;
        }
    };
    let losses = async {
        let (mut earlier, mut checked) = (None, Checked::new());
        loop {
            consumer.export_backlog(&*stream).await;
            // The conditions already report a broker or database that is down.
            earlier = in_time(consumer.record_gaps(&*stream, earlier, &mut checked)).await.ok();
            if let Some(retention) = earlier.as_ref().and_then(|extent| extent.retention) {
                metrics::gauge!("hooklatch_stream_retention_seconds", "consumer" => consumer.name.clone())
                    .set(retention);
            }
            let _ = in_time(async { claim.export(&mut consumer.ledger.begin().await?).await }).await;
            let _ = in_time(consumer.sort_terms()).await;
            tokio::time::sleep(CHECK_STREAM_EVERY).await;
        }
    };
    let retention = async {
        loop {
            // Even with much to forget, it leaves the database to the claims most of the time.
            let wait = match in_time(claim.prune(&consumer.ledger)).await {
                Ok(true) => PRUNE_EVERY / 3000,
                Ok(false) => PRUNE_EVERY,
                // The failure is on record in the ledger, if that can be reached at all.
                Err(_) => PRUNE_EVERY / 10,
            };
            tokio::time::sleep(wait).await;
        }
    };
    let recovery = Box::pin(recovery::run(&consumer, &*claim, &*stream, &recovery));
    shutdown.run_until_cancelled(async { tokio::join!(ledger, losses, retention, recovery) }).await;
}

impl Consumer {
    /// Claims leave this for later, in order to be quick.
    async fn sort_terms(&self) -> Result<(), ledger::Error> {
        let mut tx = self.ledger.begin().await?;
        ledger::search::sort(&mut tx, Timestamp::now()).await?;
        tx.commit().await
    }

    async fn export_backlog(&self, stream: &dyn Stream) {
        let Ok(backlog) = stream.backlog(&self.name).await else { return };
        let age = backlog.oldest.map_or(0.0, |oldest| Timestamp::now().duration_since(oldest).as_secs_f64().max(0.0));
        let labels = [("consumer", self.name.clone())];
        metrics::gauge!("hooklatch_lag_messages", &labels).set(backlog.messages as f64);
        metrics::gauge!("hooklatch_backlog_age_seconds", &labels).set(age);
    }

    async fn record_gaps(
        &self,
        stream: &dyn Stream,
        earlier: Option<Extent>,
        checked: &mut Checked,
    ) -> Result<Extent, Error> {
        let Some(earlier) = earlier else { return Ok(stream.inspect().await?) };
        // Before the spans are read, as a message is acknowledged after its commit.
        let acknowledged = stream.acknowledged(&self.name).await.unwrap_or_default();
        let mut tx = self.ledger.begin().await?;
        self.manifest(&mut tx).await?;
        // A recovery has to see the holes before they are filled in as gaps.
        let is_verified = restores::unverified(&mut tx).await?.is_none();
        let since = manifest::began(&mut tx).await?;
        let recorded = if is_verified { journal::take_spans(&mut tx).await? } else { None };
        let current = stream.inspect().await?;

        let mut found = Vec::new();
        if let Some(mut recorded) = recorded {
            if earlier.stream_id != current.stream_id {
                return Ok(current);
            }
            found = tx.during(rewrites::find((stream, &self.name), &current, &mut recorded, checked)).await??;
            let is_forgotten = |stretch: &restores::Stretch| {
                acknowledged.get(&stretch.partition).is_some_and(|acknowledged| stretch.offsets.start < *acknowledged)
            };
            if recovery::compare(&recorded, &current, &acknowledged).unread.iter().any(is_forgotten) {
                restores::suspect(&mut tx).await?;
            }
            let (kept, expired) = gaps::find(recorded, &earlier, &current, since, Timestamp::now());
            journal::add_spans(&mut tx, &current.stream_id, &kept).await?;
            found.extend(expired);
        }
        for gap in &found {
            journal::add_gap(&mut tx, gap).await?;
        }
        let lost = found.iter().filter(|gap| gap.kind != "expired");
        if let Some(times) = lost.clone().map(|gap| gap.after).min().zip(lost.map(|gap| gap.before).max()) {
            loss::tell(stream, times).await?;
        }
        let open = journal::open_gaps(&mut tx).await?;
        let restores = restores::unacknowledged(&mut tx).await?;
        let is_pruning_failing = retention::failure(&mut tx).await?.is_some();
        tx.commit().await?;

        metrics::gauge!("hooklatch_pruning_failing", "consumer" => self.name.clone())
            .set(f64::from(is_pruning_failing));
        metrics::gauge!("hooklatch_gaps", "consumer" => self.name.clone()).set(open as f64);
        metrics::gauge!("hooklatch_restores", "consumer" => self.name.clone()).set(restores as f64);
        for gap in found {
            let (after, before) = (gap.after.to_string(), gap.before.to_string());
            tracing::error!(
                consumer = self.name,
                kind = gap.kind,
                messages = gap.messages,
                after,
                before,
                "gap: the stream lost messages that this consumer may not have read"
            );
        }
        Ok(current)
    }
}
