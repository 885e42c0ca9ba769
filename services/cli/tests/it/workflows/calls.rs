//! `for_each`, and the http effect's headers and OAuth.

use serde_json::json;
use testkit::StandIn;

use super::*;

const LINES: &str = "source = 'billing'\ntypes = ['order.paid']\nonce_per = 'body.data.object.id'\n\
    for_each = 'body.data.object.lines'\nitem_key = 'item.id'\nwhen = 'item.quantity > 0'\nheaders.X-Sku = '{{ item.sku }}'";

fn order(event_id: &str, id: &str, lines: &[(u32, &str, u32)]) -> Value {
    let lines =
        Vec::from_iter(lines.iter().map(|(id, sku, quantity)| json!({ "id": id, "sku": sku, "quantity": quantity })));
    event(event_id, "order.paid", now(), json!({ "id": id, "lines": lines }))
}

#[tokio::test]
async fn case_82_each_line_is_called_once_and_a_refused_one_is_one_dead_letter() {
    let refuse =
        |request: &Request| if request.json()["sku"] == "BAD" { StatusCode::BAD_REQUEST } else { StatusCode::OK };
    let receiver = StandIn::start(move |request| async move { refuse(&request) }).await;
    let rig = Rig::new(&[BILLING, &calling(&receiver.url, LINES)]).await;
    let all = rig.serve("all").await;
    let [mug, bad, tea, none] = [(1, "MUG", 1), (2, "BAD", 1), (3, "TEA", 2), (4, "NONE", 0)];
    let events = [order("evt_1", "o_1", &[mug, bad, tea, none]), order("evt_2", "o_1", &[tea, mug, bad])];
    rig.in_turn(&all, "app", &[&events[0], &events[1], &events[0]]).await;
    let mut calls = Vec::from_iter(receiver.requests().iter().map(|call| call.header("x-sku").to_owned()));
    calls.sort();
    assert_eq!(calls, ["BAD", "MUG", "TEA"]);
    rig.await_codes("app", &["dead|rejected", "done|", "done|"]).await;
    let usual = ["event-type", "event-id", "source"]
        .map(|name| receiver.requests()[0].header(&format!("hooklatch-{name}")).to_owned());
    assert_eq!(usual, ["order.paid", "evt_1", "billing"]);

    // A line that cannot be planned stops no other. Lines that cannot be told apart stop the event.
    let many = Vec::from_iter((0..1001).map(|id| (id, "MUG", 1)));
    let events = [
        order("evt_3", "o_2", &[(1, "A\r\nHost: x", 1), tea]),
        order("evt_4", "o_3", &[mug, mug]),
        order("evt_5", "o_4", &many),
    ];
    rig.in_turn(&all, "app", &events.each_ref()).await;
    assert_eq!(receiver.requests().len(), 4);
    let reasons = rig.sql("select reason from @app.actions where reason_code = 'planning_failed'").await;
    assert_contains(&reasons.concat(), &["X-Sku has a line break", "the same `item_key`", "more than 1000 items"]);
}

#[tokio::test]
async fn two_events_of_one_time_that_ask_for_the_same_call_are_no_tie() {
    let receiver = StandIn::accepting().await;
    let rule = "source = 'billing'\ntypes = ['*']\nresource = 'event.object_id'\njson = '{}'";
    let rig = Rig::new(&[BILLING, &calling(&receiver.url, rule)]).await;
    let [one, other] = ["evt_1", "evt_2"].map(|id| event(id, "order.updated", 1, json!({ "id": "o_1" })));
    rig.in_turn(&rig.serve("all").await, "app", &[&one, &other]).await;
    rig.await_codes("app", &["done|", "stale|same_state"]).await;
}

#[tokio::test]
async fn a_token_is_shared_and_is_renewed_when_it_is_refused() {
    let provider = StandIn::start(async |request: Request| match request.number {
        1 => (StatusCode::SERVICE_UNAVAILABLE, String::new()),
        number => {
            (StatusCode::OK, json!({ "access_token": format!("token-{number}"), "expires_in": 3600 }).to_string())
        }
    })
    .await;
    let api = StandIn::start(async |request: Request| match (request.number, request.header("authorization")) {
        (..=2, "Bearer token-2") | (_, "Bearer token-3") => StatusCode::OK,
        _ => StatusCode::UNAUTHORIZED,
    })
    .await;
    let oauth = format!(
        "deduplicates = false\noauth = {{ token_url = '{}', client_id = 'shop', client_secret = 'a:b', scope = 'ship', parameters.audience = 'api' }}",
        provider.url
    );
    let rig = Rig::new(&[BILLING, &forward(&api.url, &oauth)]).await;
    let all = rig.serve("all").await;
    for id in ["evt_1", "evt_2", "evt_3"] {
        rig.in_turn(&all, "app", &[&invoice_paid(id, id)]).await;
    }
    rig.await_codes("app", &["done|"; 3]).await;
    let asked = provider.requests();
    assert_eq!((asked.len(), api.requests().len()), (3, 4));
    // "shop:a%3Ab"
    assert_eq!(asked[1].header("authorization"), "Basic c2hvcDphJTNBYg==");
    assert_eq!(asked[1].body, "grant_type=client_credentials&audience=api&scope=ship");
    assert!(!all.daemon.log().contains("token-"));
}
