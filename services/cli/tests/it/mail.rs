//! SMTP, against Mailpit.

use std::fs;

use serde_json::json;
use testkit::{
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
