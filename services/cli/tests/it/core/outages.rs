use serde_json::json;
use sqlx::Executor;
use testkit::{eventually, local::Signal};

use crate::rig::{stripe::*, *};

/// A client as impatient as Slack gets its 503. The time limit is the promise under test.
async fn expect_503(all: &Service) {
    let request = all.signed("billing", invoice_paid("evt_1", "in_1")).timeout(std::time::Duration::from_secs(3));
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 503);
    assert!(response.headers().contains_key("retry-after"));
}

#[tokio::test]
async fn case_13_without_the_broker_the_answer_is_503_and_the_services_outlive_it() {
    let mut rig = Rig::on_own_broker(1, &[BILLING, ACCESS, MAIL]).await;
    let (all, access) = (rig.serve("all").await, rig.serve("effect access").await);

    rig.broker.nodes[0].signal(Signal::SIGSTOP);
    // On a busy machine, some of its threads go on for a moment.
    let threads = format!("/proc/{}/task", rig.broker.nodes[0].id().unwrap());
    let has_stopped = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("status")).unwrap().contains("T (stopped)")
    };
    eventually(true, async || std::fs::read_dir(&threads).unwrap().flatten().all(has_stopped)).await;
    expect_503(&all).await;
    rig.broker.kill(0);
    expect_503(&all).await;
    assert_eq!(all.reports("ingress stream: the broker is unavailable").await, 503);
    assert_eq!(all.monitor("healthz").await.0, 200);
    assert_eq!(access.reports("claims: the broker is unavailable").await, 200, "the read API keeps its traffic");
    let born_in_the_outage = Service::spawn(rig.command("serve ingress"), rig.folder.path()).await;

    rig.broker.restart(0).await;
    born_in_the_outage.ready().await;
    for ingress in [&all, &born_in_the_outage] {
        eventually(200, async || answer(ingress.signed("billing", invoice_paid("evt_1", "in_1"))).await.0).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn case_13_without_the_database_the_answer_is_200_and_effects_catch_up() {
    let mut rig = Rig::new(&[BILLING, ACCESS, MAIL]).await;
    let all = rig.serve("all").await;
    rig.postgres.daemon.end(Signal::SIGQUIT);
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    all.deliver(subscription("evt_2", "created", now(), "cus_1/sub_1", "active")).await;
    all.reports("effect-mail claims: the database").await;
    assert_eq!(answer(all.entitlements("billing", "cus_1").bearer_auth(TOKEN)).await.0, 503);

    rig.postgres.restart().await.unwrap();
    rig.settle(&["inbox", "access", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
    assert_eq!(rig.sql("select count(*) from @inbox.events").await, ["2"]);
    all.ready().await;
    all.stop().await;
}

#[tokio::test]
async fn case_33_email_fails_the_provider_resends_and_only_email_goes_on() {
    let contacts =
        CONTACTS.replace("customer.created", "invoice.paid").replace("object.email", "object.customer_email");
    let mut rig = Rig::new(&[BILLING, &contacts, MAIL]).await;
    rig.mailpit.daemon.stop();
    let (all, event) = (rig.serve("all").await, invoice_paid("evt_1", "in_1"));
    all.deliver(&event).await;
    all.reports("paused: the mail server cannot be used").await;
    rig.settle(&["contacts"]).await;
    let record = "select fields ->> 'email', xmin from @contacts.records";
    let written = rig.sql(record).await;

    all.deliver(&event).await;
    rig.mailpit.restart().await.unwrap();
    rig.settle(&["contacts", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(rig.sql("select attempts from @mail.actions").await, ["1"], "a pause spends no attempts");
    assert!(written[0].starts_with("buyer@example.com|"));
    assert_eq!(rig.sql(record).await, written);
}

#[tokio::test]
async fn a_locked_or_refused_row_does_not_hold_up_its_batch() {
    let rig = Rig::new(&[BILLING, CONTACTS]).await;
    let (ingress, contacts) = (rig.serve("ingress").await, rig.serve("effect contacts").await);
    ingress.deliver(customer("evt_0", 100, "locked", "old@example.com")).await;
    rig.settle(&["contacts"]).await;
    contacts.stop().await;

    rig.sql("alter table @contacts.records add constraint picky check (match_value <> 'refused')").await;
    let mut blocker = rig.connect().await;
    blocker.execute("begin; select from hooklatch_effect_contacts.records for update").await.unwrap();
    for name in ["locked", "refused", "fine"] {
        ingress.deliver(customer(&format!("evt_{name}"), 200, name, "new@example.com")).await;
    }
    let _contacts = rig.serve("effect contacts").await;
    let states = "select event_id, state from @contacts.actions join @contacts.receipts using (event_key) where attempts > 0 order by 1";
    rig.await_sql(states, &["evt_0|done", "evt_fine|done", "evt_locked|pending", "evt_refused|dead"]).await;

    drop(blocker);
    rig.settle(&["contacts"]).await;
    let records = "select match_value, fields ->> 'email' from @contacts.records order by 1";
    assert_eq!(rig.sql(records).await, ["fine|new@example.com", "locked|new@example.com"]);
}

#[tokio::test]
async fn an_effect_can_have_its_own_database_and_needs_no_other_secret() {
    let rig = Rig::unconfigured().await;
    rig.sql("create database own").await;
    let url = format!("{}own", rig.postgres.url.strip_suffix("postgres").unwrap());
    rig.migrate(&[BILLING, MAIL, ACCESS, &format!("database.url = {}", json!(url))]).await;
    let mut command = rig.command("serve effect access");
    command.env_remove("DATABASE_URL").env_remove("STRIPE_SECRET").env_remove("SMTP_URL");
    let access = rig.start(command).await;

    rig.serve("ingress").await.deliver(subscription("evt_1", "created", now(), "cus_1/sub_1", "active")).await;
    eventually(["pro"], async || access.features("billing", "cus_1").await).await;
    assert_eq!(rig.sql("select count(*) from pg_namespace where nspname like '%access'").await, ["0"]);
    assert_eq!(answer(access.entitlements("billing", "cus_1")).await.0, 401);
    assert_eq!(answer(access.entitlements("billing", "cus_1").bearer_auth("wrong")).await.0, 401);
    assert_eq!(answer(access.entitlements("nobody", "cus_1").bearer_auth(TOKEN)).await.0, 404);
}
