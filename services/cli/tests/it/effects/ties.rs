//! Two events with one position and different states.

use axum::{Json, http::StatusCode};
use serde_json::{Value, json};
use testkit::{Request, StandIn};

use super::entitlement::{deliver_paddle, paddle_subscription};
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

fn update(id: &str, status: &str) -> Value {
    let mut event = subscription(id, "updated", 100, "cus_1/sub", status);
    (event["api_version"], event["account"]) = (json!("2025-03-31.basil"), json!("acct_1"));
    event
}

fn object(status: &str) -> Json<Value> {
    Json(update("", status)["data"]["object"].take())
}

fn api(provider: &StandIn) -> String {
    format!("api = {{ key = 'sk_key', url = '{}' }}", provider.url)
}

#[tokio::test]
async fn case_21_the_provider_is_read_and_asked_again_if_it_fails() {
    let answer = async |request: Request| {
        (if request.number == 1 { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, object("active"))
    };
    let stripe = StandIn::start(answer).await;
    let rig = Rig::new(&[BILLING, "accounts = ['acct_1']", &api(&stripe), ACCESS]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "access", &[&update("evt_1", "unpaid"), &update("evt_2", "paused")]).await;
    testkit::eventually(["pro"], async || all.features("billing", "cus_1").await).await;

    let request = stripe.requests().remove(1);
    assert_eq!(request.line, "GET /v1/subscriptions/cus_1%2Fsub");
    assert_eq!(
        ["authorization", "stripe-account", "stripe-version"].map(|name| request.header(name)),
        ["Bearer sk_key", "acct_1", "2025-03-31.basil"]
    );
    assert_eq!(rig.states("access").await, ["evt_1|done|", "evt_2|done|"]);
}

#[tokio::test]
async fn case_21_paddle_is_read_too_and_may_confirm_the_first() {
    let paddle = StandIn::start(async |_| Json(json!({ "data": paddle_subscription("active") }))).await;
    let rig = Rig::new(&[&BILLING.replace("\"stripe\"", "'paddle'"), &api(&paddle), ACCESS]).await;
    let all = rig.serve("all").await;
    for (id, status) in [("evt_1", "active"), ("evt_2", "paused")] {
        deliver_paddle(&all, id, "subscription.updated", 1, paddle_subscription(status)).await;
        rig.settle(&["access"]).await;
    }
    testkit::eventually(["evt_1|done|", "evt_2|stale|the event evt_1 brought the same state"], async || {
        rig.states("access").await
    })
    .await;
    assert_eq!(paddle.requests()[0].line, "GET /subscriptions/sub_1");
    assert_eq!(all.features("billing", "ctm_1").await, ["pro"]);
}

#[tokio::test]
async fn case_22_a_reader_that_stalls_cannot_overwrite_one_that_read_later() {
    let gate = Gate::default();
    let first_answer = gate.clone();
    let stripe = StandIn::start(move |request: Request| {
        let gate = first_answer.clone();
        async move {
            if request.number > 1 {
                return object("active");
            }
            gate.pass().await;
            object("paused")
        }
    })
    .await;
    let rig = Rig::new(&[BILLING, "accounts = ['acct_1']", &api(&stripe), ACCESS]).await;
    rig.sql(
        "create table history (place serial, status text);
         create function note() returns trigger language plpgsql as $$ begin insert into public.history (status) values (new.status); return new; end $$;
         create trigger note after insert or update on @access.grants for each row execute function note()",
    )
    .await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "access", &[&update("evt_1", "unpaid"), &update("evt_2", "paused")]).await;
    stripe.wait_for(1).await;

    let other = rig.serve("effect access").await;
    all.deliver(update("evt_3", "trialing")).await;
    testkit::eventually(["pro"], async || all.features("billing", "cus_1").await).await;
    rig.await_sql("select count(*) from @access.actions where state in ('pending', 'held')", &["0"]).await;
    gate.open();

    // Once the stalled reader has settled a later tie, it is past its first answer.
    other.stop().await;
    all.deliver(update("evt_4", "incomplete")).await;
    rig.await_sql("select count(*) from @access.actions where finished_at is not null", &["4"]).await;
    assert_eq!(rig.sql("select status from history order by place").await, ["unpaid", "active"]);
}

#[tokio::test]
async fn a_replay_or_redo_does_not_put_an_events_own_state_in_the_place_of_the_providers() {
    let stripe = StandIn::start(async |_| object("active")).await;
    let rig = Rig::new(&[&admin(), BILLING, "accounts = ['acct_1']", &api(&stripe), ACCESS]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "access", &[&update("evt_1", "unpaid")]).await;
    rig.succeed("pause access").await;
    all.deliver(update("evt_2", "paused")).await;
    let is_read = "select action #>> '{task,position,tiebreak}' from @access.work";
    rig.await_sql(is_read, &["read"]).await;

    rig.settle(&["inbox"]).await;
    rig.succeed("replay --event evt_2 --yes").await;
    rig.succeed("resume access").await;
    testkit::eventually(["evt_1|done|", "evt_2|done|"], async || rig.states("access").await).await;
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);

    let key = rig.sql("select actions[1] from @access.receipts where event_id = 'evt_2'").await.remove(0);
    rig.succeed(&format!("resolve redo {key} --yes")).await;
    rig.await_sql("select state from @access.actions where redone = 1", &["done"]).await;
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
}

#[tokio::test]
async fn case_59_what_the_provider_answers_is_planned_with_the_rules_on_record() {
    let gate = Gate::default();
    let opened = gate.clone();
    let stripe = StandIn::start(move |_| {
        let gate = opened.clone();
        async move {
            gate.pass().await;
            Json(json!({ "id": "cus_1", "email": "by_the_old_rule", "billing_email": "by_the_new_rule" }))
        }
    })
    .await;
    let rig = Rig::new(&[BILLING, &api(&stripe), CONTACTS]).await;
    let old = rig.serve("all").await;
    rig.in_turn(&old, "contacts", &[&customer("evt_1", 100, "cus_1", "a"), &customer("evt_2", 100, "cus_1", "b")])
        .await;
    stripe.wait_for(1).await;

    rig.migrate(&[BILLING, &api(&stripe), &CONTACTS.replace("object.email", "object.billing_email")]).await;
    gate.open();
    rig.let_pass("1 hour", &["contacts"]).await;
    let _new = rig.serve("effect contacts").await;
    rig.await_sql("select fields ->> 'email' from @contacts.records", &["by_the_new_rule"]).await;
}
