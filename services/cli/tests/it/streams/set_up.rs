use crate::rig::{broker::is_kafka, stripe::*, *};

#[tokio::test]
async fn a_lossy_stream_is_refused_with_the_remedy() {
    let rig = Rig::unconfigured().await;
    rig.configure(&[BILLING]);
    rig.broker.create_stream(true).await;
    let remedy = if is_kafka() { "cleanup.policy=delete" } else { "file storage" };
    testkit::until(async || rig.stream().inspect().await, |extent| matches!(extent, Err(stream::Error::Unfit(_))))
        .await
        .unwrap_err();
    for command in ["migrate", "serve ingress", "serve inbox"] {
        assert_contains(&rig.fail(command).await, &["can lose events", remedy]);
    }
}

#[tokio::test]
async fn someone_elses_stream_is_accepted_and_changed_only_as_asked() {
    let rig = Rig::unconfigured().await;
    rig.broker.create_stream(false).await;
    rig.configure(&[BILLING, MAIL]);
    testkit::until(async || rig.stream().inspect().await, Result::is_ok).await.unwrap();
    let notes = rig.succeed("migrate").await;
    assert_contains(
        &notes,
        &["fewer than 3 replicas", if is_kafka() { "2 partitions, 1 replica(s), 168 hours" } else { "0 MiB, 0 hours" }],
    );

    let settings = "stream.retention = '2d'\nstream.partitions = 4\nstream.max_size = '1 GiB'\nstream.consumer_prefix = 'ours'\n\
        stream.kafka = { linger.ms = 3, 'client.rack' = 'a' }";
    rig.configure(&[settings, BILLING, MAIL]);
    let expected = if is_kafka() { "4 partitions, 1 replica(s), 48 hours" } else { "1024 MiB, 48 hours" };
    if !is_kafka() {
        // With a size limit, its `discard: old` would drop unread events.
        assert_contains(&rig.fail("migrate").await, &["discard: new"]);
        let jetstream = rig.broker.jetstream().await;
        let mut config = jetstream.get_stream(&rig.broker.stream).await.unwrap().cached_info().config.clone();
        config.discard = async_nats::jetstream::stream::DiscardPolicy::New;
        jetstream.update_stream(config).await.unwrap();
    }
    testkit::until(async || rig.succeed("migrate").await, |notes| notes.contains(expected)).await;

    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn a_property_that_breaks_a_promise_is_a_fault() {
    let folder = tempfile::tempdir().unwrap();
    let properties = "[stream.kafka]\nacks = 1\nenable.auto.offset.store = true\n'topic.request.required.acks' = 0\nlingr.ms = 5\nlinger.ms = 5";
    std::fs::write(folder.path().join("hooklatch.toml"), format!("environment = 'e'\n{BILLING}\n{properties}"))
        .unwrap();
    let mut command = std::process::Command::new(HOOKLATCH);
    command.arg("check").current_dir(folder.path());
    let (_, faults) = run(command).await;
    assert_contains(&faults, &["4 faults", "stream.kafka.acks: hooklatch's promises depend", "stream.kafka.lingr.ms"]);
}

#[tokio::test]
async fn kafka_records_have_the_event_key_and_a_full_nats_stream_refuses() {
    if is_kafka() {
        use rdkafka::{Message, consumer::*};
        let rig = Rig::new(&[BILLING]).await;
        let all = rig.serve("all").await;
        all.deliver(invoice_paid("evt_1", "in_1")).await;
        rig.settle(&["inbox"]).await;
        let mut config = rdkafka::ClientConfig::new();
        config.set("bootstrap.servers", &rig.broker.url["kafka://".len()..]).set("auto.offset.reset", "earliest");
        let reader: StreamConsumer = config.set("group.id", &rig.broker.stream).create().unwrap();
        reader.subscribe(&[&rig.broker.stream]).unwrap();
        assert_eq!(
            reader.recv().await.unwrap().key().unwrap(),
            rig.sql("select event_key from @inbox.events").await[0].as_bytes()
        );
    } else {
        let rig = Rig::new(&["stream.max_size = '2 KiB'", BILLING]).await;
        let (ingress, mut accepted) = (rig.serve("ingress").await, 0);
        while answer(ingress.signed("billing", invoice_paid(&format!("evt_{accepted}"), "in_1"))).await.0 == 200 {
            accepted += 1;
            assert!(accepted < 10);
        }
        let _inbox = rig.serve("inbox").await;
        rig.settle(&["inbox"]).await;
        assert_eq!(rig.sql("select count(*), count(*) > 0 from @inbox.events").await, [format!("{accepted}|t")]);
    }
}
