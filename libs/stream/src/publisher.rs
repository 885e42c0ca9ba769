use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use envelope::{Envelope, Message};
use telemetry::{Condition, Shutdown, trace::Traced};
use tokio::time::timeout;
use tracing::Span;

use crate::{Error, Outgoing, Stream};

/// Slack, the least patient sender, waits 3 seconds for its answer.
pub(crate) const DEADLINE: Duration = Duration::from_millis(2500);

/// Below this, compressing would cost ingress more than it saves the broker.
const COMPRESS_ABOVE: usize = 16 << 10;

const INSPECT_EVERY: Duration = Duration::from_secs(1);

/// Publishes to a stream only while it is known to keep what it acknowledges.
pub struct Publisher {
    stream: Arc<dyn Stream>,
    /// The broker's limit on an envelope, once the stream has passed inspection.
    limit: Mutex<Option<usize>>,
}

impl Publisher {
    pub fn new(stream: Arc<dyn Stream>) -> Self {
        Self { stream, limit: Mutex::default() }
    }

    /// Starts the span of an envelope's publishing, to which `place` gives its parent or links, and has the envelope
    /// carry it. The caller keeps the span until the broker has answered.
    pub fn trace(&self, envelope: &mut Envelope, place: impl FnOnce(Span) -> Span) -> Span {
        let (system, name) = self.stream.destination();
        let span = place(telemetry::span!(
            format_args!("send {name}"),
            "producer",
            messaging.system = system,
            messaging.operation.name = "send",
            "messaging.operation.type" = "send",
            messaging.destination.name = name,
            messaging.message.id = %envelope.delivery(),
            source = envelope.source,
            event.id = envelope.event_id,
            "event.type" = envelope.event_type
        ));
        envelope.traceparent = span.traceparent();
        span
    }

    /// Takes time for a large body, so it is apart from [`Publisher::publish`] and its deadline.
    pub fn encode(mut envelope: Envelope) -> Outgoing {
        if envelope.body.len() > COMPRESS_ABOVE {
            envelope.compress();
        }
        Outgoing {
            key: envelope.key().map_or_else(|| *envelope.delivery(), |key| *key),
            bytes: envelope.encode_to_vec().into(),
        }
    }

    /// Returns within the deadline. If one envelope is too large, none is published.
    pub async fn publish(&self, envelopes: Vec<Outgoing>) -> Result<(), Error> {
        let publish = async {
            let known = *self.limit.lock().unwrap();
            let limit = match known {
                Some(limit) => limit,
                None => self.inspect().await?,
            };
            match envelopes.iter().map(|envelope| envelope.bytes.len()).find(|size| *size > limit) {
                Some(size) => Err(Error::TooLarge { size, limit }),
                None => self.stream.publish(envelopes).await,
            }
        };
        timeout(DEADLINE, publish)
            .await
            .unwrap_or_else(|_| Err(Error::Unavailable("no acknowledgement in time".into())))
    }

    /// Keeps `condition` and the verdict on the stream current.
    pub async fn watch(&self, condition: Condition, shutdown: Shutdown) {
        let watch = async {
            loop {
                match self.inspect().await {
                    Ok(_) => condition.ok(),
                    Err(error) => condition.failing(error.to_string()),
                }
                tokio::time::sleep(INSPECT_EVERY).await;
            }
        };
        shutdown.run_until_cancelled(watch).await;
    }

    async fn inspect(&self) -> Result<usize, Error> {
        let limit = self.stream.inspect().await.map(|extent| extent.max_envelope);
        // An unanswered question is no verdict: publishing may still work, and will say so itself if not.
        if !matches!(limit, Err(Error::Unavailable(_))) {
            *self.limit.lock().unwrap() = limit.as_ref().ok().copied();
        }
        limit
    }
}
