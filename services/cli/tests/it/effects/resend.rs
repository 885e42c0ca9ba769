use serde_json::json;

use super::apis::{self, Api, Fault};
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn a_lost_reply_is_asked_for_again_with_the_same_key_and_bytes() {
    let api = Api::start(apis::resend).await;
    let rig = Rig::new(&[BILLING, &apis::mail(&api, "timeout = '1s'")]).await;
    api.fail(Fault::Answer(429, json!({ "name": "rate_limit_exceeded" })));
    api.fail(Fault::LoseReply);
    api.fail(Fault::Answer(409, json!({ "name": "concurrent_idempotent_requests" })));
    rig.in_turn(&rig.serve("all").await, "mail", &[&invoice_paid("evt_1", "in_1")]).await;

    let requests = api.server.requests();
    assert!(requests.len() == 4 && requests.iter().all(|request| request.body == requests[0].body));
    assert_eq!((api.records().len(), &requests[0].json()["to"]), (1, &json!("buyer@example.com")));
    assert_eq!(rig.sql("select state, destination_id from @mail.actions").await, ["done|email-1"]);
}

#[tokio::test]
async fn a_key_that_was_used_for_other_content_is_unknown_and_a_bad_mail_is_dead() {
    let api = Api::start(apis::resend).await;
    let rig = Rig::new(&[BILLING, &apis::mail(&api, "")]).await;
    (0..2).for_each(|_| api.fail(Fault::Answer(409, json!({ "name": "invalid_idempotent_request" }))));
    api.fail(Fault::Answer(422, json!({ "name": "validation_error" })));
    rig.in_turn(&rig.serve("all").await, "mail", &[&invoice_paid("evt_1", "in_1"), &invoice_paid("evt_2", "in_2")])
        .await;
    assert_eq!(rig.sql("select state from @mail.actions order by created_at").await, ["unknown", "dead"]);
}

#[tokio::test]
async fn case_57_a_mail_in_doubt_at_an_smtp_server_is_not_sent_again_through_resend() {
    let (api, rig) = (Api::start(apis::resend).await, Rig::new(&[BILLING, MAIL]).await);
    let (smtp, mut command) = (testkit::Proxy::start(rig.mailpit.smtp_port).await, rig.command("serve all"));
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let all = rig.start(command).await;
    smtp.hold(testkit::Direction::ToClient, "queued as");
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    smtp.holding().await;
    all.kill();

    rig.migrate(&[BILLING, &apis::mail(&api, "")]).await;
    rig.in_turn(&rig.serve("all").await, "mail", &[&invoice_paid("evt_2", "in_2")]).await;
    assert_eq!(rig.sql("select state from @mail.actions order by created_at").await, ["unknown", "done"]);
    assert_eq!((rig.subjects().await.len(), api.server.requests().len()), (1, 1));
}
