use std::time::Duration;

use async_nats::{
    Client, Subject,
    jetstream::{self, AckKind, consumer::PullConsumer},
};
use async_trait::async_trait;
use bytes::Bytes;
use envelope::{Batch, Position};
use futures_util::{FutureExt, StreamExt};

use super::{FRAMING, bundle::unpack, timestamp, unavailable};
use crate::{Error, Extent, Subscription};

/// Messages on their way to one process. If it dies, they wait for the takeover time.
const PREFETCH: usize = 64;
const PREFETCH_BYTES: usize = 8 << 20;

pub(super) struct Pull {
    client: Client,
    messages: jetstream::consumer::pull::Stream,
    stream_id: String,
    /// Where to acknowledge each message of the last batch.
    unacknowledged: Vec<Subject>,
    last_sequence: u64,
}

impl Pull {
    pub async fn start(client: Client, consumer: &PullConsumer, extent: Extent) -> Result<Self, Error> {
        let messages = (consumer.stream().max_messages_per_batch(PREFETCH))
            // A message larger than this would never be delivered.
            .max_bytes_per_batch(PREFETCH_BYTES.max(extent.max_envelope + 8 * FRAMING))
            .expires(Duration::from_secs(10))
            .heartbeat(Duration::from_secs(1));
        let messages = messages.messages().await.map_err(unavailable)?;
        Ok(Self { client, messages, stream_id: extent.stream_id, unacknowledged: Vec::new(), last_sequence: 0 })
    }

    fn add(&mut self, batch: &mut Batch, message: jetstream::Message) -> Result<(), Error> {
        let info = message.info().map_err(|error| Error::Unavailable(error.to_string()))?;
        // The consumer was made again under us, and perhaps the stream too. Its ID has to be read anew.
        if std::mem::replace(&mut self.last_sequence, info.consumer_sequence) > info.consumer_sequence {
            return Err(Error::Unavailable("the consumer has started over".into()));
        }
        let stored_at = timestamp(info.published.unix_timestamp_nanos());
        let position = Position { partition: 0, offset: info.stream_sequence as i64, stored_at };
        batch.has_more = info.pending > 0;
        self.unacknowledged.extend(message.reply.clone());
        unpack(batch, position, &message.payload);
        Ok(())
    }

    async fn answer(client: &Client, replies: Vec<Subject>, answer: AckKind) {
        for reply in replies {
            let _ = client.publish(reply, Bytes::from(answer)).await;
        }
    }
}

#[async_trait]
impl Subscription for Pull {
    async fn next(&mut self) -> Result<Batch, Error> {
        let mut batch = Batch::new(&self.stream_id);
        let mut next = Some(self.messages.next().await);
        while let Some(message) = next {
            let message = message.ok_or_else(|| Error::Unavailable("the subscription ended".into()))?;
            self.add(&mut batch, message.map_err(unavailable)?)?;
            // Unconstrained, or the runtime's fairness would end the batch while messages are waiting.
            next =
                (!batch.is_full()).then(|| tokio::task::unconstrained(self.messages.next()).now_or_never()).flatten();
        }
        Ok(batch)
    }

    async fn acknowledge(&mut self) {
        Self::answer(&self.client, std::mem::take(&mut self.unacknowledged), AckKind::Ack).await;
    }

    async fn close(self: Box<Self>) {
        let Self { client, mut messages, mut unacknowledged, .. } = *self;
        while let Some(Some(Ok(message))) = tokio::task::unconstrained(messages.next()).now_or_never() {
            unacknowledged.extend(message.reply.clone());
        }
        drop(messages);
        // The short delay lets the server see that this process has left, or it would hand the messages straight back.
        let hand_back = async {
            Self::answer(&client, unacknowledged, AckKind::Nak(Some(Duration::from_millis(100)))).await;
            client.flush().await
        };
        let _ = tokio::time::timeout(Duration::from_secs(1), hand_back).await;
    }
}
