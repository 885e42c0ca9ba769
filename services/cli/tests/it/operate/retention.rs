use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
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

    // History expires by the week.
    rig.let_pass("128 days", &["inbox", "mail", "contacts"]).await;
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
    rig.await_sql("select count(*) from @mail.keys where kept_since < now() - interval '1d'", &["0"]).await;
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

/// Prunes the inbox and the effects to the end, as their processes do by the hour.
async fn prune(rig: &Rig) {
    const DAY: Duration = Duration::from_secs(86_400);
    let retention = ledger::Retention { payloads: Duration::ZERO, history: 120 * DAY, keys: None };
    let pool = sqlx::PgPool::connect(&rig.postgres.url).await.unwrap();
    let ledger = |name| ledger::Ledger::new(pool.clone(), &format!("hooklatch_{name}"));
    while retention.prune_inbox(&ledger("inbox"), Timestamp::now()).await.unwrap() {}
    for effect in ["effect_contacts", "effect_mail"] {
        while retention.prune_effect(&ledger(effect), Timestamp::now()).await.unwrap() {}
    }
    pool.close().await;
}

#[tokio::test]
async fn case_65_after_400_days_no_table_is_larger_and_pruning_costs_no_more() {
    let rig = Rig::new(&[&admin(), BILLING, CONTACTS, MAIL]).await;
    let sizes = "select c.oid::regclass, (xpath('//n/text()', query_to_xml('select count(*) n from ' || c.oid::regclass, false, true, '')))[1]
        from pg_class c where relkind in ('r', 'p') and not relispartition and relnamespace::regnamespace::text like 'hooklatch%'
        union all select 'pg_inherits', count(*)::text::xml from pg_inherits
        order by 1";
    let mut measured = Vec::new();
    for day in (14..=406).step_by(14) {
        let all = rig.serve("all").await;
        rig.broker.publish_raw(b"\xff not an envelope").await;
        let events = (0..10).flat_map(|number| {
            let (id, name) = (|kind| format!("evt_{kind}_{day}_{number}"), format!("cus_{number}"));
            let paid = invoice_paid(&id("paid"), &id("invoice"));
            [paid.clone(), paid, customer(&id("customer"), day, &name, &day.to_string())]
        });
        join_all(events.map(|event| all.deliver(event))).await;
        rig.settle(&["inbox", "contacts", "mail"]).await;
        rig.succeed(&format!("replay --event evt_paid_{day}_0 --yes")).await;
        let is_measured = matches!(day, 154 | 406);
        if is_measured {
            // A running consumer joins the ranges that it has read.
            rig.await_sql("select from (table @inbox.positions union all table @contacts.positions union all table @mail.positions) all_of_them
                group by partition having count(*) > 3", &[]).await;
        }
        all.stop().await;

        rig.let_pass("14 days", &["inbox", "contacts", "mail"]).await;
        if is_measured {
            rig.sql("vacuum analyze").await;
            measured.push((rig.rows_read(async || prune(&rig).await).await, rig.sql(sizes).await));
        } else {
            prune(&rig).await;
        }
    }
    let [(early_cost, early), (late_cost, late)] = &measured[..] else { unreachable!() };
    let total = |read: &[(String, u64)]| read.iter().map(|(_, rows)| rows).sum::<u64>();
    assert!(
        total(late_cost) < total(early_cost) * 3 / 2,
        "at first it read {early_cost:?}, and in the end {late_cost:?}"
    );
    let rows = |line: &String| line.rsplit('|').next().unwrap().parse::<u64>().unwrap();
    let grown = early.iter().zip(late).filter(|(early, late)| rows(late) > rows(early) * 3 / 2 + 4);
    // A business key is kept for good unless `keys_expire` is set.
    assert_eq!(Vec::from_iter(grown.map(|(_, late)| late.split('|').next().unwrap())), ["hooklatch_effect_mail.keys"]);
    assert_eq!(rig.sql("select count(*) from @mail.keys where kept_since is not null").await, ["290"]);
}

#[tokio::test]
async fn case_65_a_failing_prune_shows_in_status_until_it_works_again() {
    let rig = Rig::new(&[&admin(), BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "contacts", &[&customer("evt_1", 1, "cus_1", "a")]).await;
    all.stop().await;
    rig.let_pass("128 days", &["contacts"]).await;
    rig.sql(
        "create function refuse() returns trigger language plpgsql as $$ begin raise exception 'the disk is full'; end $$;
         create trigger refuse before delete on @contacts.keys for each row execute function refuse()",
    )
    .await;
    let all = rig.serve("all").await;
    let status = async || run(rig.command("status --check")).await;
    testkit::until(status, |(is_well, text)| !is_well && text.contains("the disk is full")).await;
    let failing = r#"hooklatch_pruning_failing{consumer="effect-contacts"} 1"#;
    testkit::until(async || all.monitor("metrics").await.1, |metrics| metrics.contains(failing)).await;
    all.stop().await;

    rig.sql("drop function refuse cascade").await;
    let _all = rig.serve("all").await;
    testkit::until(status, |(is_well, _)| *is_well).await;
    assert_eq!(rig.sql("select count(*) from @contacts.history").await, ["0"]);
}
