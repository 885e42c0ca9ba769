//! Kafka. Each envelope is one record with the event key as its key, and each consumer is one group.

mod admin;
mod client;
mod describe;
mod group;
mod msk;
pub(crate) mod oauth;
mod observer;
mod offsets;
mod outlet;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry},
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use envelope::Batch;
use futures_util::future::try_join_all;
use rdkafka::{
    error::{KafkaError, KafkaResult},
    producer::{FutureProducer, FutureRecord, Producer},
};

pub(crate) use self::client::read_properties;
use self::{
    client::{Clients, Context},
    observer::Observer,
};
use crate::{Backlog, Error, Extent, Outgoing, Partition, Settings, Stream, Subscription, Times, security::Access};

/// For each question to the cluster.
const PATIENCE: Duration = Duration::from_secs(4);

/// Reading a topic's settings takes a connection of its own, so it is done less often than the rest.
const RECHECK_SETTINGS: Duration = Duration::from_secs(30);

/// Room in a batch for its header and the record's.
const FRAMING: usize = 512;

/// Incompressible bodies of the largest size fit.
const MAX_RECORD: usize = envelope::MAX_BODY + (1 << 20);

#[derive(Clone)]
pub(crate) struct Kafka(Arc<Shared>);

struct Shared {
    settings: Settings,
    clients: Clients,
    /// It also asks the questions, since it is the one client that every process has.
    producer: Mutex<Option<FutureProducer<Context>>>,
    /// When the settings of the topic with this ID last passed, and what they were.
    checked: Mutex<Option<(String, Instant, admin::Limits)>>,
    /// By group, and by whether they read in bulk.
    observers: Mutex<HashMap<(String, bool), Arc<Observer>>>,
}

impl Kafka {
    pub fn new(settings: &Settings, access: Access) -> Result<Self, config::Fault> {
        let clients = Clients::new(settings, access)?;
        let (producer, checked, observers) = Default::default();
        Ok(Self(Arc::new(Shared { settings: settings.clone(), clients, producer, checked, observers })))
    }

    fn topic(&self) -> &str {
        &self.0.settings.name
    }

    fn group(&self, consumer: &str) -> String {
        format!("{}.{consumer}", self.0.settings.consumer_prefix.as_deref().unwrap_or(self.topic()))
    }

    fn producer(&self) -> Result<FutureProducer<Context>, Error> {
        let mut slot = self.0.producer.lock().unwrap();
        // After a fatal error, an idempotent producer refuses everything.
        let usable = slot.take().filter(|producer| producer.client().fatal_error().is_none());
        Ok(slot.insert(usable.map_or_else(|| self.0.clients.producer(), Ok)?).clone())
    }

    /// Runs librdkafka's blocking calls off the runtime's threads.
    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(
            &Self,
            &rdkafka::client::Client<rdkafka::producer::future_producer::FutureProducerContext<Context>>,
        ) -> Result<T, Error>
        + Send
        + 'static,
    ) -> Result<T, Error> {
        let (kafka, producer) = (self.clone(), self.producer()?);
        self.0.clients.sign_in(producer.client()).await?;
        let answer = tokio::task::spawn_blocking(move || question(&kafka, producer.client())).await;
        answer.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())))
    }

    fn failure(&self, error: KafkaError) -> Error {
        let code = if let KafkaError::AdminOp(code) = error { Some(code) } else { error.rdkafka_error_code() };
        self.0.clients.explain(code, self.topic(), &error.to_string())
    }

    /// The topic's ID, which is new when the topic is, and its number of partitions.
    async fn describe(&self) -> Result<(String, i32), Error> {
        self.ask(|kafka, client| match describe::topic(client.native_client(), kafka.topic(), PATIENCE) {
            Ok((0, _)) => Err(Error::Unfit(
                "this Kafka has no topic IDs, so a lost topic could go unnoticed; upgrade to 2.8 or later".into(),
            )),
            Ok((id, partitions)) => Ok((format!("{id:032x}"), partitions)),
            Err(code) => Err(kafka.failure(KafkaError::AdminOp(code))),
        })
        .await
    }

    async fn partitions(&self, count: i32) -> Result<Vec<Partition>, Error> {
        self.ask(move |kafka, client| {
            let partition = |number| {
                let (first, next) =
                    client.fetch_watermarks(kafka.topic(), number, PATIENCE).map_err(|error| kafka.failure(error))?;
                Ok(Partition { number, origin: 0, first, next })
            };
            (0..count).map(partition).collect()
        })
        .await
    }

    /// `question` gets the consumer's observer, and the topic's name.
    async fn observe<T: Send + 'static>(
        &self,
        (consumer, is_bulk): (&str, bool),
        question: impl FnOnce(&Observer, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        let observer = match self.0.observers.lock().unwrap().entry((self.group(consumer), is_bulk)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let observer = Observer::new(self.0.clients.observer(&new.key().0, is_bulk)?);
                new.insert(Arc::new(observer)).clone()
            }
        };
        self.0.clients.sign_in(observer.client()).await?;
        self.ask(move |kafka, _| question(&observer, kafka.topic()).map_err(|error| kafka.failure(error))).await
    }

    async fn limits(&self, topic_id: &str) -> Result<admin::Limits, Error> {
        let checked = self.0.checked.lock().unwrap().clone();
        if let Some((_, _, limit)) = checked.filter(|(id, at, _)| id == topic_id && at.elapsed() < RECHECK_SETTINGS) {
            return Ok(limit);
        }
        let limit = admin::check(self).await?;
        *self.0.checked.lock().unwrap() = Some((topic_id.to_owned(), Instant::now(), limit.clone()));
        Ok(limit)
    }
}

#[async_trait]
impl Stream for Kafka {
    fn destination(&self) -> (&'static str, &str) {
        ("kafka", self.topic())
    }

    /// Groups need no creating: one that has no offsets starts at the beginning.
    async fn provision(&self, _: &[String]) -> Result<Vec<String>, Error> {
        admin::provision(self).await
    }

    async fn inspect(&self) -> Result<Extent, Error> {
        let (stream_id, count) = self.describe().await?;
        let (admin::Limits { max_envelope, retention, .. }, partitions) =
            (self.limits(&stream_id).await?, self.partitions(count).await?);
        let has_history = partitions.iter().any(|partition| partition.next > 0);
        Ok(Extent { stream_id, partitions, max_envelope, has_history, retention, fill: None })
    }

    async fn risks(&self) -> Result<Vec<String>, Error> {
        match self.describe().await {
            Ok(_) | Err(Error::Missing(_)) if self.0.settings.accepts_loss => Ok(Vec::new()),
            Ok((topic_id, _)) => Ok(self.limits(&topic_id).await?.risks),
            Err(Error::Missing(_)) => admin::risks_of_new_topic(self).await,
            Err(error) => Err(error),
        }
    }

    async fn publish(&self, envelopes: Vec<Outgoing>) -> Result<(), Error> {
        let producer = self.producer()?;
        self.0.clients.sign_in(producer.client()).await?;
        let send = |Outgoing { key, bytes }| {
            let producer = &producer;
            async move {
                // As text, so that Kafka's own tools can show it. A full queue fails at once.
                let key = key.to_string();
                let record = FutureRecord::to(self.topic()).key(&key).payload(&bytes[..]);
                producer.send(record, Duration::ZERO).await.map_err(|(error, _)| self.failure(error))
            }
        };
        try_join_all(envelopes.into_iter().map(send)).await.map(drop)
    }

    async fn subscribe(&self, consumer: &str) -> Result<Box<dyn Subscription>, Error> {
        let (topic_id, _) = self.describe().await?;
        self.limits(&topic_id).await?;
        Ok(Box::new(group::Member::join(self.clone(), &self.group(consumer), topic_id)?))
    }

    async fn backlog(&self, consumer: &str) -> Result<Backlog, Error> {
        let (topic_id, count) = self.describe().await?;
        let partitions = self.partitions(count).await?;
        self.observe((consumer, false), move |observer, topic| observer.backlog(topic, &topic_id, &partitions)).await
    }

    async fn acknowledged(&self, consumer: &str) -> Result<BTreeMap<i32, i64>, Error> {
        let (topic_id, count) = self.describe().await?;
        self.observe((consumer, false), move |observer, topic| observer.committed(topic, &topic_id, count)).await
    }

    async fn read(&self, consumer: &str, partition: i32, offsets: Range<i64>) -> Result<Batch, Error> {
        let (topic_id, _) = self.describe().await?;
        self.observe((consumer, true), move |observer, topic| observer.read(topic, &topic_id, partition, offsets)).await
    }

    async fn stored_at(&self, consumer: &str, partition: i32, offsets: BTreeSet<i64>) -> Result<Times, Error> {
        self.observe((consumer, false), move |observer, topic| observer.stored_at(topic, partition, &offsets)).await
    }
}
