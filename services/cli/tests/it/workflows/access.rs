//! The facts `access.*`.

use serde_json::json;
use testkit::{StandIn, eventually};

use super::*;
use crate::operate::admin;

fn follower(receiver: &StandIn) -> String {
    calling(&receiver.url, "source = 'effects.access'\ntypes = ['access.*']")
}

/// Each fact as `type subject gained lost reason`.
fn facts(receiver: &StandIn) -> Vec<String> {
    let line = |request: &Request| {
        let [subject, gained, lost, reason] =
            ["subject", "gained", "lost", "reason"].map(|name| request.json()[name].take());
        format!("{} {subject} {gained} {lost} {reason}", request.header("hooklatch-event-type")).replace('"', "")
    };
    receiver.requests().iter().map(line).collect()
}

fn with_item(mut event: Value, price: &str, ends: i64) -> Value {
    event["data"]["object"]["items"]["data"][0] = json!({ "price": { "id": price }, "current_period_end": ends });
    event
}

#[tokio::test]
async fn each_change_of_access_is_one_fact_also_when_it_lapses_and_across_a_restore() {
    let (receiver, access) = (StandIn::accepting().await, format!("{ACCESS}grace = '1s'"));
    let rig = Rig::new(&[BILLING, &access, &follower(&receiver)]).await;
    let all = rig.serve("all").await;
    rig.dump("hooklatch_effect_access").await;
    let state = |number, status| subscription(&format!("evt_{number}"), "updated", number, "cus_1/sub", status);
    let checkout = json!({ "mode": "subscription", "customer": "cus_1", "client_reference_id": "user_7" });
    for event in [
        state(1, "active"),
        state(2, "past_due"),
        with_item(state(3, "active"), "price_team", 4_000_000_000),
        state(4, "unpaid"),
        event("evt_link", "checkout.session.completed", 5, checkout),
    ] {
        all.deliver(event).await;
        rig.settle_chain(&["access", "app"]).await;
    }
    let expected = [
        "access.granted cus_1 [pro] [] active",
        "access.changed cus_1 [team] [] active",
        "access.revoked cus_1 [] [pro,team] unpaid",
    ];
    assert_eq!(facts(&receiver), expected);

    all.deliver(with_item(state(6, "active"), "price_pro", now() + 4)).await;
    receiver.wait_for(7).await;
    let mut later = facts(&receiver).split_off(3);
    later.sort();
    let [granted, revoked] = ["access.granted {} [pro] [] active", "access.revoked {} [] [pro] expired"];
    let both = [granted, revoked].map(|line| ["cus_1", "user_7"].map(|subject| line.replace("{}", subject)));
    assert_eq!(later, both.concat());

    all.deliver(state(7, "active")).await;
    receiver.wait_for(9).await;
    rig.settle_chain(&["access", "app"]).await;
    rig.restore("hooklatch_effect_access").await;
    rig.await_recovery(&["access"]).await;
    rig.settle_chain(&["access", "app"]).await;
    assert_eq!(facts(&receiver).len(), 9);
    all.deliver(state(8, "canceled")).await;
    eventually(11, async || facts(&receiver).len()).await;
}

const GREETING: &str = "[[effects.mail.rules]]\nname = 'welcome'\nsource = 'effects.access'\ntypes = ['access.granted']\n\
    once_per = 'body.customer'\nto = 'a@example.com'\nsubject = 'Welcome {{ body.customer }}'\ntext = 'Hello'\n";

#[tokio::test]
async fn those_who_had_access_before_the_rule_or_get_it_by_configuration_are_not_welcomed() {
    let rig = Rig::new(&[BILLING, ACCESS, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(
        &all,
        "access",
        &[&subscribed("cus_old"), &with_item(subscribed("cus_unmapped"), "price_new", 4_000_000_000)],
    )
    .await;
    all.stop().await;

    let mut all = None;
    for access in [ACCESS.to_owned(), ACCESS.replace("{ price_pro", "{ price_new = ['pro'], price_pro")] {
        drop(all.take());
        rig.migrate(&[BILLING, &access, MAIL, GREETING]).await;
        all = Some(rig.serve("all").await);
        rig.settle_chain(&["access", "mail"]).await;
    }
    let renewal = subscription("evt_renewal", "updated", now() + 1, "cus_old/sub_cus_old", "past_due");
    rig.in_turn(all.as_ref().unwrap(), "access", &[&renewal, &subscribed("cus_new")]).await;
    rig.settle_chain(&["access", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Welcome cus_new"]);
    rig.await_sql("select object_id from @inbox.events where origin = 'fact' order by 1", &["cus_new", "cus_unmapped"])
        .await;
}

#[tokio::test]
async fn an_old_event_does_not_get_past_max_age_through_a_fact() {
    let rig = Rig::new(&[BILLING, ACCESS, MAIL, GREETING]).await;
    let all = rig.serve("all").await;
    all.deliver(subscription("evt_old", "created", now() - 7 * 86_400, "cus_old/sub", "active")).await;
    all.deliver(subscribed("cus_new")).await;
    rig.await_codes("mail", &["done|", "held|too_old"]).await;
    assert_eq!(rig.subjects().await, ["Welcome cus_new"]);
}

async fn backfill(subscribers: usize) {
    let api = StandIn::start(move |request: Request| async move {
        let last =
            request.line.split_once("starting_after=sub_").map(|(_, rest)| rest.split('&').next().unwrap().to_owned());
        let first = last.map_or(0, |last| last.parse::<usize>().unwrap() + 1);
        let object =
            |number| subscription("", "", 0, &format!("cus_{number}/sub_{number}"), "active")["data"]["object"].take();
        let page = (first..subscribers.min(first + 100)).map(|number| {
            let mut object = object(number);
            object["id"] = json!(format!("sub_{number}"));
            object
        });
        json!({ "data": Vec::from_iter(page), "has_more": first + 100 < subscribers }).to_string()
    })
    .await;
    let billing = format!("{BILLING}api.key = 'sk'\napi.url = '{}'\napi.rate = '1000/s'\n", api.url);
    let rig = Rig::new(&[&admin(), &billing, ACCESS, MAIL, GREETING]).await;
    let all = rig.serve("all").await;
    rig.succeed("backfill --source billing --objects").await;
    // Each wait has a limit, so a long one goes in steps.
    for step in (0..=subscribers).step_by(subscribers / 10) {
        rig.await_sql(
            &format!("select count(*) >= {step} from @mail.receipts where source = 'effects.access'"),
            &["t"],
        )
        .await;
    }
    all.deliver(subscription("evt_renewal", "updated", now() + 5, "cus_1/sub_1", "active")).await;
    all.deliver(subscribed("cus_new")).await;
    rig.settle_chain(&["access", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Welcome cus_new"]);
}

#[tokio::test]
async fn case_83_a_backfill_welcomes_nobody() {
    backfill(500).await;
}

#[tokio::test]
#[ignore = "it takes minutes, so it is run by hand"]
async fn benchmark_case_83_with_40_000_subscribers() {
    backfill(40_000).await;
}
