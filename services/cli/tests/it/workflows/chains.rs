//! A rule that follows other effects, and what a replay, a redo, a restore or an erasure does to it.

use std::{fs, process::Command};

use serde_json::json;
use testkit::{StandIn, eventually};

use super::*;
use crate::operate::admin;

const CHAIN: [&str; 3] = ["access", "contacts", "mail"];

#[tokio::test]
async fn case_80_one_welcome_after_access_and_the_record_in_either_order() {
    let ((api, billing), mut rig) = (customers().await, Rig::unconfigured().await);
    rig.sql("create database mail").await;
    rig.env.push(("MAIL_DATABASE", format!("{}mail", rig.postgres.url.trim_end_matches("postgres"))));
    let mail = MAIL.replace("lease =", "database.url.env = 'MAIL_DATABASE'\nlease =");
    rig.migrate(&[&admin(), &billing, ACCESS, CONTACTS, &mail, WELCOME]).await;
    let all = rig.serve("all").await;

    let mut first = subscribed("cus_1");
    first["api_version"] = json!("2025-03-31.basil");
    for event in [&first, &first, &contact("cus_2"), &contact("cus_2")] {
        all.deliver(event).await;
    }
    let waiting = async || rig.ask("actions --effect mail --state pending").await["items"][0]["reason_code"].clone();
    eventually(json!("awaiting"), waiting).await;
    let story = testkit::until(
        async || run(rig.command("explain evt_sub_cus_1")).await.1,
        |story| story.contains("waiting for"),
    );
    let parts = ["> access.granted from effects.access", "> - mail, rule welcome", "waiting for `contact`, until"];
    assert_contains(&story.await, &parts);
    assert!(rig.subjects().await.is_empty() && api.requests().is_empty());

    for event in [&contact("cus_1"), &contact("cus_1"), &subscribed("cus_2"), &subscribed("cus_2")] {
        all.deliver(event).await;
    }
    eventually(["Welcome cus_1", "Welcome cus_2"], async || rig.subjects().await).await;
    rig.settle(&["inbox"]).await;
    rig.succeed("replay --yes").await;
    rig.settle_chain(&["access", "contacts"]).await;
    eventually(json!([]), async || rig.ask("actions --effect mail --state pending,running").await["items"].take())
        .await;

    let records = rig.sql("select match_value, id from @contacts.records order by 1").await;
    let expected = records.iter().map(|row| row.split_once('|').unwrap());
    let expected = expected.map(|(id, record)| format!("fetched-{id}@example.com Your account number is {record}."));
    let mails = rig.mailpit.messages().await.unwrap().into_iter();
    let mut mails = Vec::from_iter(mails.map(|mail| format!("{} {}", mail.to[0].address, mail.snippet)));
    mails.sort();
    assert_eq!(mails, Vec::from_iter(expected));
    let fetches = api.requests();
    assert_eq!(fetches.len(), 3, "one fails, and then one for each customer");
    assert!(
        fetches
            .iter()
            .all(|fetch| fetch.line.ends_with("cus_1") == (fetch.header("stripe-version") == "2025-03-31.basil"))
    );
    assert_eq!(
        rig.sql("select distinct event_type from @inbox.events where origin = 'fact' order by 1").await,
        ["access.granted", "customer.done"]
    );
}

/// `app` is called for each invoice, and `next` for each end of that. `next` has no business key.
fn two_calls(first: &StandIn, next: &StandIn) -> String {
    let first =
        calling(&first.url, "source = 'billing'\ntypes = ['invoice.paid']\nresult.total = 'response.sum.total'");
    let next = calling(&next.url, "source = 'effects.app'\ntypes = ['all.*']").replace("[effects.app", "[effects.next");
    first + &next
}

async fn destinations() -> (StandIn, StandIn) {
    let first = StandIn::start(async |request: Request| match request.body.contains("in_bad") {
        true => (StatusCode::UNPROCESSABLE_ENTITY, "no"),
        false => (StatusCode::OK, r#"{"id": "job_1", "sum": {"total": 7}}"#),
    });
    (first.await, StandIn::accepting().await)
}

#[tokio::test]
async fn an_end_is_a_fact_once_through_a_redo_a_retry_and_a_restore() {
    let (first, next) = destinations().await;
    let rig = Rig::new(&[&admin(), BILLING, &two_calls(&first, &next)]).await;
    let all = rig.serve("all").await;
    rig.dump("hooklatch_effect_app").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    next.wait_for(1).await;
    all.deliver(invoice_paid("evt_2", "in_bad")).await;
    let facts = next.wait_for(2).await;
    let summary = |fact: &Request| {
        let body = fact.json();
        json!([fact.header("hooklatch-event-type"), body["cause"]["id"], body["result"], body["reason"]])
    };
    assert_eq!(summary(&facts[0]), json!(["all.done", "evt_1", { "id": "job_1", "total": 7 }, null]));
    assert_eq!(summary(&facts[1]), json!(["all.dead", "evt_2", { "id": null }, "422 Unprocessable Entity no"]));

    rig.settle(&["inbox"]).await;
    for (state, decision) in [("done", "redo"), ("dead", "retry")] {
        let key = rig.action(&format!("--effect app --state {state}")).await;
        rig.succeed(&format!("resolve {decision} {key} --note again --yes")).await;
    }
    first.wait_for(4).await;
    rig.settle_chain(&["app", "next"]).await;
    rig.await_sql("select from @app.marks", &[]).await;
    rig.restore("hooklatch_effect_app").await;
    rig.await_recovery(&["app"]).await;
    rig.settle_chain(&["app", "next"]).await;
    assert_eq!((first.requests().len(), next.requests().len()), (4, 2));
    assert_eq!(rig.sql("select count(*) from @inbox.quarantine").await, ["0"]);
}

#[tokio::test]
async fn facts_that_the_broker_loses_are_relayed_again() {
    let (first, next) = destinations().await;
    let mut rig = Rig::on_own_broker(1, &[BILLING, &two_calls(&first, &next)]).await;
    let (store, copy) = (rig.folder.path().join("broker"), rig.folder.path().join("copy"));
    rig.broker.nodes[0].stop();
    assert!(Command::new("cp").arg("-a").args([&store, &copy]).status().unwrap().success());
    rig.broker.restart(0).await;
    let (ingress, _app) = (rig.serve("ingress").await, rig.serve("effect app").await);
    ingress.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle_chain(&["app"]).await;

    rig.broker.nodes[0].stop();
    fs::remove_dir_all(&store).unwrap();
    fs::rename(&copy, &store).unwrap();
    rig.broker.restart(0).await;
    let _next = rig.serve("effect next").await;
    assert_eq!(next.wait_for(1).await[0].json()["cause"]["id"], "evt_1");
}

#[tokio::test]
async fn erasure_reaches_facts_and_what_waits() {
    let (_api, billing) = customers().await;
    let rig = Rig::new(&[&admin(), &billing, ACCESS, CONTACTS, MAIL, WELCOME]).await;
    let all = rig.serve("all").await;
    let mut record = contact("cus_awaited");
    record["data"]["object"]["object"] = json!("customer");
    for event in [record, subscribed("cus_waiting"), contact("cus_other")] {
        all.deliver(event).await;
    }
    rig.await_codes("mail", &["pending|awaiting"]).await;
    rig.await_sql("select count(body) from @mail.signals", &["2"]).await;
    rig.settle_chain(&CHAIN[..2]).await;
    for subject in ["cus_awaited", "cus_waiting"] {
        rig.succeed(&format!("erase --subject {subject} --note asked --yes")).await;
    }
    rig.await_codes("mail", &["dismissed|erased"]).await;
    let left = "select body ~ 'cus_other' from @mail.signals where body is not null union all select true from @access.announced";
    assert_eq!(rig.sql(left).await, ["t"]);

    // Every fact that the ledgers still have goes to the stream again.
    let facts = "select count(*) from @inbox.deliveries where origin = 'fact'";
    rig.await_sql(facts, &["3"]).await;
    rig.sql("update @access.facts set relayed_at = null; update @contacts.facts set relayed_at = null").await;
    rig.settle_chain(&CHAIN).await;
    rig.settle(&["inbox"]).await;
    assert_eq!(rig.sql(facts).await, ["4"]);
}
