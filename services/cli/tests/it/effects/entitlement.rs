use ring::hmac;
use serde_json::{Value, json};

use crate::rig::{stripe::*, *};

const NONE: [&str; 0] = [];

async fn access(all: &Service, subject: &str) -> Value {
    all.entitlements("billing", subject).bearer_auth(TOKEN).send().await.unwrap().json().await.unwrap()
}

fn checkout(id: &str, time: i64, session: Value) -> Value {
    event(id, "checkout.session.completed", time, session)
}

#[tokio::test]
async fn case_17_a_cancellation_or_refund_wins_in_both_orders() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    for order in [[0, 1], [1, 0]] {
        let (customer, id) = (format!("cus_{}", order[0]), |what| format!("{what}_{}", order[0]));
        let subscription =
            |what, time, status| subscription(&id(what), "updated", time, &format!("{customer}/sub"), status);
        let session = json!({ "mode": "payment", "payment_status": "paid", "customer": customer, "payment_intent": id("pi"), "metadata": { "price": "price_team" } });
        let refund = |what, whole| {
            event(&id(what), "charge.refunded", 100, json!({ "payment_intent": id("pi"), "refunded": whole }))
        };
        let (subscription, purchase) = (
            [subscription("active", 200, "active"), subscription("canceled", 100, "canceled")],
            [checkout(&id("paid"), 200, session), refund("refund", true)],
        );

        rig.in_turn(&all, "access", &[&subscription[order[0]], &purchase[order[0]], &refund("partial", false)]).await;
        assert_eq!(all.features("billing", &customer).await.len(), if order[0] == 0 { 2 } else { 0 });
        rig.in_turn(&all, "access", &[&subscription[order[1]], &purchase[order[1]]]).await;
        assert_eq!(all.features("billing", &customer).await, NONE);
    }
    let statuses = Vec::from_iter(
        access(&all, "cus_0").await["grants"].as_array().unwrap().iter().map(|grant| grant["status"].clone()),
    );
    assert_eq!(statuses, ["canceled", "refunded"]);
    let reasons = [
        "active_1|stale|the event canceled_1 brought a terminal state",
        "paid_1|stale|the event refund_1 brought a terminal state",
    ];
    assert_contains(&rig.states("access").await.join("\n"), &reasons);
}

fn shaped(name: &str, status: &str, top: Value, item: Value) -> Value {
    let mut object = json!({ "id": name, "customer": name, "status": status, "items": { "data": [{ "plan": { "id": "price_pro" } }] } });
    object.as_object_mut().unwrap().extend(top.as_object().unwrap().clone());
    object["items"]["data"][0].as_object_mut().unwrap().extend(item.as_object().unwrap().clone());
    event(name, "customer.subscription.updated", 100, object)
}

#[tokio::test]
async fn case_24_the_end_of_the_period_is_found_in_either_shape_and_is_never_1970() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let (all, end) = (rig.serve("all").await, || json!({ "current_period_end": 4_102_444_800_i64 }));
    let events = [
        shaped("old", "active", end(), json!({})),
        shaped("new", "active", json!({}), end()),
        shaped("none", "active", json!({}), json!({})),
    ];
    rig.in_turn(&all, "access", &events.each_ref()).await;

    for subject in ["old", "new"] {
        assert_eq!(access(&all, subject).await["expires_at"], "2100-01-04T00:00:00Z");
    }
    let none = access(&all, "none").await;
    assert_eq!((&none["features"], &none["expires_at"]), (&json!(["pro"]), &Value::Null));
    for text in [none["grants"][0]["note"].to_string(), rig.states("access").await.remove(1)] {
        assert_contains(&text, &["items.data[].current_period_end is missing"]);
    }
}

#[tokio::test]
async fn grace_and_expiry_are_judged_when_access_is_read() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    let period = |start: i64, end: i64| json!({ "current_period_start": now() + start * 86_400, "current_period_end": now() + end * 86_400 });
    let events = [
        ("lapsed", "active", period(-34, -4)),
        ("late", "active", period(-32, -2)),
        ("owing", "past_due", period(-10, 20)),
    ];
    rig.in_turn(
        &all,
        "access",
        &events.map(|(name, status, period)| shaped(name, status, period, json!({}))).each_ref(),
    )
    .await;
    let view = "select subject, feature from @access.entitlements order by 1";
    assert_eq!(rig.sql(view).await, ["late|pro", "owing|pro"]);
    assert_eq!((all.features("billing", "lapsed").await.len(), all.features("billing", "late").await.len()), (0, 1));

    rig.migrate(&[BILLING, ACCESS, "grace = '5d'\npast_due_for = '7d'"]).await;
    assert_eq!(rig.sql(view).await, ["lapsed|pro", "late|pro"]);
    assert_eq!(access(&all, "owing").await["grants"][0]["active"], false);
}

#[tokio::test]
async fn the_users_own_id_comes_from_metadata_or_a_checkout_in_either_order() {
    let rig = Rig::new(&[BILLING, ACCESS, "subject_metadata = 'user_id'"]).await;
    let all = rig.serve("all").await;
    let started = |name: &str| subscription(&name.replace('/', "_"), "created", 100, name, "active");
    let linked = |name: &str, user| {
        let session = json!({ "mode": "subscription", "customer": name.split('/').next(), "subscription": name, "client_reference_id": user });
        checkout(user, 100 + name.len() as i64, session)
    };
    let mut tagged = started("cus_3/a");
    tagged["data"]["object"]["metadata"] = json!({ "user_id": 3 });
    let events = [
        linked("cus_1/a", "one"),
        started("cus_1/a"),
        started("cus_2/a"),
        linked("cus_2/a", "two"),
        tagged,
        linked("cus_2/second", "other"),
    ];
    rig.in_turn(&all, "access", &events.each_ref()).await;

    for subject in ["one", "two", "3", "cus_1"] {
        assert_eq!(all.features("billing", subject).await, ["pro"], "{subject}");
    }
    assert_eq!(
        all.features("billing", "other").await,
        NONE,
        "a customer's second checkout does not take the first one's subscription"
    );
}

pub async fn deliver_paddle(all: &Service, id: &str, kind: &str, microsecond: u32, data: Value) {
    let body = json!({ "event_id": id, "event_type": kind, "occurred_at": format!("2026-01-01T00:00:00.{microsecond:06}Z"), "data": data }).to_string();
    let (time, key) = (now(), hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()));
    let signature = format!("ts={time};h1={}", hex::encode(hmac::sign(&key, format!("{time}:{body}").as_bytes())));
    assert_eq!(answer(all.request("billing").header("paddle-signature", signature).body(body)).await.0, 200);
}

pub fn paddle_subscription(status: &str) -> Value {
    let items =
        json!([{ "price": { "id": "price_pro", "product_id": "pro_1", "billing_cycle": { "interval": "month" } } }]);
    let period = json!({ "starts_at": "2026-01-01T00:00:00Z", "ends_at": "2100-01-01T00:00:00.5Z" });
    json!({ "id": "sub_1", "customer_id": "ctm_1", "status": status, "items": items, "current_billing_period": period, "custom_data": { "user_id": "u" } })
}

#[tokio::test]
async fn paddle_subscriptions_purchases_and_refunds() {
    let rig = Rig::new(&[&BILLING.replace("\"stripe\"", "'paddle'"), ACCESS, "subject_metadata = 'user_id'"]).await;
    let all = rig.serve("all").await;
    let after = async |id, kind, microsecond, data| {
        deliver_paddle(&all, id, kind, microsecond, data).await;
        rig.settle(&["access"]).await;
        all.features("billing", "u").await
    };
    let mut renewal = paddle_subscription("completed");
    renewal["id"] = json!("txn_0");
    let mut purchase = renewal.clone();
    (purchase["id"], purchase["items"]) =
        (json!("txn_1"), json!([{ "price": { "id": "price_team", "billing_cycle": null } }]));
    purchase["items"].as_array_mut().unwrap().push(json!({ "price": { "id": "price_pro" } }));
    purchase["details"] = json!({ "line_items": [{ "id": "line_1", "price_id": "price_team" }, { "id": "line_2", "price_id": "price_pro" }] });
    let adjust = |action, status, line, extent| json!({ "action": action, "status": status, "type": "partial", "transaction_id": "txn_1", "items": [{ "item_id": line, "type": extent }] });
    let refund = |status, extent| adjust("refund", status, "line_1", extent);

    assert_eq!(after("evt_1", "subscription.activated", 2, paddle_subscription("active")).await, ["pro"]);
    assert_eq!(after("evt_2", "subscription.paused", 1, paddle_subscription("paused")).await, ["pro"]);
    assert_eq!(after("evt_3", "transaction.completed", 3, renewal).await, ["pro"]);
    assert_eq!(after("evt_4", "subscription.canceled", 4, paddle_subscription("canceled")).await, NONE);
    assert_eq!(after("evt_5", "transaction.completed", 5, purchase).await, ["pro", "team"]);
    assert_eq!(after("evt_6", "adjustment.created", 6, refund("pending_approval", "full")).await, ["pro", "team"]);
    assert_eq!(after("evt_7", "adjustment.updated", 7, refund("approved", "partial")).await, ["pro", "team"]);
    assert_eq!(after("evt_8", "adjustment.updated", 8, refund("approved", "full")).await, ["pro"]);
    for (id, microsecond, action, features) in [
        ("evt_9", 9, "chargeback", &[][..]),
        ("evt_10", 10, "chargeback_reverse", &["pro"]),
        ("evt_11", 11, "refund", &[]),
    ] {
        assert_eq!(
            after(id, "adjustment.created", microsecond, adjust(action, "approved", "line_2", "full")).await,
            features
        );
    }
}

#[tokio::test]
async fn a_connected_account_grants_nothing_unless_it_is_listed() {
    let rig = Rig::new(&[BILLING, ACCESS]).await;
    let all = rig.serve("all").await;
    let mut event = subscription("evt_1", "created", now(), "cus_1/sub", "active");
    event["account"] = json!("acct_other");
    rig.in_turn(&all, "access", &[&event]).await;
    assert_eq!(all.features("billing", "cus_1").await, NONE);
}
