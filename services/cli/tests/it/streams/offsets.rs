//! Where a Kafka group resumes.

use std::time::Duration;

use rdkafka::{
    Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer},
};
use testkit::until;

use super::conformance::{on, outgoing, read};
use crate::rig::Broker;

/// A member that has not yet noticed can commit the old topic's offsets, which Kafka takes for the new topic's.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "it needs Kafka, so `make test-all` runs it"]
async fn offsets_of_a_deleted_topic_do_not_count_but_those_that_an_operator_sets_do() {
    let folder = tempfile::tempdir().unwrap();
    let subject = on(Broker::own_kafka(folder.path(), 1).await, folder);
    let fill = async |numbers: std::ops::Range<u32>| {
        until(async || subject.stream.provision(&[]).await, Result::is_ok).await.unwrap();
        let all = || Vec::from_iter(numbers.clone().map(|number| outgoing(number, 1)));
        until(async || subject.stream.publish(all()).await, Result::is_ok).await.unwrap();
    };
    let drain = async |count| {
        let mut subscription = subject.stream.subscribe("one").await.unwrap();
        let seen = tokio::time::timeout(Duration::from_secs(60), read(&mut *subscription, count)).await;
        subscription.close().await;
        seen.expect("records were passed over")
    };
    let (outsider, mut all) = (subject.broker.kafka_group::<BaseConsumer>("one"), TopicPartitionList::new());
    let commit = async |offsets: &TopicPartitionList| {
        until(async || outsider.commit(offsets, CommitMode::Sync), Result::is_ok).await.unwrap();
    };

    fill(0..60).await;
    drain(60).await;
    subject.is_drained("one").await;
    all.add_partition_range(&subject.broker.stream, 0, 5);
    let old = outsider.committed_offsets(all.clone(), Duration::from_secs(30)).unwrap();
    subject.broker.delete_stream().await;
    until(async || subject.stream.inspect().await, Result::is_err).await.unwrap_err();
    fill(100..300).await;
    commit(&old).await;
    assert_eq!(drain(200).await, Vec::from_iter(100..300));

    all.set_all_offsets(Offset::Offset(1)).unwrap();
    commit(&all).await;
    assert_eq!(subject.stream.backlog("one").await.unwrap().messages, 194);
    assert_eq!(drain(194).await.len(), 194);
    commit(&old).await;
    assert_eq!(subject.stream.backlog("one").await.unwrap().messages, 200);
}
