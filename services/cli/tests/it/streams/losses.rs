use envelope::{Envelope, Key, Message};
use testkit::until;

use crate::rig::{stripe::*, *};

async fn shows(service: &Service, metric: &str) {
    until(async || service.monitor("metrics").await.1, |metrics| metrics.lines().any(|line| line.starts_with(metric)))
        .await;
}

async fn deliver(ingress: &Service, numbers: std::ops::Range<u32>) {
    for number in numbers {
        let event = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        testkit::eventually(200, async || answer(ingress.signed("billing", &event)).await.0).await;
    }
}

#[tokio::test]
async fn case_19_messages_that_expire_unread_are_a_gap() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let (ingress, inbox, mail) = (rig.serve("ingress").await, rig.serve("inbox").await, rig.serve("effect mail").await);
    deliver(&ingress, 0..2).await;
    rig.settle(&["mail"]).await;
    // The marks of the outcomes are messages too.
    rig.await_sql("select from @mail.marks", &[]).await;
    rig.settle(&["mail"]).await;
    mail.stop().await;

    deliver(&ingress, 2..7).await;
    rig.settle(&["inbox"]).await;
    rig.broker.expire(rig.stream().inspect().await.unwrap().partitions.len()).await;
    deliver(&ingress, 7..8).await;
    let mail = rig.serve("effect mail").await;
    rig.await_sql("select kind, sum(messages) from @mail.gaps group by kind", &["expired|5"]).await;

    let covered = "select event_id from @inbox.events e where event_key not in (select event_key from @mail.receipts)
        and exists (select from @mail.gaps where e.received_at between after - interval '1s' and before) order by 1";
    rig.settle(&["mail"]).await;
    assert_eq!(rig.sql(covered).await, ["evt_2", "evt_3", "evt_4", "evt_5", "evt_6"]);
    assert_eq!(rig.subjects().await, ["Receipt in_0", "Receipt in_1", "Receipt in_7"]);
    let gaps = rig.sql("select count(*) from @mail.gaps").await.remove(0);
    shows(&mail, &format!("hooklatch_gaps{{consumer=\"effect-mail\"}} {gaps}")).await;
    shows(&inbox, "hooklatch_gaps{consumer=\"inbox\"} 0").await;
    assert_contains(&mail.daemon.log(), &["gap: the stream lost messages"]);
}

#[tokio::test]
async fn a_stream_that_is_made_again_is_a_gap_and_the_services_go_on() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    deliver(&all, 0..3).await;
    rig.settle(&["inbox", "mail"]).await;

    rig.broker.delete_stream().await;
    all.reports("does not exist").await;
    assert_eq!(answer(all.signed("billing", "{}")).await.0, 503);
    rig.succeed("migrate").await;
    deliver(&all, 2..9).await;

    rig.await_sql("select kind from @mail.gaps union all select kind from @inbox.gaps", &["recreated"; 2]).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, Vec::from_iter((0..9).map(|number| format!("Receipt in_{number}"))));
}

#[tokio::test]
async fn lag_and_its_age_are_exported_while_a_consumer_cannot_claim() {
    let mut rig = Rig::new(&[BILLING]).await;
    let all = rig.serve("all").await;
    rig.postgres.daemon.stop();
    deliver(&all, 0..3).await;
    shows(&all, "hooklatch_lag_messages{consumer=\"inbox\"} 3").await;
    let age = |metrics: String| {
        metrics
            .lines()
            .find_map(|line| line.strip_prefix("hooklatch_backlog_age_seconds{consumer=\"inbox\"} ")?.parse().ok())
    };
    until(async || age(all.monitor("metrics").await.1), |age: &Option<f64>| *age > Some(1.0)).await;

    rig.postgres.restart().await.unwrap();
    shows(&all, "hooklatch_lag_messages{consumer=\"inbox\"} 0").await;
}

#[tokio::test]
async fn junk_is_recorded_and_passed_and_unknown_fields_are_accepted() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    rig.broker.publish_raw(b"\xff junk").await;
    let id = || Key::max().as_bytes().to_vec().into();
    let envelope = Envelope {
        delivery_id: id(),
        event_key: id(),
        environment: "test".into(),
        source: "billing".into(),
        event_id: "evt_future".into(),
        event_type: "invoice.paid".into(),
        received_at: now() * 1_000_000_000,
        body: invoice_paid("evt_future", "in_future").to_string().into(),
        ..Envelope::default()
    };
    // Field 1000, two bytes long.
    let bytes = [envelope.encode_to_vec(), vec![0xc2, 0x3e, 2, b'h', b'i']].concat().into();
    rig.stream().publish(vec![stream::Outgoing { key: Key::max(), bytes }]).await.unwrap();

    let all = rig.serve("all").await;
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_future"]);
    assert_eq!(
        rig.sql("select bytes from @inbox.undecodable union all select bytes from @mail.undecodable").await,
        ["\\xff206a756e6b"; 2]
    );
    shows(&all, "hooklatch_undecodable_total{consumer=\"inbox\"} 1").await;
}
