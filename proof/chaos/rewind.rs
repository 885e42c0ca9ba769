//! Sets a consumer back, as an operator would with the broker's own tools.

use std::time::Duration;

use async_nats::jetstream::{
    self,
    consumer::{Config, DeliverPolicy},
};
use hooklatch_proof::BrokerKind;
use local::Signal;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
};

use crate::{
    cluster::Cluster,
    faults::{alive, persist},
};

const STREAM: &str = "chaos";
const PARTITIONS: i32 = 6;

/// The furthest that it goes back, in NATS messages or in records of each partition.
const FURTHEST: f64 = 3000.0;

pub async fn run(cluster: &Cluster, service: &str, share: f64) -> anyhow::Result<()> {
    let name = if service == "inbox" { service.to_owned() } else { format!("effect-{service}") };
    let (port, back) = (cluster.broker_port, (FURTHEST * share) as u64 + 10);
    let [first, second] = &cluster.services[service];
    let mut replicas = [first.lock().await, second.lock().await];
    if cluster.kind == BrokerKind::Nats {
        return on_nats(&cluster.kind.url(port), &name, back).await;
    }
    // Kafka lets only an empty group be moved.
    for replica in &mut replicas {
        alive(replica)?.end(Signal::SIGKILL);
    }
    persist(|| {
        let name = name.clone();
        async move { tokio::task::spawn_blocking(move || on_kafka(port, &name, back as i64)).await? }
    })
    .await?;
    replicas.iter_mut().try_for_each(|replica| replica.start())
}

/// The consumer is made again under its running processes.
async fn on_nats(url: &str, name: &str, back: u64) -> anyhow::Result<()> {
    let stream = || async { anyhow::Ok(jetstream::new(async_nats::connect(url).await?).get_stream(STREAM).await?) };
    let old = persist(|| async { Ok(stream().await?.consumer_info(name).await?) }).await?;
    let start_sequence = old.ack_floor.stream_sequence.saturating_sub(back).max(1);
    let config = Config { deliver_policy: DeliverPolicy::ByStartSequence { start_sequence }, ..old.config };
    persist(|| async {
        let stream = stream().await?;
        // An earlier try may have deleted it already.
        let _ = stream.delete_consumer(name).await;
        Ok(stream.create_consumer(config.clone()).await.map(drop)?)
    })
    .await
}

fn on_kafka(port: u16, name: &str, back: i64) -> anyhow::Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", format!("127.0.0.1:{port}")).set("group.id", format!("{STREAM}.{name}"));
    let consumer: BaseConsumer =
        config.set("enable.auto.commit", "false").set("enable.metrics.push", "false").create()?;
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_range(STREAM, 0, PARTITIONS - 1);
    let offsets = consumer.committed_offsets(offsets, Duration::from_secs(5))?;
    for mut partition in offsets.elements() {
        partition.set_offset(Offset::Offset((partition.offset().to_raw().unwrap_or(0) - back).max(0)))?;
    }
    Ok(consumer.commit(&offsets, CommitMode::Sync)?)
}
