use std::sync::{
    Arc,
    atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
};

use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde_json::json;
use testkit::{Request, StandIn};

use crate::rig::{stripe::*, *};

fn status(code: u16) -> StatusCode {
    StatusCode::from_u16(code).unwrap()
}

/// Answers with the status that `code` holds. While it is 0, it does not answer.
async fn switchable(code: &Arc<AtomicU16>) -> StandIn {
    let code = code.clone();
    StandIn::start(move |_| {
        let code = code.load(SeqCst);
        async move { if code == 0 { std::future::pending().await } else { status(code) } }
    })
    .await
}

/// Answers with the status that is the event's object ID.
async fn obedient() -> StandIn {
    let answer = async |request: Request| {
        let code = request.json()["data"]["object"]["id"].as_str().unwrap().parse().unwrap();
        (status(code), [("location", "/elsewhere")], r#"{"ok": true}"#)
    };
    StandIn::start(answer).await
}

#[tokio::test]
async fn case_35_a_refusing_destination_pauses_and_loses_nothing() {
    let code = Arc::new(AtomicU16::new(429));
    let receiver = switchable(&code).await;
    let rig = Rig::new(&[BILLING, CONTACTS, &forward(&receiver.url, "deduplicates = false\nretry_for = '1ms'")]).await;
    let all = rig.serve("all").await;
    let event = |number| customer(&format!("evt_{number}"), 100, &format!("cus_{number}"), "a@example.com");
    stream::iter(0..1000).for_each_concurrent(20, |number| all.deliver(event(number))).await;
    rig.settle(&["contacts"]).await;
    all.reports("paused: the destination answers 429").await;
    code.store(401, SeqCst);
    all.reports("paused: the destination answers 401").await;

    let probes = receiver.requests();
    assert!(
        probes.len() < 50 && probes[probes.len() - 1].body != probes[probes.len() - 2].body,
        "it probes, with different actions"
    );
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["1000"]);
    code.store(200, SeqCst);
    rig.settle(&["app"]).await;
    assert_eq!(rig.sql("select state, attempts, count(*) from @app.actions group by 1, 2").await, ["done|1|1000"]);
    assert_eq!(receiver.deduplicated().len(), 1000);
}

#[tokio::test]
async fn case_46_two_effects_with_one_rule_name_have_different_ids() {
    let receiver = StandIn::accepting().await;
    let app = forward(&receiver.url, "deduplicates = true");
    let rig = Rig::new(&[BILLING, &app, &app.replace("effects.app", "effects.other")]).await;
    let (all, body) = (rig.serve("all").await, "{ \"id\" : \"evt_1\", \"n\": 1.50 }");
    all.deliver(body).await;
    let requests = receiver.wait_for(2).await;
    assert_ne!(requests[0].header("webhook-id"), requests[1].header("webhook-id"));
    assert!(
        requests
            .iter()
            .all(|request| request.body == body && request.header("webhook-id") == request.header("idempotency-key"))
    );
}

#[tokio::test]
async fn case_49_doubt_that_outlasts_the_dedupe_window_is_unknown() {
    let code = Arc::new(AtomicU16::new(0));
    let receiver = switchable(&code).await;
    let rig =
        Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = true\ntimeout = '1s'\ndedupe_window = '4s'")])
            .await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    receiver.wait_for(1).await;
    code.store(401, SeqCst);
    rig.settle(&["app"]).await;
    assert_contains(&rig.states("app").await[0], &["evt_1|unknown|", "no longer remembers"]);

    code.store(200, SeqCst);
    let before = receiver.requests().len();
    rig.in_turn(&all, "app", &[&invoice_paid("evt_2", "in_2")]).await;
    assert!(receiver.requests()[before..].iter().all(|request| request.body.contains("evt_2")));
}

#[tokio::test]
async fn case_50_one_action_that_always_fails_backs_off_alone() {
    let receiver = obedient().await;
    let rig = Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = true")]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_bad", "500")).await;
    rig.await_sql("select attempts > 5 from @app.actions", &["t"]).await;
    for number in 0..20 {
        all.deliver(invoice_paid(&format!("evt_{number}"), "200")).await;
    }
    rig.await_sql("select count(*) from @app.actions where state = 'done' and attempts = 1", &["20"]).await;
    assert!(!all.daemon.log().contains("paused"));
    let waits = "select max(started_at - finished) > 8 * min(started_at - finished) from
        (select started_at, lag(finished_at) over (order by number) as finished from @app.attempts) a";
    assert_eq!(rig.sql(waits).await, ["t"]);
}

#[tokio::test]
async fn each_status_has_its_documented_outcome() {
    let receiver = obedient().await;
    let rig = Rig::new(&[
        BILLING,
        &forward(&receiver.url, "deduplicates = false\nsuccess_when = 'status != 202 and response.ok'"),
    ])
    .await;
    let all = rig.serve("all").await;
    for (code, outcome) in [
        (404, "retry"),
        (200, ""),
        (202, "rejected"),
        (303, "unknown"),
        (409, "rejected"),
        (500, "unknown"),
        (422, "rejected"),
        (503, "retry"),
        (504, "unknown"),
    ] {
        all.deliver(invoice_paid(&format!("evt_{code}"), &code.to_string())).await;
        let first = format!(
            "select outcome from (select effect_key from @app.actions join @app.receipts using (event_key)
             where event_id = 'evt_{code}' and attempts > 0) a left join (select * from @app.attempts where number = 1) f using (effect_key)"
        );
        rig.await_sql(&first, &[outcome]).await;
    }
    all.deliver(invoice_paid("evt_308", "308")).await;
    all.reports("paused: the destination answers 308").await;
    assert!(receiver.requests().iter().all(|request| request.line == "POST /"), "no redirect is followed");
    assert_eq!(receiver.requests().iter().filter(|request| request.body.contains("evt_500")).count(), 1);
}

#[tokio::test]
async fn case_41_payload_text_stays_text_in_paths_json_and_forms() {
    let receiver = StandIn::accepting().await;
    let settings = "deduplicates = true\nquote_idempotency_key = true\nheaders.X-Token = { env = 'STRIPE_SECRET' }";
    let app = forward(&format!("{}/base?fixed=1", receiver.url), settings);
    let rule = &app[app.find("[[").unwrap()..];
    let json = "method = 'put'\npath = '/items/{{ event.object_id }}?q={{ event.object_id }}'\njson = '{\"text\": \"<{{ event.object_id }}>\"}'";
    let rig =
        Rig::new(&[BILLING, &app, json, &rule.replace("'all'", "'form'"), "form = 'a={{ event.object_id }}&b=1'"])
            .await;
    let text = "../\"\r\n&b=2{{ 7*7 }}";
    rig.in_turn(&rig.serve("all").await, "app", &[&invoice_paid("evt_1", text)]).await;

    let mut requests = receiver.requests();
    requests.sort_by_key(|request| request.line.clone());
    let encoded = "..%2F%22%0D%0A%26b%3D2%7B%7B%207%2A7%20%7D%7D";
    assert_eq!((requests[0].line.as_str(), &requests[0].body), ("POST /base?fixed=1", &format!("a={encoded}&b=1")));
    assert_eq!(requests[1].line, format!("PUT /base/items/{encoded}?fixed=1&q={encoded}"));
    assert_eq!(requests[1].json(), json!({ "text": format!("<{text}>") }));
    assert!(requests[1].header("x-token") == SECRET && requests[1].header("idempotency-key").starts_with('"'));
}

#[tokio::test]
async fn concurrency_rate_retry_after_and_not_before_hold_calls_back() {
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (gate, counters) = (Gate::default(), (running.clone(), most.clone()));
    let held = gate.clone();
    let receiver = StandIn::start(move |request: Request| {
        let (gate, (running, most)) = (held.clone(), counters.clone());
        async move {
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            gate.pass().await;
            running.fetch_sub(1, SeqCst);
            (status(if request.body.contains("busy") { 503 } else { 200 }), [("retry-after", "3600")])
        }
    })
    .await;
    let app = forward(&receiver.url, "deduplicates = true\nconcurrency = 2\nrate = '5/s'");
    let rig = Rig::new(&[BILLING, &app, "not_before = 'body.created'"]).await;
    let all = rig.serve("all").await;
    for (name, created) in
        [("a", 1), ("b", 1), ("c", 1), ("d", 1), ("e", 1), ("f", 1), ("busy", 1), ("later", now() + 7200)]
    {
        all.deliver(event(&format!("evt_{name}"), "x", created, json!({}))).await;
    }
    rig.await_sql("select count(*) from @app.actions", &["8"]).await;
    receiver.wait_for(2).await;
    gate.open();

    let waiting = "select event_id, attempts, round(extract(epoch from due_at - now()) / 3600) from @app.actions
        join @app.receipts using (event_key) where state <> 'done' order by 1";
    rig.await_sql(waiting, &["evt_busy|1|1", "evt_later|0|2"]).await;
    assert_eq!(most.load(SeqCst), 2);
    // A lower bound, which no slow machine can break.
    assert_eq!(rig.sql("select max(finished_at) - min(first_attempt_at) >= '1s' from @app.actions").await, ["t"]);
}

#[tokio::test]
async fn any_rule_can_order_a_resource_with_terminal_and_restoring_types() {
    let receiver = StandIn::accepting().await;
    let order = "resource = 'event.object_id'\nposition = 'body.data.object.version'\nterminal_types = ['*.deleted']\nrestoring_types = ['*.restored']";
    let rig = Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = true"), order]).await;
    let steps = [("updated", 3), ("updated", 1), ("deleted", 2), ("updated", 4), ("restored", 5), ("updated", 6)];
    let events = steps.map(|(change, version)| {
        event(
            &format!("evt_{version}"),
            &format!("doc.{change}"),
            9 - version,
            json!({ "id": "d", "version": version }),
        )
    });
    rig.in_turn(&rig.serve("all").await, "app", &events.each_ref()).await;
    assert_eq!(
        Vec::from_iter(receiver.requests().iter().map(|request| request.json()["data"]["object"]["version"].clone())),
        [3, 2, 5, 6]
    );
}

#[tokio::test]
async fn a_newer_state_waits_while_a_request_that_timed_out_may_still_land() {
    for deduplicates in [true, false] {
        let receiver = StandIn::start(async |request: Request| match request.json()["id"].as_str().unwrap() {
            "old" => std::future::pending().await,
            _ => StatusCode::OK,
        })
        .await;
        let settings = format!("deduplicates = {deduplicates}\ntimeout = '1s'\nsettle_time = '1h'");
        let rig = Rig::new(&[BILLING, &forward(&receiver.url, &settings), "resource = 'event.object_id'"]).await;
        let all = rig.serve("all").await;
        let arrived = || Vec::from_iter(receiver.requests().iter().map(|request| request.json()["id"].clone()));
        all.deliver(customer("old", 100, "cus_1", "old@example.com")).await;
        receiver.wait_for(1).await;
        all.deliver(customer("new", 200, "cus_1", "new@example.com")).await;
        all.deliver(customer("other", 200, "cus_2", "other@example.com")).await;

        let states = "select event_id, state, due_at > now() + interval '59m' from @app.actions \
            join @app.receipts using (event_key) where event_id <> 'old' order by 1";
        rig.await_sql(states, &["new|pending|t", "other|done|"]).await;
        assert!(!arrived().contains(&json!("new")));

        rig.let_pass("61 minutes", &["app"]).await;
        rig.settle(&["app"]).await;
        assert_eq!(arrived().last(), Some(&json!("new")));
    }
}

#[tokio::test]
async fn a_good_action_does_not_wait_behind_many_bad_ones() {
    let receiver = StandIn::start(async |request: testkit::Request| match request.json()["id"].as_str().unwrap() {
        "good" => axum::http::StatusCode::OK,
        "gone" => axum::http::StatusCode::GONE,
        _ => axum::http::StatusCode::NOT_FOUND,
    })
    .await;
    let effect = forward(&receiver.url, "deduplicates = false\nconcurrency = 1") + "path = '/users/{{ body.id }}'";
    let rig = Rig::new(&[BILLING, &effect]).await;
    let all = rig.serve("all").await;
    for id in ["gone".to_owned()].into_iter().chain((0..60).map(|number| number.to_string())) {
        all.deliver(invoice_paid(&id, "in_1")).await;
    }
    all.reports("several actions").await;
    all.deliver(invoice_paid("good", "in_1")).await;
    let finished = "select event_id, state from @app.actions join @app.receipts using (event_key) where state in ('done', 'dead') order by 1";
    rig.await_sql(finished, &["gone|dead", "good|done"]).await;
}

#[tokio::test]
async fn case_66_only_an_answer_that_leaves_the_request_under_way_makes_a_newer_state_wait() {
    let receiver =
        StandIn::start(async |request: Request| status(request.json()["id"].as_str().unwrap()[..3].parse().unwrap()))
            .await;
    let rig =
        Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = false"), "resource = 'event.object_id'"]).await;
    let all = rig.serve("all").await;
    for code in ["500", "502", "504"] {
        rig.in_turn(&all, "app", &[&customer(code, 100, code, "old@example.com")]).await;
    }
    for code in ["502", "504", "500"] {
        all.deliver(customer(&format!("200 after {code}"), 200, code, "new@example.com")).await;
    }
    let newer = "select event_id, state, a.reason_code from @app.actions a join @app.receipts using (event_key) where event_id like '200%' order by 1";
    rig.await_sql(
        newer,
        &["200 after 500|done|", "200 after 502|pending|quiet_period", "200 after 504|pending|quiet_period"],
    )
    .await;
}
