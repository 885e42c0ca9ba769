use serde_json::json;
use testkit::local::{Daemon, Signal};

use super::admin;
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn every_route_needs_a_token_and_every_change_an_operator() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    assert_contains(&rig.fail("serve admin").await, &["admin needs a token"]);
    rig.configure(&[&admin(), BILLING, MAIL]);
    let admin = rig.serve("admin").await;
    let (document, mut routes) =
        (admin.read("/v1/openapi.json").await, vec![("GET".to_owned(), "/v1/openapi.json".to_owned())]);
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = Vec::from_iter(
            path.split('/')
                .map(|step| if step.starts_with('{') { "00000000-0000-0000-0000-000000000000" } else { step }),
        );
        routes.extend(methods.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.join("/"))));
    }
    assert!(routes.len() >= 18, "{routes:?}");

    for (method, path) in routes {
        let status = async |token: Option<&str>| {
            answer(token.into_iter().fold(admin.admin(&method, &path), |request, token| request.bearer_auth(token)))
                .await
                .0
        };
        assert_eq!((status(None).await, status(Some("wrong")).await), (401, 401), "{method} {path}");
        let is_for_operators = method != "GET" || path.contains("payloads") || path.contains("differences");
        assert_eq!(status(Some("viewer-token")).await == 403, is_for_operators, "{method} {path}");
        assert!(![401, 403].contains(&status(Some("operator-token")).await), "{method} {path}");
    }
}

#[tokio::test]
async fn a_session_cannot_change_anything_without_its_csrf_token() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let admin = rig.serve("admin").await;
    let response = admin.admin("POST", "/session").bearer_auth("operator-token").send().await.unwrap();
    let header = |name| response.headers()[name].to_str().unwrap().to_owned();
    assert_contains(&header("set-cookie"), &["HttpOnly", "SameSite=Strict"]);
    assert_contains(&header("content-security-policy"), &["default-src 'none'", "frame-ancestors 'none'"]);

    let cookie = header("set-cookie").split(';').next().unwrap().to_owned();
    let me: serde_json::Value =
        admin.admin("GET", "/v1/me").header("cookie", &cookie).send().await.unwrap().json().await.unwrap();
    let pause = async |cookie: &str, token: &str, note: &str| {
        answer(
            admin
                .admin("POST", "/v1/effects/mail/pause")
                .header("cookie", cookie)
                .header("x-csrf-token", token)
                .json(&json!({ "note": note })),
        )
        .await
        .0
    };
    let token = me["csrf_token"].as_str().unwrap();
    assert_eq!([pause(&cookie, "", "why").await, pause(&cookie.replace("=1", "=9"), token, "why").await], [403, 401]);
    assert_eq!([pause(&cookie, token, " ").await, pause(&cookie, token, "why").await], [400, 204]);
    assert_eq!(rig.sql("select actor, decision, note from @mail.decisions").await, ["ada|pause|why"]);
}

#[tokio::test]
async fn events_are_searched_paged_and_followed() {
    let rig = Rig::new(&[&admin(), BILLING]).await;
    let all = rig.serve("all").await;
    let mut connected = customer("evt_c", now(), "cus_1", "a@example.com");
    connected["account"] = json!("acct_1");
    for event in [invoice_paid("evt_a", "in_1"), invoice_paid("evt_b", "in_2"), connected] {
        all.deliver(event).await;
    }
    rig.settle(&["inbox"]).await;

    let ids = |page: &serde_json::Value| {
        String::from_iter(
            page["items"].as_array().unwrap().iter().map(|event| &event["event_id"].as_str().unwrap()[4..]),
        )
    };
    for (options, expected) in [
        ("--event evt_a", "a"),
        ("--object in_2", "b"),
        ("--type invoice.*", "ba"),
        ("--type invoice_paid", ""),
        ("--account acct_1", "c"),
        ("--source billing --since 2h", "cba"),
        ("--until 2020-01-01", ""),
    ] {
        assert_eq!(ids(&rig.ask(&format!("events {options}")).await), expected, "{options}");
    }
    let first = rig.ask("events --limit 2").await;
    assert_eq!(
        (ids(&first), ids(&rig.ask(&format!("events --limit 2 --cursor {}", first["next"].as_str().unwrap())).await)),
        ("cb".into(), "a".into())
    );
    assert_contains(&rig.fail("events --since 01/02/2026").await, &["is not a time"]);

    // Away from the configuration.
    let mut command = rig.command(&format!("events --follow --config nowhere --url http://{}", all.address("admin")));
    command.env("HOOKLATCH_TOKEN", "viewer-token");
    let mut follower = Daemon::new(command, &rig.folder.path().join("follow"), Signal::SIGKILL);
    follower.start_until("evt_c").await.unwrap();
    all.deliver(invoice_paid("evt_\x1b[2J", "in_3")).await;
    follower.wait_for("evt_\\u{1b}[2J").await.unwrap();
    assert_eq!((follower.log().lines().count(), follower.log().contains('\x1b')), (4, false));
}

#[tokio::test]
async fn explain_says_what_happened_or_why_nothing_did() {
    let other = [BILLING, &CONTACTS.replace("contacts", "other")].concat().replace("billing", "shop");
    let rig = Rig::new(&[&admin(), BILLING, ACCESS, CONTACTS, MAIL, &other]).await;
    let services = futures_util::future::join_all(
        ["ingress", "inbox", "admin", "effect mail", "effect contacts"].map(|service| rig.serve(service)),
    )
    .await;
    let (event, mut test_mode) = (invoice_paid("evt_1", "in_1"), invoice_paid("evt_3", "in_3"));
    test_mode["livemode"] = json!(false);
    rig.in_turn(
        &services[0],
        "mail",
        &[
            &event,
            &event,
            &invoice_paid("evt_2", "in_1"),
            &test_mode,
            &customer("evt_4", 1, "cus_1", "private@example.com"),
        ],
    )
    .await;
    rig.settle(&["inbox", "contacts"]).await;

    let story = rig.succeed("explain evt_1").await;
    assert_contains(
        &story,
        &[
            "duplicate",
            "attempt 1",
            "@example.com>",
            "no rule asks for anything",
            "has not read this event yet",
            "no rule for this source",
        ],
    );
    assert!(!story.contains('\x1b'), "no colour without a terminal");
    assert_contains(&rig.succeed("explain evt_2").await, &["by the earlier event evt_1"]);
    assert_contains(&rig.succeed("explain evt_3").await, &["quarantined, so no effect acted on it", "test-mode"]);
    assert_eq!(rig.ask("explain in_1").await["events"].as_array().unwrap().len(), 2);
    assert_contains(&rig.fail("explain evt_9").await, &["no event or object with this ID"]);

    let mut as_viewer = rig.command("explain evt_4 --json");
    as_viewer.env("HOOKLATCH_TOKEN", "viewer-token");
    assert!(
        rig.ask("explain evt_4").await.to_string().contains("private@") && !run(as_viewer).await.1.contains("private@")
    );

    rig.sql("update @mail.history set fingerprint = gen_random_uuid(); alter schema hooklatch_effect_contacts rename to away").await;
    assert_contains(&rig.succeed("explain evt_1").await, &["mail claimed another version", "unreachable"]);
    assert_contains(&rig.fail("actions").await, &["Unreachable, so not listed: contacts"]);
    let status = rig.ask("status").await;
    let billing = &status["sources"][0];
    assert_eq!([&billing["deliveries"], &billing["duplicates"], &billing["quarantined"]], [5, 1, 1]);
    assert!(status["effects"][0]["lag_messages"].as_u64() > Some(0) && status["effects"][1]["unreachable"].is_string());
    assert_contains(&rig.fail("status --check").await, &["20.0%", "contacts: unreachable"]);
    assert_contains(&rig.succeed("completions bash").await, &["explain"]);
}
