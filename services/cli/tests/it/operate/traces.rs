use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};
use testkit::{
    Direction, Proxy, StandIn,
    local::{Jaeger, Signal, http_client},
    tools, until,
};

use super::admin;
use crate::{
    rig::{stripe::*, *},
    workflows,
};

/// Each span of a reply from Jaeger as `service, first word of its name, outcome`, sorted.
fn spans(trace: &Value) -> Vec<String> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let attribute = |holder: &Value, key| {
        list(&holder["attributes"]).into_iter().find(|pair| pair["key"] == key).unwrap_or_default()["value"]["stringValue"].take()
    };
    let mut spans = Vec::new();
    for resource in list(&trace["result"]["resourceSpans"]) {
        for span in list(&resource["scopeSpans"]).iter().flat_map(|scope| list(&scope["spans"])) {
            let (service, name) = (
                attribute(&resource["resource"], "service.name"),
                span["name"].as_str().unwrap().split(' ').next().unwrap(),
            );
            spans.push(format!(
                "{} {name} {}",
                service.as_str().unwrap(),
                attribute(&span, "outcome").as_str().unwrap_or("-")
            ));
        }
    }
    spans.sort();
    spans
}

#[tokio::test]
#[ignore = "it needs Jaeger, so `make test-all` runs it"]
async fn one_trace_goes_from_the_request_to_every_destination() {
    let (rig, receiver) = (Rig::unconfigured().await, StandIn::accepting().await);
    let mut jaeger = Jaeger::start(&tools(), &rig.folder.path().join("jaeger")).await.unwrap();
    let telemetry = format!("telemetry.otlp_url = '{}'\nadmin.trace_url = '{}'", jaeger.otlp_url, jaeger.web_url);
    let kind = "customer.subscription.created";
    let (contacts, mail) = (CONTACTS.replace("customer.created", kind), MAIL.replace("invoice.paid", kind));
    rig.migrate(&[
        &admin(),
        &telemetry,
        BILLING,
        ACCESS,
        &contacts,
        &mail,
        &forward(&receiver.url, "deduplicates = true"),
    ])
    .await;

    let smtp = Proxy::start(rig.mailpit.smtp_port).await;
    let serve = |service| {
        let mut command = rig.command(&format!("serve {service}"));
        command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port)).env("OTEL_BSP_SCHEDULE_DELAY", "100");
        rig.start(command)
    };
    let mut services = join_all(
        ["ingress", "inbox", "admin", "effect access", "effect contacts", "effect mail", "effect app"].map(serve),
    )
    .await;
    let mut event = subscription("evt_traced", "created", now(), "cus_1/sub", "active");
    let private = json!({ "email": "private@example.com", "customer_email": "private@example.com", "amount_paid": 1, "currency": "usd" });
    event["data"]["object"].as_object_mut().unwrap().extend(private.as_object().unwrap().clone());

    smtp.hold(Direction::ToServer, "RCPT");
    let theirs = "0af7651916cd43dd8448eb211c80319c";
    assert_eq!(
        answer(services[0].signed("billing", &event).header("traceparent", format!("00-{theirs}-b7ad6b7169203331-01")))
            .await
            .0,
        200
    );
    smtp.holding().await;
    smtp.cut();
    rig.settle(&["inbox", "access", "contacts", "mail", "app"]).await;

    let story = rig.ask("explain evt_traced").await["events"][0].take();
    let id = story["trace_id"].as_str().unwrap();
    assert!(id != theirs && story["trace_url"] == format!("{}/trace/{id}", jaeger.web_url));
    assert_contains(receiver.requests()[0].header("traceparent"), &[id]);

    let get = async |path: String| {
        serde_json::from_str(&answer(http_client().get(format!("{}{path}", jaeger.web_url))).await.1)
            .unwrap_or(Value::Null)
    };
    let mut expected = vec![
        "hooklatch-ingress POST accepted".to_owned(),
        "hooklatch-ingress send accepted".into(),
        "hooklatch-inbox process first".into(),
    ];
    expected.push("hooklatch-effect-mail attempt retry".into());
    for effect in ["access", "contacts", "mail", "app"] {
        expected.extend(["process planned", "attempt done"].map(|span| format!("hooklatch-effect-{effect} {span}")));
    }
    expected.sort();
    testkit::eventually(expected, async || spans(&get(format!("/api/v3/traces/{id}")).await)).await;
    let whole = get(format!("/api/v3/traces/{id}")).await.to_string();
    assert!(![SECRET, "private@", "price_pro", "operator-token"].iter().any(|private| whole.contains(private)));

    // A search by the event's ID finds it, and the replay that links to it.
    rig.succeed("replay --yes").await;
    let search = |service| format!("/api/traces?service={service}&tag=event.id:evt_traced");
    let found = until(
        async || get(search("hooklatch-effect-mail")).await["data"].take(),
        |traces| traces.as_array().is_some_and(|traces| traces.len() == 2),
    )
    .await;
    assert!(
        BTreeSet::from_iter(found.as_array().unwrap().iter().map(|trace| trace["traceID"].as_str().unwrap()))
            .contains(id)
    );
    until(async || get(search("hooklatch-admin")).await.to_string(), |replay| replay.contains(id)).await;

    // A collector that hangs holds nothing up, not even a stop.
    jaeger.daemon.signal(Signal::SIGSTOP);
    (event["id"], event["data"]["object"]["id"]) = (json!("evt_2"), json!("sub_2"));
    rig.in_turn(&services[0], "mail", &[&event]).await;
    assert_eq!(rig.subjects().await.len(), 2);
    services.remove(0).stop().await;
}

#[tokio::test]
#[ignore = "it needs Jaeger, so `make test-all` runs it"]
async fn one_trace_covers_a_chain() {
    let ((_api, billing), mut rig) = (workflows::customers().await, Rig::unconfigured().await);
    let jaeger = Jaeger::start(&tools(), &rig.folder.path().join("jaeger")).await.unwrap();
    let telemetry = format!("telemetry.otlp_url = '{}'", jaeger.otlp_url);
    rig.env.push(("OTEL_BSP_SCHEDULE_DELAY", "100".into()));
    rig.migrate(&[&admin(), &telemetry, &billing, ACCESS, CONTACTS, MAIL, workflows::WELCOME]).await;
    let all = rig.serve("all").await;
    all.deliver(workflows::contact("cus_1")).await;
    all.deliver(workflows::subscribed("cus_1")).await;
    testkit::eventually(["Welcome cus_1"], async || rig.subjects().await).await;
    rig.settle(&["inbox"]).await;

    let story = rig.ask("explain evt_sub_cus_1").await["events"][0].take();
    let url = format!("{}/api/v3/traces/{}", jaeger.web_url, story["trace_id"].as_str().unwrap());
    let steps = ["attempt access", "attempt mail", "access.granted"];
    let trace = async || answer(http_client().get(&url)).await.1;
    until(trace, |trace| steps.iter().all(|step| trace.contains(step))).await;
}
