//! One member of a consumer group. The ledger, not the assignment, keeps two members from acting twice.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use envelope::{Batch, Position, Span};
use futures_util::FutureExt;
use jiff::Timestamp;
use rdkafka::{
    Message,
    consumer::{Consumer, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
};
use tokio::time::timeout;

use super::{
    Kafka,
    offsets::{self, Resumer},
};
use crate::{Error, Subscription};

/// If the topic is made again under a member, it goes on at its old offsets, and the ledger would take what it reads
/// there for the old topic's. So no batch is given out later than this after the topic's ID was checked.
const RECHECK_TOPIC: Duration = Duration::from_millis(100);

/// How often that is checked while nothing comes.
const IDLE: Duration = Duration::from_secs(1);

pub(super) struct Member {
    kafka: Kafka,
    consumer: StreamConsumer<Resumer>,
    topic_id: String,
    checked_at: Instant,
    /// Received, but not yet given out.
    batch: Batch,
    unacknowledged: Vec<Span>,
}

impl Member {
    pub fn join(kafka: Kafka, group: &str, topic_id: String) -> Result<Self, Error> {
        let consumer = kafka.0.clients.member(group, &topic_id)?;
        consumer.subscribe(&[kafka.topic()]).map_err(|error| kafka.failure(error))?;
        Ok(Self {
            kafka,
            consumer,
            batch: Batch::new(&topic_id),
            topic_id,
            checked_at: Instant::now(),
            unacknowledged: Vec::new(),
        })
    }

    async fn receive(&mut self) -> Result<(), Error> {
        self.kafka.0.clients.sign_in(self.consumer.client()).await?;
        let mut next = timeout(IDLE, self.consumer.recv()).await.ok();
        while let Some(received) = next {
            match received {
                Ok(record) => add(&mut self.batch, &record),
                Err(error) if is_passing(&error) => {}
                Err(error) => return Err(self.kafka.failure(error)),
            }
            next = (!self.batch.is_full()).then(|| self.consumer.recv().now_or_never()).flatten();
        }
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.consumer.context().leave();
    }
}

/// librdkafka gets over the loss of a broker by itself.
pub(super) fn is_passing(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure};
    matches!(error, KafkaError::MessageConsumption(BrokerTransportFailure | AllBrokersDown))
}

pub(super) fn stored_at(record: &BorrowedMessage) -> Timestamp {
    record.timestamp().to_millis().and_then(|time| Timestamp::from_millisecond(time).ok()).unwrap_or_default()
}

pub(super) fn add(batch: &mut Batch, record: &BorrowedMessage) {
    let position = Position { partition: record.partition(), offset: record.offset(), stored_at: stored_at(record) };
    batch.push(position, Bytes::copy_from_slice(record.payload().unwrap_or_default()));
}

#[async_trait]
impl Subscription for Member {
    async fn next(&mut self) -> Result<Batch, Error> {
        loop {
            if self.batch.spans.is_empty() {
                self.receive().await?;
            }
            self.consumer.context().check().map_err(|error| self.kafka.failure(error))?;
            if self.checked_at.elapsed() >= RECHECK_TOPIC {
                if self.kafka.describe().await?.0 != self.topic_id {
                    return Err(Error::Unavailable("the topic was made again".into()));
                }
                self.checked_at = Instant::now();
            }
            if !self.batch.spans.is_empty() {
                self.unacknowledged.clone_from(&self.batch.spans);
                return Ok(std::mem::replace(&mut self.batch, Batch::new(&self.topic_id)));
            }
        }
    }

    async fn acknowledge(&mut self) {
        for span in self.unacknowledged.drain(..) {
            // This fails for a partition that has gone to another member, who reads it again.
            let _ = offsets::after(&span, self.kafka.topic(), &self.topic_id)
                .and_then(|next| self.consumer.store_offsets(&next));
        }
    }

    async fn close(self: Box<Self>) {
        // Dropping commits the stored offsets and leaves the group. Without a broker it blocks for long.
        let _ = timeout(Duration::from_secs(3), tokio::task::spawn_blocking(move || drop(self))).await;
    }
}
