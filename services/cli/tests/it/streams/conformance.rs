//! What the `Stream` trait promises.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use config::Document;
use envelope::{Batch, Envelope, Key, Message};
use futures_util::{StreamExt, future::join_all};
use stream::{Error, Outgoing, Publisher, Stream, Subscription};
use tempfile::TempDir;
use testkit::{eventually, until};

use crate::rig::Broker;

pub(super) struct Subject {
    pub stream: Arc<dyn Stream>,
    pub broker: Broker,
    _folder: TempDir,
}

async fn unprovisioned() -> Subject {
    let folder = tempfile::tempdir().unwrap();
    on(Broker::shared(folder.path()).await, folder)
}

pub(super) fn on(broker: Broker, folder: TempDir) -> Subject {
    let document =
        Document::parse(Path::new("test"), &format!("stream.url = '{}'\n{}", broker.url, broker.settings())).unwrap();
    Subject {
        stream: stream::open(&stream::Settings::read(&document.root(), "test")).unwrap(),
        broker,
        _folder: folder,
    }
}

async fn provisioned() -> Subject {
    let subject = unprovisioned().await;
    subject.stream.provision(&["one".into(), "two".into()]).await.unwrap();
    subject
}

pub(super) fn outgoing(number: u32, size: usize) -> Outgoing {
    let key = Key::from_u128(number.into());
    let id = || key.as_bytes().to_vec().into();
    let envelope = Envelope {
        delivery_id: id(),
        event_key: id(),
        secret_index: number,
        body: vec![7; size].into(),
        ..Envelope::default()
    };
    Outgoing { key, bytes: envelope.encode_to_vec().into() }
}

fn numbers(batch: &Batch) -> impl Iterator<Item = u32> {
    batch.envelopes.iter().map(|envelope| envelope.secret_index)
}

/// Reads and acknowledges until `count` envelopes have come, and gives their numbers, sorted.
pub(super) async fn read(subscription: &mut dyn Subscription, count: usize) -> Vec<u32> {
    let mut seen = Vec::new();
    while seen.len() < count {
        seen.extend(numbers(&subscription.next().await.unwrap()));
        subscription.acknowledge().await;
    }
    seen.sort();
    seen
}

impl Subject {
    async fn publish(&self, numbers: std::ops::Range<u32>) {
        let publish = async |number| self.stream.publish(vec![outgoing(number, 2000)]).await.unwrap();
        join_all(numbers.map(publish)).await;
    }

    pub async fn is_drained(&self, consumer: &str) {
        eventually(0, async || self.stream.backlog(consumer).await.unwrap().messages).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_provisioning_creates_the_stream_and_doing_it_again_changes_nothing() {
    let Subject { stream, broker: _broker, _folder } = unprovisioned().await;
    assert!(stream.publish(vec![outgoing(0, 1)]).await.is_err());
    assert!(matches!(stream.subscribe("one").await.err(), Some(Error::Missing(_))));
    assert!(matches!(stream.inspect().await, Err(Error::Missing(_))));

    stream.provision(&["one".into()]).await.unwrap();
    let before = stream.inspect().await.unwrap();
    until(async || stream.publish(vec![outgoing(0, 1)]).await, Result::is_ok).await.unwrap();
    stream.provision(&["one".into()]).await.unwrap();
    let after = stream.inspect().await.unwrap();
    assert_eq!((before.stream_id, before.has_history, after.has_history), (after.stream_id, false, true));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_consumer_gets_every_envelope_and_no_copy_is_hidden() {
    let subject = provisioned().await;
    subject.publish(0..300).await;
    subject.publish(0..1).await;
    for consumer in ["one", "two"] {
        let mut subscription = subject.stream.subscribe(consumer).await.unwrap();
        assert_eq!(read(&mut *subscription, 301).await, Vec::from_iter([0].into_iter().chain(0..300)));
        subscription.close().await;
        subject.is_drained(consumer).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn exactly_what_was_not_acknowledged_comes_again() {
    let subject = provisioned().await;
    let mut first = subject.stream.subscribe("one").await.unwrap();
    subject.publish(0..20).await;
    read(&mut *first, 20).await;
    subject.publish(20..30).await;
    first.next().await.unwrap();
    first.close().await;

    let backlog =
        until(async || subject.stream.backlog("one").await.unwrap(), |backlog| backlog.oldest.is_some()).await;
    assert!((1..=10).contains(&backlog.messages));
    let mut second = subject.stream.subscribe("one").await.unwrap();
    assert_eq!(read(&mut *second, 10).await, Vec::from_iter(20..30));
    subject.is_drained("one").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_spans_of_the_batches_cover_the_stream() {
    let subject = provisioned().await;
    subject.publish(0..200).await;
    subject.broker.publish_raw(b"\xff junk").await;
    let (extent, mut subscription) =
        (subject.stream.inspect().await.unwrap(), subject.stream.subscribe("one").await.unwrap());
    let positions = |partition: &stream::Partition| {
        Vec::from_iter((partition.first..partition.next).map(|offset| (partition.number, offset)))
    };
    let (mut unseen, mut undecodable) = (BTreeSet::from_iter(extent.partitions.iter().flat_map(positions)), Vec::new());
    while !unseen.is_empty() {
        let batch = subscription.next().await.unwrap();
        assert_eq!(batch.stream_id, extent.stream_id);
        for span in &batch.spans {
            assert!((span.first..=span.last).all(|offset| unseen.remove(&(span.partition, offset))));
        }
        undecodable.extend(batch.undecodable.into_iter().map(|message| message.bytes));
    }
    assert_eq!(undecodable, [&b"\xff junk"[..]]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_stated_limit_is_true() {
    let subject = provisioned().await;
    let (limit, publisher) =
        (subject.stream.inspect().await.unwrap().max_envelope, Publisher::new(subject.stream.clone()));
    assert!(limit > envelope::MAX_BODY);
    let sized = |number, size: usize| outgoing(number, size - (outgoing(number, size).bytes.len() - size));
    let refused = publisher.publish(vec![outgoing(1, 1), sized(2, limit + 1)]).await;
    assert!(matches!(refused, Err(Error::TooLarge { .. })));

    until(async || publisher.publish(vec![sized(3, limit)]).await, Result::is_ok).await.unwrap();
    assert_eq!(read(&mut *subject.stream.subscribe("one").await.unwrap(), 1).await, [3]);
}

#[tokio::test]
#[ignore = "its consumer is slow for a minute, so `make test-all` runs it"]
async fn large_messages_do_not_pile_up_in_a_slow_consumer() {
    let folder = tempfile::tempdir().unwrap();
    let broker = Broker::nats(folder.path(), "").await;
    // With no takeover, a message that was handed out is in the consumer's memory, unless that has given it back.
    let settings = format!("stream.url = '{}'\n{}", broker.url, broker.settings().replace("'3s'", "'10m'"));
    let document = Document::parse(Path::new("test"), &settings).unwrap();
    let stream = stream::open(&stream::Settings::read(&document.root(), "test")).unwrap();
    stream.provision(&["one".into()]).await.unwrap();
    for number in 0..150 {
        stream.publish(vec![outgoing(number, 1 << 20)]).await.unwrap();
    }

    let mut subscription = stream.subscribe("one").await.unwrap();
    for _ in 0..4 {
        subscription.next().await.unwrap();
        subscription.acknowledge().await;
        tokio::time::sleep(std::time::Duration::from_secs(16)).await;
    }
    let on_server = broker.jetstream().await.get_stream(&broker.stream).await.unwrap();
    let handed_out = on_server.consumers().next().await.unwrap().unwrap().num_ack_pending;
    assert!(handed_out <= 100, "{handed_out} MiB");
}
