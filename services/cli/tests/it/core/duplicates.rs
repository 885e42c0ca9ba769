use futures_util::future::join_all;
use serde_json::json;
use testkit::{Direction, Proxy};

use crate::rig::{stripe::*, *};

const COUNTS: &str = "select event_id, deliveries, duplicates, changed from @inbox.event_counts order by 1, source";

#[tokio::test]
async fn case_01_a_copy_during_processing_and_one_after() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let smtp = Proxy::start(rig.mailpit.smtp_port).await;
    let mut command = rig.command("serve all");
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let (all, event) = (rig.start(command).await, invoice_paid("evt_1", "in_1"));

    smtp.hold(Direction::ToServer, "RCPT");
    all.deliver(&event).await;
    smtp.holding().await;
    all.deliver(&event).await;
    testkit::eventually(0, async || rig.stream().backlog("effect-mail").await.unwrap().messages).await;
    assert_eq!(rig.sql("select state from @mail.actions").await, ["running"]);

    smtp.release();
    rig.settle(&["mail"]).await;
    all.deliver(&event).await;
    rig.settle(&["inbox", "mail"]).await;

    assert_eq!(rig.sql(COUNTS).await, ["evt_1|3|2|0"]);
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    let message_id = format!("done|1|<{}>", rig.mailpit.messages().await.unwrap()[0].message_id);
    assert_eq!(rig.sql("select state, attempts, destination_id from @mail.actions").await, [message_id]);
    assert_eq!(rig.sql("select count(*) from @mail.contents").await, ["0"], "a finished action drops its content");
}

#[tokio::test]
async fn case_02_fifty_copies_at_once_through_two_processes_of_each_kind() {
    let rig = Rig::new(&[BILLING, ACCESS, CONTACTS, MAIL]).await;
    let services = ["ingress", "inbox", "effect access", "effect contacts", "effect mail"];
    let processes = join_all(services.iter().flat_map(|service| [rig.serve(service), rig.serve(service)])).await;

    let events = [
        invoice_paid("evt_1", "in_1"),
        customer("evt_2", now(), "cus_1", "a@example.com"),
        subscription("evt_3", "created", now(), "cus_1/sub_1", "active"),
    ];
    let copies = (0..50).flat_map(|copy| events.iter().map(move |event| (copy % 2, event)));
    join_all(copies.map(|(ingress, event)| processes[ingress].deliver(event))).await;
    rig.settle(&["inbox", "access", "contacts", "mail"]).await;

    assert_eq!(rig.sql(COUNTS).await, ["evt_1|50|49|0", "evt_2|50|49|0", "evt_3|50|49|0"]);
    for effect in ["access", "contacts", "mail"] {
        assert_eq!(rig.sql(&format!("select state, attempts from @{effect}.actions")).await, ["done|1"]);
    }
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(rig.sql("select fields ->> 'email' from @contacts.records").await, ["a@example.com"]);
    assert_eq!(processes[4].features("billing", "cus_1").await, ["pro"]);
}

#[tokio::test]
async fn case_09_a_changed_payload_is_quarantined_and_causes_nothing() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let (all, first) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&first).await;
    for (field, value) in [("amount_paid", json!(9999)), ("id", json!("in_2")), ("id", json!("in_2"))] {
        let mut changed = first.clone();
        changed["data"]["object"][field] = value;
        all.deliver(changed).await;
    }
    rig.settle(&["inbox", "mail"]).await;

    assert_eq!(rig.sql(COUNTS).await, ["evt_1|4|0|3"]);
    let kept = "select event_id from @inbox.quarantine join @inbox.payloads on delivery_id = any (deliveries)";
    assert_eq!(rig.sql(kept).await, ["evt_1", "evt_1"], "one entry for each other version");
    let mails = rig.mailpit.messages().await.unwrap();
    assert_eq!(Vec::from_iter(mails.iter().map(|mail| mail.snippet.as_str())), ["We received 15.00 USD."]);
}

#[tokio::test]
async fn case_10_other_whitespace_key_order_or_retry_count_is_a_plain_duplicate() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let (all, mut event) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&event).await;
    all.deliver(format!("{event:#}\r\n")).await;
    let members = event.as_object().unwrap().iter().rev().map(|(name, value)| format!("{name:?}:{value}"));
    all.deliver(format!("{{{}}}", Vec::from_iter(members).join(","))).await;
    event["pending_webhooks"] = json!(1);
    all.deliver(&event).await;
    rig.settle(&["inbox", "mail"]).await;

    assert_eq!(rig.sql(COUNTS).await, ["evt_1|4|3|0"]);
    assert_eq!(rig.sql("select count(*) from @inbox.quarantine").await, ["0"]);
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

fn second_source(settings: &str) -> String {
    let rule = &MAIL[MAIL.find("[[").unwrap()..];
    format!("{}{settings}\n{}", BILLING.replace("billing", "other"), rule.replace("billing", "other"))
}

#[tokio::test]
async fn case_11_one_id_in_two_tenants_accounts_or_environments_is_two_events() {
    let rig = Rig::new(&[BILLING, MAIL, &second_source("")]).await;
    let (all, event) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&event).await;
    all.deliver_to("other", &event).await;
    let mut connected = event.clone();
    connected["account"] = json!("acct_1");
    all.deliver(connected).await;
    rig.settle(&["inbox", "mail"]).await;

    let path = rig.folder.path().join("hooklatch.toml");
    let staging = std::fs::read_to_string(&path).unwrap().replace("environment = \"test\"", "environment = 'staging'");
    let staging = staging.replace(&rig.broker.stream, &format!("{}-staging", rig.broker.stream));
    std::fs::write(path.with_file_name("staging.toml"), &staging).unwrap();
    assert_contains(
        &rig.fail("--config staging.toml migrate").await,
        &["belongs to the environment \"test\"", "database.prefix"],
    );
    std::fs::write(path.with_file_name("staging.toml"), format!("database.prefix = 'staging'\n{staging}")).unwrap();
    rig.succeed("--config staging.toml migrate").await;
    let staging = rig.serve("all --config staging.toml").await;
    staging.deliver(&event).await;
    rig.await_sql("select state from staging_effect_mail.actions", &["done"]).await;

    let keys =
        "select count(distinct effect_key) from (table @mail.actions union all table staging_effect_mail.actions) a";
    assert_eq!(rig.sql(keys).await, ["4"]);
    assert_eq!(rig.sql(COUNTS).await, ["evt_1|1|0|0"; 3]);
    assert_eq!(rig.subjects().await, ["Receipt in_1"; 4]);
}

#[tokio::test]
async fn two_sources_of_one_tenant_share_their_actions() {
    let rig = Rig::new(&[BILLING, MAIL, &second_source("tenant = 'billing'")]).await;
    let (all, event) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&event).await;
    all.deliver_to("other", &event).await;
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.sql(COUNTS).await, ["evt_1|1|0|0"; 2]);
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn case_12_two_events_for_one_invoice_send_one_receipt() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let ingress = rig.serve("ingress").await;
    // The first two meet in one batch; the third finds the action in the ledger.
    ingress.deliver(invoice_paid("evt_1", "in_1")).await;
    ingress.deliver(invoice_paid("evt_2", "in_1")).await;
    let _mail = rig.serve("effect mail").await;
    rig.settle(&["mail"]).await;
    ingress.deliver(invoice_paid("evt_3", "in_1")).await;
    rig.settle(&["mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    let first = rig.sql("select event_id from @mail.receipts where outcome = 'planned'").await.join(",");
    let repeats =
        "select outcome, r.reason from @mail.receipts r join @mail.actions a on r.actions = array[a.effect_key]
        where r.event_key <> a.event_key";
    assert_eq!(rig.sql(repeats).await, vec![format!("same_action|the same action as the event {first}"); 2]);
}

#[tokio::test]
async fn case_25_a_missing_business_key_is_a_dead_letter_for_each_event() {
    let rig =
        Rig::new(&[BILLING, &MAIL.replace("once_per = \"body.data.object.id", "once_per = \"body.data.object.number")])
            .await;
    let all = rig.serve("all").await;
    for (number, value) in [None, None, Some(json!(null)), Some(json!("")), Some(json!("N-1"))].into_iter().enumerate()
    {
        let mut event = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        event["data"]["object"].as_object_mut().unwrap().extend(value.map(|value| ("number".to_owned(), value)));
        all.deliver(event).await;
    }
    rig.settle(&["mail"]).await;

    let dead = "select event_id, outcome from @mail.receipts join @mail.actions a using (event_key) join @mail.contents using (effect_key)
        where state = 'dead' and a.reason like '%body.data.object.number%' order by 1";
    assert_eq!(rig.sql(dead).await, ["evt_0|failed", "evt_1|failed", "evt_2|failed", "evt_3|failed"]);
    assert_eq!(rig.subjects().await, ["Receipt in_4"]);
}

#[tokio::test]
async fn a_once_per_value_that_is_another_events_id_is_the_same_action_in_either_order() {
    let mail = MAIL.replace("once_per = \"body.data.object.id\"", "once_per = 'event.id'");
    let rig = Rig::new(&[BILLING, &mail]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("ord-1001", "first")]).await;
    all.stop().await;

    // A rule of the same name shares the keys, also those that were stored before it was added.
    let shipped = MAIL[MAIL.find("[[effects").unwrap()..].replace("invoice.paid", "order.shipped");
    rig.migrate(&[BILLING, &mail, &shipped]).await;
    let all = rig.serve("all").await;
    let shipment = |id, order| {
        let mut event = invoice_paid(id, order);
        event["type"] = "order.shipped".into();
        event
    };
    let events = [shipment("ship-77", "ord-1001"), shipment("ship-78", "ord-2002"), invoice_paid("ord-2002", "late")];
    rig.in_turn(&all, "mail", &events.each_ref()).await;
    assert_eq!(rig.subjects().await, ["Receipt first", "Receipt ord-2002"]);
}
