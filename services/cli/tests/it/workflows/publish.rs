//! The publish effect, on the same kind of broker as the stream.

use std::{collections::BTreeMap, time::Duration};

use async_nats::jetstream;
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::Headers,
};
use serde_json::json;

use super::*;
use crate::rig::broker::is_kafka;

/// Each message's key, headers and body, by key and then in their order.
async fn messages(outlet: &Broker) -> Vec<(String, BTreeMap<String, String>, Value)> {
    let (mut all, text) = (Vec::new(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
    if is_kafka() {
        let (consumer, mut partitions) = (outlet.kafka_group::<BaseConsumer>("test"), TopicPartitionList::new());
        partitions.add_partition_range(&outlet.stream, 0, 1);
        partitions.set_all_offsets(Offset::Beginning).unwrap();
        consumer.assign(&partitions).unwrap();
        let end = |partition| consumer.fetch_watermarks(&outlet.stream, partition, Duration::from_secs(30)).unwrap().1;
        for _ in 0..end(0) + end(1) {
            let record = consumer.poll(Duration::from_secs(30)).unwrap().unwrap();
            let headers =
                record.headers().unwrap().iter().map(|header| (header.key.into(), text(header.value.unwrap())));
            all.push((
                text(record.key().unwrap()),
                headers.collect(),
                serde_json::from_slice(record.payload().unwrap()).unwrap(),
            ));
        }
    } else {
        let stream = outlet.jetstream().await.get_stream(&outlet.stream).await.unwrap();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            let message = stream.get_raw_message(sequence).await.unwrap();
            let headers = message.headers.iter().map(|(name, values)| (name.to_string(), values[0].to_string()));
            let key = message.subject.strip_prefix("orders.").unwrap().replace("%2E", ".");
            all.push((key, headers.collect(), serde_json::from_slice(&message.payload).unwrap()));
        }
    }
    all.sort_by(|one, other| one.0.cmp(&other.0));
    all
}

#[tokio::test]
async fn events_are_published_once_and_in_order_as_soon_as_the_destination_exists() {
    let rig = Rig::unconfigured().await;
    let outlet = Broker::new(rig.broker.url(), Vec::new());
    let destination = if is_kafka() { format!("topic = '{}'", outlet.stream) } else { "subject = 'orders.*'".into() };
    let effect = format!(
        "[effects.out]\nkind = 'publish'\nurl.env = 'STREAM_URL'\n{destination}\nretry_delay = '50ms'\n\
         [[effects.out.rules]]\nname = 'order'\nsource = 'billing'\ntypes = ['*']\nresource = 'event.object_id'\n\
         json = '{{ \"at\": {{{{ body.created }}}} }}'\nheaders.team = 'shop'"
    );
    rig.migrate(&[BILLING, &effect]).await;
    let all = rig.serve("all").await;
    let order = |id: &str, at| event(&format!("evt_{id}_{at}"), "order.updated", at, json!({ "id": id }));
    all.deliver(order("a.1", 1)).await;
    all.reports(if is_kafka() { "does not exist" } else { "no JetStream stream" }).await;
    if is_kafka() {
        outlet.create_stream(false).await;
    } else {
        let stream = jetstream::stream::Config {
            name: outlet.stream.clone(),
            subjects: vec!["orders.>".into()],
            ..Default::default()
        };
        outlet.jetstream().await.create_stream(stream).await.unwrap();
    }
    rig.settle(&["out"]).await;
    rig.in_turn(&all, "out", &[&order("a.1", 3), &order("a.1", 2), &order("a.1", 3), &order("b", 1)]).await;

    let messages = messages(&outlet).await;
    let summary = messages
        .iter()
        .map(|(key, headers, body)| format!("{key} {} {} {body}", headers["hooklatch-event-id"], headers["team"]));
    assert_eq!(
        Vec::from_iter(summary),
        [r#"a.1 evt_a.1_1 shop {"at":1}"#, r#"a.1 evt_a.1_3 shop {"at":3}"#, r#"b evt_b_1 shop {"at":1}"#]
    );
    let key = rig.sql("select effect_key from @out.all_actions where event_id = 'evt_b_1'").await.remove(0);
    assert_eq!(messages[2].1["webhook-id"], key);
}

#[tokio::test]
async fn a_message_to_nats_whose_answer_is_lost_is_sent_again_and_stored_once() {
    let rig = Rig::unconfigured().await;
    let outlet = Broker::nats(&rig.folder.path().join("outlet"), "").await;
    let stream =
        jetstream::stream::Config { name: "orders".into(), subjects: vec!["orders".into()], ..Default::default() };
    let mut stream = outlet.jetstream().await.create_stream(stream).await.unwrap();
    let network = testkit::Proxy::start(outlet.url.rsplit(':').next().unwrap().parse().unwrap()).await;
    let effect = format!(
        "[effects.out]\nkind = 'publish'\nurl = 'nats://127.0.0.1:{}'\nsubject = 'orders'\nretry_delay = '50ms'\n\
         [[effects.out.rules]]\nname = 'order'\nsource = 'billing'\ntypes = ['*']",
        network.port
    );
    rig.migrate(&[BILLING, &effect]).await;
    let all = rig.serve("all").await;
    network.hold(testkit::Direction::ToClient, r#""seq":1"#);
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    network.holding().await;
    network.cut();
    rig.await_sql("select state, attempts, destination_id from @out.actions", &["done|2|orders:1"]).await;
    assert_eq!(stream.info().await.unwrap().state.messages, 1);
}
