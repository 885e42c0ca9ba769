//! The fetcher brings in what nobody pushes: backfills, polls, and the events in an application's outbox.
//! Each moves its place on only after the broker's acknowledgement, so a crash repeats events and loses none.

mod feed;
mod outbox;
mod progress;

use std::{sync::Arc, time::Duration};

use consumer::Shared;
use envelope::Envelope;
use jiff::Timestamp;
use provider_api::Api;
use stream::{Publisher, Stream};
use telemetry::{Condition, Process, Shutdown};

pub use crate::outbox::Outbox;

/// Small enough for the broker to acknowledge within the publisher's deadline.
const PUBLISH_BYTES: usize = 1 << 20;

pub fn start(
    shared: &Shared,
    outboxes: &[Outbox],
    stream: Arc<dyn Stream>,
    process: &mut Process,
) -> anyhow::Result<()> {
    let (publisher, inbox) = (Arc::new(Publisher::new(stream)), shared.database.inbox()?);
    for source in shared.sources.iter() {
        metrics::gauge!("hooklatch_fetch_failing", "source" => source.name.clone()).set(0);
        if let Some(api) = Api::of(source)? {
            let feed = feed::Feed { api, inbox: inbox.clone(), publisher: publisher.clone() };
            process.spawn(
                feed.run(process.health.condition(format!("{} fetches", source.name), true), process.shutdown.clone()),
            );
        }
    }
    for outbox in outboxes {
        let condition = process.health.condition(format!("{} outbox", outbox.source.name), true);
        process.spawn(outbox.relay(publisher.clone())?.run(condition, process.shutdown.clone()));
    }
    let (condition, shutdown) = (process.health.condition("fetcher stream", true), process.shutdown.clone());
    process.spawn(async move { publisher.watch(condition, shutdown).await });
    Ok(())
}

/// Takes steps until the process stops. Each gives how long to wait before the next.
async fn repeat<F>(step: impl Fn() -> F, condition: Condition, shutdown: Shutdown)
where
    F: Future<Output = anyhow::Result<Duration>>,
{
    let steps = async {
        loop {
            let wait = consumer::in_time(step()).await;
            match &wait {
                Ok(_) => condition.ok(),
                Err(error) => condition.failing(error.to_string()),
            }
            tokio::time::sleep(wait.unwrap_or(Duration::from_secs(1))).await;
        }
    };
    shutdown.run_until_cancelled(steps).await;
}

/// Does for these envelopes what ingress does for a request's.
async fn publish(publisher: &Publisher, envelopes: Vec<Envelope>) -> Result<(), stream::Error> {
    let (mut outgoing, mut spans, last) = (Vec::new(), Vec::new(), envelopes.len());
    let mut size = 0;
    for (count, mut envelope) in (1..).zip(envelopes) {
        envelope.stamp(Timestamp::now());
        spans.push(publisher.trace(&mut envelope, |span| span));
        size += envelope.body.len();
        outgoing.push(Publisher::encode(envelope));
        if size >= PUBLISH_BYTES || count == last {
            publisher.publish(std::mem::take(&mut outgoing)).await?;
            size = 0;
        }
    }
    Ok(())
}
