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

use super::{HasStruck, alive};
use crate::{cluster::Cluster, patience::persist};

const STREAM: &str = "chaos";
const PARTITIONS: i32 = 6;

/// The furthest that it goes back, in NATS messages or in records of each partition.
const FURTHEST: f64 = 3000.0;

pub async fn run(cluster: &Cluster, service: &str, share: f64) -> HasStruck {
    // A copy of the broker must not be made while the consumer is missing.
    let _timeline = cluster.timeline.read().await;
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
    let has_moved = persist(|| {
        let name = name.clone();
        async move { tokio::task::spawn_blocking(move || on_kafka(port, &name, back as i64)).await? }
    })
    .await?;
    replicas.iter_mut().try_for_each(|replica| replica.start()).map(|()| has_moved)
}

/// The consumer is made again under its running processes.
async fn on_nats(url: &str, name: &str, back: u64) -> HasStruck {
    let stream = || async { anyhow::Ok(jetstream::new(async_nats::connect(url).await?).get_stream(STREAM).await?) };
    let old = persist(|| async { Ok(stream().await?.consumer_info(name).await?) }).await?;
    let start_sequence = old.ack_floor.stream_sequence.saturating_sub(back).max(1);
    let config = Config { deliver_policy: DeliverPolicy::ByStartSequence { start_sequence }, ..old.config.clone() };
    persist(|| async {
        let stream = stream().await?;
        // An earlier try may have deleted it already.
        let _ = stream.delete_consumer(name).await;
        let new = stream.create_consumer(config.clone()).await?;
        Ok(new.cached_info().ack_floor.stream_sequence < old.ack_floor.stream_sequence)
    })
    .await
}

fn on_kafka(port: u16, name: &str, back: i64) -> HasStruck {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", format!("127.0.0.1:{port}")).set("group.id", format!("{STREAM}.{name}"));
    let consumer: BaseConsumer =
        config.set("enable.auto.commit", "false").set("enable.metrics.push", "false").create()?;
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition_range(STREAM, 0, PARTITIONS - 1);
    let offsets = consumer.committed_offsets(offsets, Duration::from_secs(5))?;
    let has_read = offsets.elements().iter().any(|partition| partition.offset().to_raw() > Some(0));
    for mut partition in offsets.elements() {
        partition.set_offset(Offset::Offset((partition.offset().to_raw().unwrap_or(0) - back).max(0)))?;
    }
    consumer.commit(&offsets, CommitMode::Sync)?;
    Ok(has_read)
}
