use std::time::{Duration, Instant};

use async_nats::{
    Client, Subject,
    jetstream::{
        self, AckKind,
        consumer::{PullConsumer, pull},
    },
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

const EXPIRES: Duration = Duration::from_secs(10);

/// When the client library has had no reason to ask for messages for this long, it asks anyway, however many it still holds.
/// So they pile up in a consumer that takes less than one request's worth in this time. Such a consumer hands them back.
const ASKS_ANYWAY_AFTER: Duration = Duration::from_secs(EXPIRES.as_secs() + 5);

pub(super) struct Pull {
    client: Client,
    consumer: PullConsumer,
    max_bytes: usize,
    messages: pull::Stream,
    stream_id: String,
    /// Where to acknowledge each message of the last batch.
    unacknowledged: Vec<Subject>,
    last_sequence: u64,
    /// While messages are left waiting in this process.
    pace: Option<Pace>,
}

/// What has been taken since some time.
struct Pace {
    since: Instant,
    messages: usize,
    bytes: usize,
}

async fn ask(consumer: &PullConsumer, max_bytes: usize) -> Result<pull::Stream, Error> {
    let messages = consumer.stream().max_messages_per_batch(PREFETCH).max_bytes_per_batch(max_bytes);
    messages.expires(EXPIRES).heartbeat(Duration::from_secs(1)).messages().await.map_err(unavailable)
}

impl Pull {
    pub async fn start(client: Client, consumer: PullConsumer, extent: Extent) -> Result<Self, Error> {
        // A message larger than this would never be delivered.
        let max_bytes = PREFETCH_BYTES.max(extent.max_envelope + 8 * FRAMING);
        let (messages, stream_id) = (ask(&consumer, max_bytes).await?, extent.stream_id);
        let unacknowledged = Vec::new();
        Ok(Self { client, consumer, max_bytes, messages, stream_id, unacknowledged, last_sequence: 0, pace: None })
    }

    /// Where to answer the messages that have arrived and are in no batch.
    fn take_waiting(&mut self) -> Vec<Subject> {
        let next = || tokio::task::unconstrained(self.messages.next()).now_or_never()??.ok();
        std::iter::from_fn(next).filter_map(|message| message.reply.clone()).collect()
    }

    async fn keep_pace(&mut self) -> Result<(), Error> {
        let pace = self.pace.take_if(|pace| pace.since.elapsed() >= ASKS_ANYWAY_AFTER);
        if pace.is_some_and(|pace| pace.messages < PREFETCH && pace.bytes < self.max_bytes) {
            let waiting = self.take_waiting();
            // It asks for nothing until it is first polled.
            self.messages = ask(&self.consumer, self.max_bytes).await?;
            Self::answer(&self.client, waiting, AckKind::Nak(None)).await;
        }
        Ok(())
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
        if let Some(pace) = &mut self.pace {
            (pace.messages, pace.bytes) = (pace.messages + 1, pace.bytes + message.length);
        }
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
        self.keep_pace().await?;
        let mut batch = Batch::new(&self.stream_id);
        let mut next = Some(self.messages.next().await);
        while let Some(message) = next {
            let message = message.ok_or_else(|| Error::Unavailable("the subscription ended".into()))?;
            self.add(&mut batch, message.map_err(unavailable)?)?;
            // Unconstrained, or the runtime's fairness would end the batch while messages are waiting.
            next =
                (!batch.is_full()).then(|| tokio::task::unconstrained(self.messages.next()).now_or_never()).flatten();
        }
        let fresh = Pace { since: Instant::now(), messages: 0, bytes: 0 };
        self.pace = batch.is_full().then(|| self.pace.take().unwrap_or(fresh));
        Ok(batch)
    }

    async fn acknowledge(&mut self) {
        Self::answer(&self.client, std::mem::take(&mut self.unacknowledged), AckKind::Ack).await;
    }

    async fn close(mut self: Box<Self>) {
        let waiting = self.take_waiting();
        let Self { client, messages, mut unacknowledged, .. } = *self;
        unacknowledged.extend(waiting);
        drop(messages);
        // The short delay lets the server see that this process has left, or it would hand the messages straight back.
        let hand_back = async {
            Self::answer(&client, unacknowledged, AckKind::Nak(Some(Duration::from_millis(100)))).await;
            client.flush().await
        };
        let _ = tokio::time::timeout(Duration::from_secs(1), hand_back).await;
    }
}
