//! SMTP, against Mailpit.

use std::fs;

use serde_json::json;
use testkit::{
    Direction, Proxy,
    local::{Mailpit, free_port, http_client},
    tools,
};

use crate::rig::{stripe::*, *};

/// Makes the server answer every recipient with `code`, or accept them again.
async fn answer_recipients(rig: &Rig, code: Option<u16>) {
    let chaos = json!({ "Recipient": { "ErrorCode": code.unwrap_or(451), "Probability": if code.is_some() { 100 } else { 0 } } });
    assert_eq!(answer(http_client().put(format!("{}/api/v1/chaos", rig.mailpit.web_url)).json(&chaos)).await.0, 200);
}

#[tokio::test]
async fn a_temporary_refusal_is_retried_and_a_permanent_one_is_a_dead_letter() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    answer_recipients(&rig, Some(550)).await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select state, attempts, reason like '%550%' from @mail.actions", &["dead|1|t"]).await;

    answer_recipients(&rig, Some(451)).await;
    all.deliver(invoice_paid("evt_2", "in_2")).await;
    rig.await_sql("select count(*) >= 3 from @mail.attempts where outcome = 'retry'", &["t"]).await;
    answer_recipients(&rig, None).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_2"]);
}

#[tokio::test]
async fn retries_end_in_a_dead_letter() {
    let rig = Rig::new(&[BILLING, &MAIL.replace("lease =", "retry_for = '300ms'\nlease =")]).await;
    let all = rig.serve("all").await;
    answer_recipients(&rig, Some(451)).await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select state, reason like 'gave up after%451%' from @mail.actions", &["dead|t"]).await;
}

#[tokio::test]
async fn payload_text_cannot_add_a_header_or_a_recipient() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_0", "in_é\r\nBcc: spy@example.com\r\n.\r\n{{ 7*7 }}")).await;
    for (number, to) in (1..).zip(["a@example.com, spy@example.com", "a@example.com\r\nBcc: spy@example.com", "nobody"])
    {
        let mut event = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        event["data"]["object"]["customer_email"] = json!(to);
        all.deliver(event).await;
    }
    rig.settle(&["mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_é Bcc: spy@example.com . {{ 7*7 }}"]);
    let (_, listing) = answer(http_client().get(format!("{}/api/v1/search?query=bcc:spy", rig.mailpit.web_url))).await;
    assert_contains(&listing, &["\"messages\":[]"]);
    assert_eq!(
        rig.sql("select reason from @mail.actions where state = 'dead'").await,
        ["`to` is not exactly one email address"; 3]
    );
    assert!(!all.daemon.log().contains("example.com"));
}

#[tokio::test]
async fn tls_and_a_password_work_and_a_wrong_one_pauses() {
    for (scheme, query, demand) in
        [("smtp", "?tls=required", "--smtp-require-starttls"), ("smtps", "", "--smtp-require-tls")]
    {
        let mut rig = Rig::new(&[BILLING, &MAIL.replace("from =", "smtp.ca_file = 'cert.pem'\nfrom =")]).await;
        let (folder, identity) =
            (rig.folder.path(), rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
        fs::write(folder.join("cert.pem"), identity.cert.pem()).unwrap();
        fs::write(folder.join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
        fs::write(folder.join("users"), "shop:p@ss/word\n").unwrap();
        let options =
            ["--smtp-tls-cert", "../cert.pem", "--smtp-tls-key", "../key.pem", "--smtp-auth-file", "../users", demand];
        rig.mailpit = Mailpit::start(&tools(), &folder.join("secure"), free_port(), &options).await.unwrap();

        let serve = async |password: &str| {
            let mut command = rig.command("serve all");
            command.env("SMTP_URL", format!("{scheme}://shop:{password}@127.0.0.1:{}{query}", rig.mailpit.smtp_port));
            rig.start(command).await
        };
        let wrong = serve("hunter2").await;
        wrong.deliver(invoice_paid("evt_1", "in_1")).await;
        wrong.reports("535").await;
        assert!(!wrong.daemon.log().contains("hunter2"));
        wrong.stop().await;

        let _right = serve("p%40ss%2Fword").await;
        rig.settle(&["mail"]).await;
        assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    }
}

#[tokio::test]
async fn case_38_week_old_events_are_held() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let aged = |number, days: i64| {
        let mut event = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        event["created"] = json!(now() - days * 86_400);
        event
    };
    rig.in_turn(&rig.serve("all").await, "mail", &[&aged(1, 7), &aged(2, 2)]).await;
    assert_eq!(rig.states("mail").await, ["evt_1|held|the event is older than `max_age`", "evt_2|done|"]);
    assert_eq!(rig.subjects().await, ["Receipt in_2"]);
}

#[tokio::test]
async fn case_41_html_from_a_template_file_is_escaped() {
    let rig = Rig::unconfigured().await;
    let template = rig.folder.path().join("receipt.html");
    fs::write(&template, "\u{feff}<p>{{ body.data.object.id }}</p>\r\n").unwrap();
    rig.migrate(&[BILLING, MAIL, "html.file = 'receipt.html'"]).await;
    rig.in_turn(&rig.serve("all").await, "mail", &[&invoice_paid("evt_1", "<script>")]).await;

    let id = rig.mailpit.messages().await.unwrap().remove(0).id;
    let mail: serde_json::Value = http_client()
        .get(format!("{}/api/v1/message/{id}", rig.mailpit.web_url))
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(
        (mail["HTML"].as_str().unwrap().trim(), mail["Text"].as_str().unwrap().trim()),
        ("<p>&lt;script&gt;</p>", "We received 15.00 USD.")
    );

    // The file is part of the rule.
    fs::write(&template, "other").unwrap();
    Service::spawn(rig.command("serve effect mail"), rig.folder.path()).await.reports("other rules").await;
}

#[tokio::test]
async fn a_lookup_settles_an_unknown_mail_only_if_it_finds_it() {
    let rig = Rig::unconfigured().await;
    let lookup = format!(
        "lookup.url = '{}/api/v1/search?query=message-id:{{{{ action.key }}}}'\nlookup.found_when = 'response.messages_count > 0'\nfrom =",
        rig.mailpit.web_url
    );
    rig.migrate(&[BILLING, &MAIL.replace("from =", &lookup)]).await;
    let smtp = Proxy::start(rig.mailpit.smtp_port).await;
    let mut command = rig.command("serve all");
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let all = rig.start(command).await;

    // One loses the server's reply, and the other the message itself.
    for (number, direction, pattern) in [(1, Direction::ToClient, "queued as"), (2, Direction::ToServer, "Subject:")] {
        smtp.hold(direction, pattern);
        all.deliver(invoice_paid(&format!("evt_{number}"), &format!("in_{number}"))).await;
        smtp.holding().await;
        smtp.cut();
    }
    let states = "select state, reason ~ 'lookup found|not found' from @mail.actions order by created_at";
    rig.await_sql(states, &["done|t", "unknown|t"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}
