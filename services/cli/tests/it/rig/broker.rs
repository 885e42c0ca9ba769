//! The broker under test: NATS, or with `HOOKLATCH_TEST_STREAM=kafka` Kafka. Tests differ only through this file.

use std::{path::Path, time::Duration};

use async_nats::jetstream::{self, stream};
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    producer::{FutureProducer, FutureRecord},
};
use testkit::{
    local::{Daemon, Kafka, Nats, Signal, free_port},
    tools, until,
};
use tokio::sync::OnceCell;

pub fn is_kafka() -> bool {
    match std::env::var("HOOKLATCH_TEST_STREAM").as_deref() {
        Ok("kafka") => true,
        Ok("nats") | Err(_) => false,
        Ok(other) => panic!("HOOKLATCH_TEST_STREAM={other}"),
    }
}

pub struct Broker {
    pub url: String,
    pub stream: String,
    pub nodes: Vec<Daemon>,
}

impl Broker {
    /// Kafka takes seconds to start, so tests that leave it running share one, each with a topic of its own.
    pub async fn shared(folder: &Path) -> Self {
        static KAFKA: OnceCell<Kafka> = OnceCell::const_new();
        if !is_kafka() {
            return Self::own(folder, 1).await;
        }
        let start = async || {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("kafka");
            let _ = std::fs::remove_dir_all(&folder);
            Kafka::start(&tools(), &folder, 1, "", &[]).await.unwrap()
        };
        Self::new(KAFKA.get_or_init(start).await.url.clone(), Vec::new())
    }

    pub async fn own(folder: &Path, size: usize) -> Self {
        if is_kafka() {
            return Self::own_kafka(folder, size).await;
        }
        if size == 1 {
            return Self::nats(folder, "").await;
        }
        let ports = Vec::from_iter((0..size).map(|_| free_port()));
        let routes = Vec::from_iter(ports.iter().map(|port| format!("nats://127.0.0.1:{port}"))).join(",");
        let (mut urls, mut nodes) = (Vec::new(), Vec::new());
        for port in ports {
            let cluster =
                format!("server_name: n{port}\ncluster {{ name: test, listen: 127.0.0.1:{port}, routes: [{routes}] }}");
            let node = Nats::start(&tools(), &folder.join(port.to_string()), &cluster).await.unwrap();
            urls.push(node.url);
            nodes.push(node.daemon);
        }
        let broker = Self::new(urls.join(","), nodes);
        let probe = stream::Config { name: "probe".into(), num_replicas: size, ..Default::default() };
        until(async || broker.jetstream().await.create_stream(probe.clone()).await.is_ok(), |is_made| *is_made).await;
        broker
    }

    pub async fn own_kafka(folder: &Path, size: usize) -> Self {
        let kafka = Kafka::start(&tools(), folder, size, "", &[]).await.unwrap();
        Self::new(kafka.url, kafka.nodes)
    }

    pub async fn nats(folder: &Path, settings: &str) -> Self {
        let nats = Nats::start(&tools(), folder, settings).await.unwrap();
        Self::new(nats.url, vec![nats.daemon])
    }

    pub fn new(url: String, nodes: Vec<Daemon>) -> Self {
        Self { url, nodes, stream: format!("stream-{}", rand::random::<u32>()) }
    }

    fn is_kafka(&self) -> bool {
        self.url.starts_with("kafka://")
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// The lines that this broker needs at the top of a configuration.
    pub fn settings(&self) -> String {
        format!("stream.name = '{}'\nstream.takeover = '3s'\nstream.syncs = true", self.stream)
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node].end(Signal::SIGKILL);
    }

    pub async fn restart(&mut self, node: usize) {
        let ready = if self.is_kafka() { Kafka::READY } else { Nats::READY };
        self.nodes[node].start_until(ready).await.unwrap();
    }

    pub async fn jetstream(&self) -> jetstream::Context {
        jetstream::new(async_nats::connect(Vec::from_iter(self.url.split(','))).await.unwrap())
    }

    pub fn kafka<T: rdkafka::config::FromClientConfig>(&self) -> T {
        self.kafka_config().create().unwrap()
    }

    /// A client that can read and set a consumer's offsets, from outside its group.
    pub fn kafka_group<T: rdkafka::config::FromClientConfig>(&self, consumer: &str) -> T {
        self.kafka_config().set("group.id", format!("{}.{consumer}", self.stream)).create().unwrap()
    }

    fn kafka_config(&self) -> ClientConfig {
        ClientConfig::from_iter([("bootstrap.servers".to_owned(), self.url["kafka://".len()..].to_owned())])
    }

    fn admin(&self) -> (AdminClient<DefaultClientContext>, AdminOptions) {
        (self.kafka(), AdminOptions::new().operation_timeout(Some(Duration::from_secs(30))))
    }

    pub async fn delete_consumer(&self, name: &str) {
        if self.is_kafka() {
            let ((admin, options), group) = (self.admin(), format!("{}.{name}", self.stream));
            until(async || admin.delete_groups(&[&group], &options).await.unwrap().remove(0), Result::is_ok)
                .await
                .unwrap();
        } else {
            self.jetstream().await.delete_consumer_from_stream(name, &self.stream).await.unwrap();
        }
    }

    pub async fn delete_stream(&self) {
        if self.is_kafka() {
            let (admin, options) = self.admin();
            admin.delete_topics(&[&self.stream], &options).await.unwrap().remove(0).unwrap();
        } else {
            self.jetstream().await.delete_stream(&self.stream).await.unwrap();
        }
    }

    /// As another team would, with the broker's own defaults, or in a way that loses events.
    pub async fn create_stream(&self, lossy: bool) {
        if self.is_kafka() {
            let topic = NewTopic::new(&self.stream, 2, TopicReplication::Fixed(1)).set("segment.ms", "3600000");
            let ((admin, options), topic) =
                (self.admin(), topic.set("cleanup.policy", if lossy { "compact" } else { "delete" }));
            until(async || admin.create_topics([&topic], &options).await.unwrap().remove(0), Result::is_ok)
                .await
                .unwrap();
        } else {
            let storage = if lossy { stream::StorageType::Memory } else { stream::StorageType::File };
            let config = stream::Config {
                name: self.stream.clone(),
                subjects: vec!["theirs.>".into()],
                storage,
                ..Default::default()
            };
            self.jetstream().await.create_stream(config).await.unwrap();
        }
    }

    /// Removes every message, the way the end of retention does.
    pub async fn expire(&self, partitions: usize) {
        if self.is_kafka() {
            let ((admin, options), mut all) = (self.admin(), TopicPartitionList::new());
            all.add_partition_range(&self.stream, 0, partitions as i32 - 1);
            all.set_all_offsets(Offset::End).unwrap();
            admin.delete_records(&all, &options).await.unwrap();
        } else {
            let jetstream = self.jetstream().await;
            let config = jetstream.get_stream(&self.stream).await.unwrap().cached_info().config.clone();
            let brief = Duration::from_millis(100);
            jetstream
                .update_stream(stream::Config { max_age: brief, duplicate_window: brief, ..config.clone() })
                .await
                .unwrap();
            testkit::eventually(0, async || {
                jetstream.get_stream(&self.stream).await.unwrap().cached_info().state.messages
            })
            .await;
            jetstream.update_stream(config).await.unwrap();
        }
    }

    /// Puts bytes on the stream as one message, past hooklatch.
    pub async fn publish_raw(&self, bytes: &'static [u8]) {
        if self.is_kafka() {
            let record = FutureRecord::<(), _>::to(&self.stream).payload(bytes);
            self.kafka::<FutureProducer>().send(record, Duration::ZERO).await.unwrap();
        } else {
            self.jetstream().await.publish(self.stream.clone(), bytes.into()).await.unwrap().await.unwrap();
        }
    }
}
