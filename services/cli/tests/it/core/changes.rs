//! Changing the configuration.

use crate::rig::{stripe::*, *};

const THANKS: &str = r#"
[[effects.mail.rules]]
name = "thanks"
source = "billing"
types = ["invoice.paid", "customer.updated"]
once_per = "body.data.object.id"
to = "buyer@example.com"
subject = "Thanks {{ body.data.object.id }}"
text = "Thanks."
"#;

#[tokio::test]
async fn case_06_a_rewind_after_a_rule_change_fires_nothing() {
    let other = BILLING.replace("billing", "other");
    let rig = Rig::new(&[BILLING, &other, MAIL]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    all.deliver(customer("evt_2", now(), "cus_1", "a@example.com")).await;
    all.deliver_to("other", invoice_paid("evt_3", "in_3")).await;
    rig.settle(&["inbox", "mail"]).await;
    all.stop().await;

    // A new version, a new rule, and a source that the effect did not read before.
    let receipt = format!("{MAIL}version = 2");
    rig.migrate(&[BILLING, &other, &receipt, THANKS, &THANKS.replace("billing", "other")]).await;
    rig.rewind(&["inbox", "effect-mail"]).await;
    let _all = rig.serve("all").await;
    rig.settle(&["inbox", "mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(rig.sql("select count(*) from @inbox.deliveries").await, ["3"]);
}

#[tokio::test]
async fn case_18_an_effect_that_is_added_later_leaves_the_past_alone() {
    let rig = Rig::new(&[BILLING, CONTACTS]).await;
    let ingress = rig.serve("ingress").await;
    let aged = |number: i64, days: i64| {
        let mut event = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        event["created"] = (now() - days * 86_400).into();
        event
    };
    for days in 0..7 {
        ingress.deliver(aged(days, days)).await;
    }
    ingress.deliver(customer("evt_old", now() - 6 * 86_400, "cus_1", "a@example.com")).await;

    rig.migrate(&[BILLING, CONTACTS, MAIL]).await;
    ingress.deliver(aged(7, 1)).await;
    ingress.deliver(aged(8, 0)).await;
    let _all = rig.serve("all").await;
    rig.settle(&["contacts", "mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_8"]);
    assert_eq!(rig.sql("select count(*) from @mail.receipts where outcome = 'skipped'").await, ["9"]);
    assert_eq!(
        rig.sql("select match_value from @contacts.records").await,
        ["cus_1"],
        "a founding effect starts at the beginning"
    );
}

#[tokio::test]
async fn case_43_a_process_with_old_rules_stops_claiming() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let (ingress, old) = (rig.serve("ingress").await, rig.serve("effect mail").await);
    rig.migrate(&[BILLING, MAIL, THANKS]).await;
    ingress.deliver(invoice_paid("evt_1", "in_1")).await;
    assert_eq!(old.reports("other rules").await, 503);
    assert_contains(&old.daemon.log(), &["not claiming"]);
    assert_eq!(rig.sql("select count(*) from @mail.receipts").await, ["0"]);

    let _new = rig.serve("effect mail").await;
    ingress.deliver(invoice_paid("evt_2", "in_2")).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2", "Thanks in_1", "Thanks in_2"]);
}

#[tokio::test]
async fn case_44_a_rename_is_refused_until_the_file_says_what_is_meant() {
    let rig = Rig::new(&[BILLING, ACCESS, MAIL]).await;
    let (all, first) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&first).await;
    all.deliver(subscription("evt_0", "created", now(), "cus_1/sub_1", "active")).await;
    rig.settle(&["inbox", "access", "mail"]).await;
    all.stop().await;

    let original = [BILLING, ACCESS, MAIL].concat();
    let source = |text: &str| text.replace("sources.billing", "sources.shop").replace("\"billing\"", "\"shop\"");
    let rule = |text: &str| text.replace("\"receipt\"", "\"invoice\"");
    let effect = |text: &str| text.replace("effects.mail", "effects.post");
    for (changed, advice) in [
        (source(&original), "`was = \"billing\"`"),
        (rule(&original), "`was = \"receipt\"`"),
        (effect(&original), "`was = \"mail\"`"),
        (original.replace("provider =", "tenant = 'acme'\nprovider ="), "`tenant_was = \"billing\"`"),
        (original.replace("once_per = \"body.data.object.id", "once_per = \"event.id"), "`version = 2`"),
        ([BILLING, MAIL].concat(), "`retired_effects = [\"access\"]`"),
    ] {
        rig.configure(&[&changed]);
        assert_contains(&rig.fail("migrate").await, &[advice]);
    }
    assert_eq!(
        rig.sql("select count(*) from pg_namespace where nspname like '%post'").await,
        ["0"],
        "a refusal changes nothing"
    );

    let renamed = effect(&rule(&source(&original)))
        .replace("provider =", "was = 'billing'\nprovider =")
        .replace("kind = \"email\"", "kind = 'email'\nwas = 'mail'")
        .replace("name = \"invoice\"", "name = 'invoice'\nwas = 'receipt'");
    rig.migrate(&[&renamed]).await;
    let all = rig.serve("all").await;
    for event in [first, invoice_paid("evt_2", "in_1"), invoice_paid("evt_3", "in_3")] {
        all.deliver_to("shop", event).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_3"]);
    assert_eq!(rig.sql("select duplicates from @inbox.event_counts where event_id = 'evt_1'").await, ["1"]);
    for tenant in ["shop", "billing"] {
        assert_eq!(all.features(tenant, "cus_1").await, ["pro"]);
    }
    rig.migrate(&["retired_effects = ['mail']", &renamed[..renamed.find("[effects.post]").unwrap()]]).await;
}

#[tokio::test]
async fn new_features_reach_existing_subscribers() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    all.deliver(subscription("evt_1", "created", now(), "cus_1/sub_1", "active")).await;
    rig.settle(&["access"]).await;
    rig.migrate(&[BILLING, &ACCESS.replace("price_team", "prod_1")]).await;
    assert_eq!(all.features("billing", "cus_1").await, ["pro", "team"]);
}

#[tokio::test]
async fn nothing_but_migrate_creates_anything() {
    let rig = Rig::unconfigured().await;
    rig.configure(&[BILLING, MAIL]);
    let all = Service::spawn(rig.command("serve all"), rig.folder.path()).await;
    all.reports(&format!("{} does not exist; run `hooklatch migrate`", rig.broker.stream)).await;
    all.reports("inbox ledger: the ledger is missing").await;
    assert_eq!(answer(all.signed("billing", "{}")).await.0, 503);

    rig.sql("alter role hooklatch set synchronous_commit = off").await;
    assert_contains(&rig.fail("migrate").await, &["synchronous_commit"]);
    rig.sql("alter role hooklatch reset synchronous_commit").await;
    rig.succeed("migrate").await;
    all.ready().await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn a_consumer_refuses_asynchronous_commits_and_recovers_without_a_restart() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    rig.sql("alter role hooklatch set synchronous_commit = off").await;
    let mail = Service::spawn(rig.command("serve effect mail"), rig.folder.path()).await;
    assert_eq!(mail.reports("ledger: `synchronous_commit` is off").await, 503);
    rig.sql("alter role hooklatch reset synchronous_commit").await;
    mail.ready().await;
}

#[tokio::test]
async fn migrate_refuses_a_database_that_is_not_utf_8() {
    let rig = Rig::unconfigured().await;
    rig.sql("create database narrow encoding 'LATIN1' locale 'C' template template0").await;
    rig.configure(&[BILLING]);
    let mut migrate = rig.command("migrate");
    migrate.env("DATABASE_URL", format!("{}/narrow", rig.postgres.url.rsplit_once('/').unwrap().0));
    assert_contains(&run(migrate).await.1, &["encoding is LATIN1"]);
}
