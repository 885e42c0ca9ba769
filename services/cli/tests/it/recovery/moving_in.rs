use std::fs;

use serde_json::json;

use super::{Stripe, subscription_object};
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

/// The most that the process has had in memory, in KiB.
fn peak_memory(service: &Service) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", service.daemon.id().unwrap())).unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok()).unwrap()
}

#[tokio::test]
async fn case_51_forty_thousand_subscribers_get_access_and_no_receipt_again() {
    let stripe = Stripe::start(None).await;
    let welcome = "[[effects.mail.rules]]\nname = 'welcome'\nsource = 'billing'\ntypes = ['customer.subscription.*']\n\
        once_per = 'event.object_id'\nresource = 'event.object_id'\nto = 'a@example.com'\nsubject = 'Welcome'\ntext = 'Hello'";
    let rig = Rig::new(&[&admin(), &stripe.source(""), ACCESS, MAIL, welcome]).await;
    let (admin, fetcher, access) =
        (rig.serve("admin").await, rig.serve("fetcher").await, rig.serve("effect access").await);
    let _mail = rig.serve("effect mail").await;

    let write = |name, header: &str, row: fn(u32) -> String| {
        fs::write(rig.folder.path().join(name), format!("{header}\r\n{}", String::from_iter((0..40_000).map(row))))
            .unwrap();
    };
    write("sent.csv", "\u{feff}Receipts\r\n\r\nSent;Invoice ID", |n| format!("yes;in_{n}\r\n"));
    write("users.csv", "id,stripe_customer", |n| format!("{n},cus_{n}\n"));
    let import = "import sent.csv --effect mail --rule receipt --column invoice_id";
    assert_eq!(rig.ask(&format!("{import} --dry-run")).await, json!({ "added": 40_000, "known": 0 }));
    assert_eq!(rig.ask(import).await, json!({ "added": 40_000, "known": 0 }));
    assert_eq!(rig.ask(import).await, json!({ "added": 0, "known": 40_000 }));
    rig.succeed("import users.csv --effect access --column stripe_customer --column id").await;

    let padding = "x".repeat(1500);
    let subscription = |n| {
        let mut object = subscription_object(&format!("cus_{n}/sub"), "active");
        object["description"] = json!(padding);
        object
    };
    let mut peaks = Vec::new();
    for count in [2_000, 40_000] {
        stripe.has("/subscriptions", (0..count).map(subscription));
        assert_eq!(rig.ask("backfill --source billing --objects").await["seen"], count);
        peaks.push(peak_memory(&fetcher));
    }
    println!("the fetcher's peak memory in KiB, after 2,000 and 40,000: {peaks:?}");
    // They are 65 MB in all.
    assert!(peaks[1] < peaks[0] + 15_000, "{peaks:?}");
    rig.settle(&["access", "mail"]).await;
    assert_eq!(rig.sql("select count(*) from @access.grants where active").await, ["40000"]);
    assert_eq!(access.features("billing", "39999").await, ["pro"]);

    stripe.has("/events", [invoice_paid("evt_1", "in_7"), invoice_paid("evt_2", "in_new")]);
    rig.succeed("backfill --source billing --since 1h").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_new"]);
    admin.stop().await;
}

#[tokio::test]
async fn a_bad_row_imports_nothing_and_a_key_with_parts_needs_them_all() {
    let mail = MAIL.replace("\"body.data.object.id\"", "\"[body.data.object.customer, body.data.object.id]\"");
    let rig = Rig::new(&[&admin(), BILLING, &mail]).await;
    let all = rig.serve("all").await;
    let (file, import) =
        (rig.folder.path().join("sent.csv"), "import sent.csv --effect mail --rule receipt --column customer");
    fs::write(&file, "customer,invoice\ncus_1,in:1\ncus_1,\n").unwrap();
    assert_contains(
        &rig.fail(&format!("{import} --column invoice")).await,
        &["nothing was imported", "line 3: invoice is empty"],
    );
    assert_contains(&rig.fail(import).await, &["one column for each of its parts"]);
    assert_contains(
        &rig.fail(&format!("{import} --column customer --column customer")).await,
        &["one column for each"],
    );
    assert_eq!(rig.sql("select count(*) from @mail.keys").await, ["0"]);

    fs::write(&file, "customer,invoice\ncus_1,in:1\n").unwrap();
    rig.succeed(&format!("{import} --column invoice")).await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in:1"), &invoice_paid("evt_2", "in_2")]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_2"]);
}

#[tokio::test]
async fn case_63_an_action_that_waits_does_not_run_once_its_key_is_imported() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause mail").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    all.deliver(invoice_paid("evt_2", "in_2")).await;
    rig.await_sql("select state from @mail.actions", &["pending"; 2]).await;

    fs::write(rig.folder.path().join("sent.csv"), "invoice\nin_1\n").unwrap();
    rig.succeed("import sent.csv --effect mail --rule receipt --column invoice").await;
    rig.succeed("resume mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_2"]);
    assert_contains(&rig.states("mail").await[0], &["evt_1|done|its key was imported"]);
}

#[tokio::test]
async fn the_ids_of_events_can_be_imported_for_a_rule_without_once_per() {
    let receiver = testkit::StandIn::accepting().await;
    let rig = Rig::new(&[&admin(), BILLING, &forward(&receiver.url, "deduplicates = false")]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "app", &[&invoice_paid("evt_before", "in_1")]).await;
    fs::write(rig.folder.path().join("seen.csv"), "id\nevt_before\nevt_elsewhere\n").unwrap();
    assert_eq!(rig.ask("import seen.csv --effect app --rule all --column id").await, json!({ "added": 1, "known": 1 }));
    rig.in_turn(&all, "app", &[&invoice_paid("evt_elsewhere", "in_2"), &invoice_paid("evt_new", "in_3")]).await;
    assert_eq!(
        Vec::from_iter(receiver.requests().iter().map(|request| request.json()["id"].take())),
        ["evt_before", "evt_new"]
    );
}

#[tokio::test]
async fn a_key_that_is_imported_while_its_event_is_claimed_does_not_run() {
    let receiver = testkit::StandIn::accepting().await;
    let rig = Rig::new(&[&admin(), BILLING, &forward(&receiver.url, "deduplicates = false")]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause app").await;
    // Stops the import after it has stored its keys, and before its commit.
    let mut blocker = rig.connect().await;
    sqlx::raw_sql("begin; lock hooklatch_effect_app.decisions in share mode").execute(&mut blocker).await.unwrap();
    fs::write(rig.folder.path().join("seen.csv"), "id\nevt_1\n").unwrap();
    let race = async {
        rig.await_sql("select count(*) from pg_stat_activity where wait_event = 'relation'", &["1"]).await;
        all.deliver(invoice_paid("evt_1", "in_1")).await;
        rig.await_sql("select state from @app.actions", &["pending"]).await;
        drop(blocker);
    };
    tokio::join!(rig.succeed("import seen.csv --effect app --rule all --column id"), race);

    rig.succeed("resume app").await;
    rig.settle(&["app"]).await;
    assert_contains(&rig.states("app").await[0], &["evt_1|done|its key was imported"]);
    assert_eq!(receiver.requests().len(), 0);
    assert_eq!(rig.ask("import seen.csv --effect app --rule all --column id").await["known"], 1);
}
