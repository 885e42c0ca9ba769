//! Each provider's feed, against a stand-in for its documented API.

use std::sync::{Arc, Mutex, OnceLock};

use axum::{Json, http::StatusCode, response::IntoResponse};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use testkit::{Request, StandIn, local::free_port, until};

use super::query;
use crate::{operate::admin, rig::*};

fn minutes_ago(minutes: i64) -> String {
    format!("{:.0}", Timestamp::now() - SignedDuration::from_mins(minutes))
}

fn source(provider: &str, api: &StandIn, more: &str) -> String {
    format!(
        "[sources.billing]\nprovider = '{provider}'\nsecrets = ['s']\napi.url = '{}'\napi.rate = '1000/s'\n{more}\n",
        api.url
    )
}

/// Sends a payload as its provider would.
async fn push(rig: &Rig, ingress: &Service, body: Value, options: &str) {
    std::fs::write(rig.folder.path().join("event.json"), body.to_string()).unwrap();
    rig.succeed(&format!("send --source billing --url http://{} {options}event.json", ingress.address("ingress")))
        .await;
}

#[tokio::test]
async fn paddle_events_and_subscriptions() {
    let api = StandIn::start(async |request: Request| {
        assert_eq!((request.header("authorization"), request.header("paddle-version")), ("Bearer k", "1"));
        let subscription = |n| json!({ "id": format!("sub_{n}"), "status": "active", "customer_id": format!("ctm_{n}"), "items": [{ "price": { "id": "price_pro" } }] });
        let event = |n, age| json!({ "event_id": format!("evt_{n}"), "event_type": "subscription.created", "occurred_at": minutes_ago(age), "data": subscription(n) });
        let (data, has_more) = match (request.number, query(&request).get("after").map(String::as_str)) {
            (1, _) => return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
            _ if request.line.starts_with("GET /subscriptions") => (json!([subscription(9)]), false),
            (_, None) => (json!([event(3, 5)]), true),
            (_, Some("evt_3")) => (json!([event(2, 10), event(1, 600)]), true),
            _ => panic!("it read on past its time"),
        };
        Json(json!({ "data": data, "meta": { "pagination": { "has_more": has_more } } })).into_response()
    })
    .await;
    let rig = Rig::new(&[&admin(), &source("paddle", &api, "api.key = 'k'"), ACCESS]).await;
    let _all = rig.serve("all").await;
    rig.succeed("backfill --source billing --since 1h").await;
    rig.succeed("backfill --source billing --objects").await;
    rig.await_sql("select subject from @access.entitlements order by 1", &["ctm_2", "ctm_3", "ctm_9"]).await;
}

#[tokio::test]
async fn github_is_asked_again_for_what_never_arrived() {
    let api = StandIn::start(async |request: Request| {
        assert!(request.header("authorization") == "Bearer k" && !request.header("user-agent").is_empty());
        let attempt = |id, guid, status, age| json!({ "id": id, "guid": guid, "delivered_at": minutes_ago(age), "redelivery": false, "status_code": status, "event": "issues" });
        let reset = (Timestamp::now().as_second() + 1).to_string();
        match request.number {
            1 => (StatusCode::FORBIDDEN, [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", &reset)]).into_response(),
            _ if request.line.starts_with("POST") => StatusCode::ACCEPTED.into_response(),
            _ if request.line.contains("cursor=2") => Json([attempt(2, "lost_2", 503, 30), attempt(1, "too_old", 503, 600)]).into_response(),
            _ => {
                let link = format!("<http://{}/repos/o/r/hooks/7/deliveries?cursor=2>; rel=\"next\"", request.header("host"));
                let page = [attempt(6, "arrived", 200, 1), attempt(5, "arrived", 503, 2), attempt(4, "lost_1", 0, 3), attempt(3, "lost_1", 503, 4)];
                ([("link", link)], Json(page)).into_response()
            }
        }
    })
    .await;
    let rig = Rig::new(&[&admin(), &source("github", &api, "api.key = 'k'\napi.hook = 'repos/o/r/hooks/7'")]).await;
    let all = rig.serve("all").await;
    push(&rig, &all, json!({ "repository": { "id": 1 } }), "-H X-GitHub-Delivery:arrived ").await;
    rig.settle(&["inbox"]).await;
    rig.succeed("backfill --source billing --since 1h").await;
    let asked =
        Vec::from_iter(api.requests().into_iter().map(|request| request.line).filter(|line| line.starts_with("POST")));
    assert_eq!(asked, [4, 2].map(|id| format!("POST /repos/o/r/hooks/7/deliveries/{id}/attempts")));
}

#[tokio::test]
async fn shopify_objects_reach_only_actions_with_a_business_key() {
    let api = StandIn::start(async |request: Request| {
        assert_eq!((request.line.as_str(), request.header("x-shopify-access-token")), ("POST /admin/api/2026-07/graphql.json", "k"));
        assert_contains(&request.body, &["orders(first: 100", "customer { id: legacyResourceId }", "updatedAt email }", "updated_at:>="]);
        let page = |id: &str, next: Option<&str>| {
            let nodes = json!([{ "id": id, "updated_at": minutes_ago(5), "email": "a@example.com" }]);
            json!({ "data": { "orders": { "nodes": nodes, "pageInfo": { "hasNextPage": next.is_some(), "endCursor": next } } } })
        };
        Json(match (request.number, request.json()["variables"]["after"].as_str()) {
            (1, _) => json!({ "errors": [{ "extensions": { "code": "THROTTLED" } }] }),
            (_, None) => page("1", Some("c")),
            _ => page("2", None),
        })
    })
    .await;
    let receiver = StandIn::accepting().await;
    let keyed = "[[effects.app.rules]]\nname = 'keyed'\nsource = 'billing'\ntypes = ['orders/*']\nonce_per = 'body.id'\npath = '/{{ body.id }}'";
    let settings = "api.keys.'Example.myshopify.com' = 'k'\napi.version = '2026-07'\napi.objects.orders = 'email'";
    let rig = Rig::new(&[
        &admin(),
        &source("shopify", &api, settings),
        &forward(&receiver.url, "deduplicates = false"),
        keyed,
    ])
    .await;
    let all = rig.serve("all").await;
    push(&rig, &all, json!({ "id": 1 }), "").await;
    rig.succeed("backfill --source billing --since 1h").await;
    rig.settle(&["app"]).await;
    let mut calls = Vec::from_iter(receiver.requests().into_iter().map(|request| request.line));
    calls.sort();
    assert_eq!(calls, ["POST /", "POST /1", "POST /2"]);
}

#[tokio::test]
async fn hubspots_journal_is_read_on_from_its_offset() {
    let occurred_at = Timestamp::now() + SignedDuration::from_mins(1);
    let api = StandIn::start(move |request: Request| async move {
        let entry = |offset| Json(json!({ "url": format!("http://{}/file", request.header("host")), "currentOffset": offset })).into_response();
        let change = json!({ "portalId": 7, "occurredAt": occurred_at, "action": "UPDATE", "objectTypeId": "0-1", "objectId": 42, "propertyChanges": { "email": "a@example.com" } });
        match (request.line.trim_start_matches("GET /webhooks-journal/journal/2026-03/"), request.header("authorization")) {
            ("POST /oauth/v1/token", _) if request.body.contains("client_id=app&client_secret=k") => Json(json!({ "access_token": "t", "expires_in": 1800 })).into_response(),
            ("earliest", "Bearer t") => entry("o1"),
            ("offset/o1/next", "Bearer t") => StatusCode::NO_CONTENT.into_response(),
            ("GET /file", "") => Json(json!({ "journalEvents": [change] })).into_response(),
            _ => StatusCode::UNAUTHORIZED.into_response(),
        }
    })
    .await;
    let settings = "public_url = 'https://example.com/h'\napi.key = 'k'\napi.client_id = 'app'\napi.every = '100ms'";
    let contacts = "[effects.contacts]\nkind = 'crm'\ndestination = 'postgres'\n[[effects.contacts.rules]]\nname = 'email'\nsource = 'billing'\n\
        types = ['contact.propertyChange']\nmatch.id = 'body.objectId'\nfields.email = 'body.propertyValue'";
    let rig =
        Rig::new(&[&source("hubspot", &api, settings), contacts, &forward(&api.url, "deduplicates = false")]).await;
    let _all = rig.serve("all").await;
    rig.await_sql("select rounds > 1, seen from @inbox.fetches", &["t|1"]).await;
    rig.await_sql("select account, match_value, fields ->> 'email' from @contacts.records", &["7|42|a@example.com"])
        .await;
    rig.await_sql("select outcome from @app.receipts", &["no_rule"]).await;
}

#[tokio::test]
async fn a_poll_floods_nothing_at_first_and_then_brings_each_change_once() {
    let (items, elsewhere) = (
        Arc::new(Mutex::new(vec![json!({ "id": 1, "at": "a" }), json!({ "id": 2, "at": "a" })])),
        Arc::new(OnceLock::new()),
    );
    let (listed, link) = (items.clone(), elsewhere.clone());
    let api = StandIn::start(move |request: Request| {
        let (items, link): (_, Option<String>) = (listed.lock().unwrap().clone(), link.get().cloned());
        async move {
            assert_eq!(request.header("x-api-key"), "k");
            let page: usize = query(&request).get("page").map_or(0, |page| page.parse().unwrap());
            let next = link.or((page + 1 < items.len()).then(|| format!("?page={}", page + 1)));
            // An error with a 200 must not pass for an empty first poll.
            Json(if request.number == 1 {
                json!({ "error": "later" })
            } else {
                json!({ "data": Vec::from_iter(Some(&items[page]).filter(|item| !item.is_null())), "next": next })
            })
        }
    })
    .await;
    let receiver = StandIn::accepting().await;
    let settings = "api.headers.x-api-key = 'k'\napi.every = '50ms'\napi.next = 'body.next'\nidentity.batch = 'body.data'\nidentity.event_id = '[body.id, body.at]'";
    let rig = Rig::new(&[
        &source("poll", &api, settings).replace("secrets = ['s']\n", ""),
        &forward(&receiver.url, "deduplicates = false"),
    ])
    .await;
    let all = rig.serve("all").await;
    rig.await_sql("select rounds > 0, missing from @inbox.fetches", &["t|0"]).await;

    *items.lock().unwrap() = vec![
        json!({ "id": 1, "at": "a" }),
        json!({ "id": 2, "at": "b" }),
        json!(null),
        json!({ "id": 3, "at": "a" }),
        json!({ "no": "ID" }),
    ];
    receiver.wait_for(2).await;
    api.wait_for(api.requests().len() + 9).await;
    rig.settle(&["inbox", "app"]).await;
    assert_eq!(rig.sql("select event_id from @inbox.events order by 1").await, ["2:b", "3:a"]);
    assert_eq!(
        (receiver.requests().len(), rig.sql("select count(*) from @inbox.quarantine").await),
        (2, vec!["1".into()])
    );
    assert_eq!(answer(all.request("billing").body("[]")).await.0, 401);

    elsewhere.set(format!("http://127.0.0.1:{}/", free_port())).unwrap();
    until(
        async || rig.sql("select error from @inbox.fetches").await,
        |error| error[0].contains("not on the API's host"),
    )
    .await;
}
