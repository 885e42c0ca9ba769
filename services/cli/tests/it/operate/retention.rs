use serde_json::json;

use super::admin;
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn payloads_and_history_go_but_keys_and_unfinished_work_stay() {
    let rig = Rig::new(&[&admin(), "retention.payloads = '1ms'", BILLING, CONTACTS, MAIL]).await;
    let all = rig.serve("all").await;
    let mut dead = invoice_paid("evt_dead", "in_2");
    dead["data"]["object"]["customer_email"] = json!(null);
    let (sent, newer) = (invoice_paid("evt_1", "in_1"), customer("evt_2", 200, "cus_1", "new"));
    rig.in_turn(&all, "mail", &[&sent, &sent, &dead, &newer, &json!({})]).await;
    rig.settle(&["inbox", "contacts"]).await;
    all.stop().await;

    // A process prunes as it starts.
    let all = rig.serve("all").await;
    rig.await_sql(
        "select count(*), count(reason) from @inbox.payloads cross join unnest(deliveries) as delivery_id left join @inbox.quarantine using (delivery_id)",
        &["1|1"],
    )
    .await;
    let progress = rig.ask("replay --yes").await["progress"].take();
    assert_eq!([&progress["expired"], &progress["handled"]], [2, 1], "the dead letter keeps its own envelope");
    all.stop().await;

    let age = |table: &str, columns: &[&str]| {
        format!(
            "update {table} set {};",
            Vec::from_iter(columns.iter().map(|column| format!("{column} = {column} - interval '121d'"))).join(",")
        )
    };
    let effects = ["@mail", "@contacts"].map(|effect| {
        age(&format!("{effect}.actions"), &["created_at", "finished_at"])
            + &age(&format!("{effect}.receipts"), &["claimed_at"])
    });
    rig.sql(&(age("@inbox.events", &["received_at"]) + &effects.concat())).await;
    rig.serve("all").await.stop().await;
    let all = rig.serve("all").await;
    rig.await_sql("select count(*) from @inbox.deliveries", &["1"]).await;
    rig.await_sql("select state from @mail.actions union all select state from @contacts.actions", &["dead"]).await;

    rig.in_turn(&all, "mail", &[&invoice_paid("evt_3", "in_1"), &customer("evt_4", 100, "cus_1", "old")]).await;
    rig.settle(&["contacts"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(rig.sql("select fields ->> 'email' from @contacts.records").await, ["new"]);
    assert_contains(&rig.succeed("actions").await, &["evt_dead"]);
    all.stop().await;

    rig.configure(&[&admin(), BILLING, CONTACTS, &MAIL.replace("from =", "keys_expire = '120d'\nfrom =")]);
    let _all = rig.serve("all").await;
    rig.await_sql("select count(*) from @mail.spent_keys", &["0"]).await;
}

#[tokio::test]
async fn settings_that_let_an_event_outlive_its_keys_are_refused() {
    let rig = Rig::unconfigured().await;
    let keys = MAIL.replace("from =", "keys_expire = '7d'\nfrom =");
    for (top, effect, complaint) in [
        ("retention.history = '20d'\nretention.payloads = '5d'", MAIL, "the provider of billing"),
        ("stream.retention = '200d'", MAIL, "through the stream"),
        ("retention.payloads = '1y'", MAIL, "through a replay"),
        ("", &keys, "keys_expire"),
    ] {
        rig.configure(&[top, BILLING, effect]);
        assert_contains(&rig.fail("check").await, &["outlive its keys", complaint]);
    }
}

/// PostgreSQL refuses to delete from a published table that has no replica identity.
#[tokio::test]
async fn every_table_can_be_published_for_logical_replication() {
    let rig = Rig::new(&[BILLING, ACCESS, CONTACTS]).await;
    let without = "select oid::regclass::text from pg_class where relkind = 'r' and relnamespace::regnamespace::text like 'hooklatch%'
        and relreplident <> 'f' and not exists (select from pg_index where indrelid = pg_class.oid and indisprimary)";
    assert_eq!(rig.sql(without).await, [""; 0]);
}
