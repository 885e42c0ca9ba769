//! The stream only hands envelopes over, at least once and in no promised order. Retries, delays and dead letters
//! live in the ledgers, so nothing above [`Stream`] knows which broker it is.

mod address;
mod kafka;
mod nats;
pub mod outlet;
mod publisher;
mod security;
mod settings;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use envelope::{Batch, Key};
use jiff::Timestamp;

pub use publisher::Publisher;
pub use settings::Settings;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// May pass. After a publish, the envelopes may or may not be on the stream.
    #[error("the broker is unavailable: {0}")]
    Unavailable(String),
    #[error("{0} does not exist; run `hooklatch migrate`")]
    Missing(String),
    /// The broker is set up in a way that loses events, or does not let hooklatch in. The text has the remedy.
    #[error("{0}")]
    Unfit(String),
    #[error("an envelope of {size} bytes exceeds the broker's limit of {limit}")]
    TooLarge { size: usize, limit: usize },
}

/// An encoded envelope with its key.
pub struct Outgoing {
    pub key: Key,
    pub bytes: Bytes,
}

/// What the stream holds now.
#[derive(Clone, Debug, Default)]
pub struct Extent {
    pub stream_id: String,
    pub partitions: Vec<Partition>,
    /// The largest envelope that the broker takes.
    pub max_envelope: usize,
    /// Whether anything was ever published.
    pub has_history: bool,
    /// How long messages are kept, if there is a limit.
    pub retention: Option<std::time::Duration>,
    /// The bytes that it holds and the most that it can, if it refuses messages when it is full.
    pub fill: Option<(u64, u64)>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub number: i32,
    /// The offset of the first message that there ever was, of the oldest that is left, and of the next to come.
    pub origin: i64,
    pub first: i64,
    pub next: i64,
}

/// What a consumer has not yet acknowledged.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub messages: u64,
    pub oldest: Option<Timestamp>,
}

/// By offset, when a message was stored.
pub type Times = BTreeMap<i64, Timestamp>;

#[async_trait]
pub trait Stream: Send + Sync {
    /// The kind of broker and the stream's name, for traces.
    fn destination(&self) -> (&'static str, &str);

    /// Creates or upgrades the stream and the consumers, and says what an operator should know about them.
    /// Only `migrate` calls it: a service that made a missing stream again would hide the loss.
    async fn provision(&self, consumers: &[String]) -> Result<Vec<String>, Error>;

    /// Checks that the stream exists and is set up to keep what it acknowledges.
    async fn inspect(&self) -> Result<Extent, Error>;

    /// The settings under which the broker can lose what it has acknowledged, each with its remedy. There are none if the
    /// operator has accepted them.
    async fn risks(&self) -> Result<Vec<String>, Error>;

    /// Returns once the broker has acknowledged every envelope.
    async fn publish(&self, envelopes: Vec<Outgoing>) -> Result<(), Error>;

    /// Joins the processes that share the work of `consumer`.
    async fn subscribe(&self, consumer: &str) -> Result<Box<dyn Subscription>, Error>;

    async fn backlog(&self, consumer: &str) -> Result<Backlog, Error>;

    /// By partition, the offset below which the consumer has acknowledged every message.
    async fn acknowledged(&self, consumer: &str) -> Result<BTreeMap<i32, i64>, Error>;

    /// Reads one batch from the start of `offsets`, without moving the consumer. It leaves out what has expired.
    async fn read(&self, consumer: &str, partition: i32, offsets: Range<i64>) -> Result<Batch, Error>;

    /// When the messages at these offsets were stored, for those that exist. It tells a message from a later one in its place.
    async fn stored_at(&self, consumer: &str, partition: i32, offsets: BTreeSet<i64>) -> Result<Times, Error>;
}

/// After an error, close the subscription and make a new one.
#[async_trait]
pub trait Subscription: Send {
    /// Waits for one message, and takes with it those that are already here. Cancelling it loses nothing.
    async fn next(&mut self) -> Result<Batch, Error>;

    /// Acknowledges the last batch. A lost acknowledgement only causes a redelivery.
    async fn acknowledge(&mut self);

    /// Leaves, handing whatever is not acknowledged to the consumer's other processes.
    async fn close(self: Box<Self>);
}

/// Resolves the stream's secrets. It connects when first used, so a service can start before its broker.
pub fn open(settings: &Settings) -> Result<Arc<dyn Stream>, config::Fault> {
    let address = settings.url.resolve()?;
    Ok(match (address.broker, settings.security.resolve(address)?) {
        (address::Broker::Nats, access) => Arc::new(nats::Nats::new(settings, access)),
        (address::Broker::Kafka, access) => Arc::new(kafka::Kafka::new(settings, access)?),
    })
}
