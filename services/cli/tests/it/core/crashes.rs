use sqlx::Executor;
use testkit::{Direction, Proxy, StandIn, local::Signal};

use crate::rig::{stripe::*, *};

const BLOCKED: &str = "select count(*) > 0 from pg_stat_activity where wait_event_type = 'Lock'";

#[tokio::test]
async fn case_05_killed_in_mid_batch_after_writing_the_destination() {
    let rig = Rig::new(&[BILLING, CONTACTS]).await;
    rig.watch_contact_writes().await;
    let (ingress, contacts) = (rig.serve("ingress").await, rig.serve("effect contacts").await);
    let deliver = async |numbers: std::ops::Range<u32>| {
        for number in numbers {
            ingress.deliver(customer(&format!("evt_{number}"), now(), &format!("cus_{number}"), "a@example.com")).await;
        }
    };
    deliver(0..10).await;
    rig.settle(&["contacts"]).await;

    let mut blocker = rig.connect().await;
    blocker.execute("select pg_advisory_lock(1)").await.unwrap();
    deliver(10..30).await;
    rig.await_sql(BLOCKED, &["t"]).await;
    contacts.kill();
    drop(blocker);
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["10"]);

    let _successor = rig.serve("effect contacts").await;
    rig.settle(&["contacts"]).await;
    assert_eq!(rig.sql("select count(*), count(distinct value) from writes").await, ["30|30"]);
}

#[tokio::test]
async fn case_05_killed_between_commit_and_acknowledgement() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    rig.sql(
        "create function stall() returns trigger language plpgsql as $$ begin perform pg_advisory_xact_lock(1); return new; end $$;
         create constraint trigger stall after insert on @mail.keys initially deferred for each row execute function stall()",
    )
    .await;
    let mut blocker = rig.connect().await;
    blocker.execute("select pg_advisory_lock(1)").await.unwrap();
    let ingress = rig.serve("ingress").await;
    for number in 0..5 {
        ingress.deliver(invoice_paid(&format!("evt_{number}"), &format!("in_{number}"))).await;
    }
    let mail = rig.serve("effect mail").await;
    rig.await_sql(BLOCKED, &["t"]).await;
    mail.kill();
    drop(blocker);
    rig.await_sql("select count(*) > 0 from @mail.actions", &["t"]).await;
    assert_eq!(rig.stream().backlog("effect-mail").await.unwrap().messages, 5, "committed, but not acknowledged");

    let _successor = rig.serve("effect mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, Vec::from_iter((0..5).map(|number| format!("Receipt in_{number}"))));
}

/// An http effect that has delivered one event, and is waiting for the receiver's first answer.
async fn in_mid_call(deduplicates: bool) -> (Rig, StandIn, Gate, Service) {
    let gate = Gate::default();
    let first_answer = gate.clone();
    let receiver = StandIn::start(move |request| {
        let gate = first_answer.clone();
        async move {
            if request.number == 1 {
                gate.pass().await;
            }
            format!(r#"{{"id": "result {}"}}"#, request.number)
        }
    })
    .await;
    let rig = Rig::new(&[BILLING, &forward(&receiver.url, &format!("deduplicates = {deduplicates}"))]).await;
    let app = rig.serve("effect app").await;
    rig.serve("ingress").await.deliver(invoice_paid("evt_1", "in_1")).await;
    receiver.wait_for(1).await;
    (rig, receiver, gate, app)
}

#[tokio::test]
async fn case_07_a_repeatable_effect_sends_the_same_key_again() {
    let (rig, receiver, _gate, app) = in_mid_call(true).await;
    app.kill();
    let _successor = rig.serve("effect app").await;
    rig.settle(&["app"]).await;

    let key = rig.sql("select effect_key from @app.actions where state = 'done'").await.remove(0);
    assert_eq!(
        Vec::from_iter(receiver.requests().iter().map(|request| request.header("idempotency-key"))),
        [&key, &key]
    );
    assert_eq!(rig.sql("select number, outcome from @app.attempts order by 1").await, ["1|unknown", "2|done"]);
}

#[tokio::test]
async fn case_07_an_unrepeatable_effect_is_unknown_and_not_sent_again() {
    let (rig, receiver, _gate, app) = in_mid_call(false).await;
    app.kill();
    let _successor = rig.serve("effect app").await;
    rig.settle(&["app"]).await;

    assert_eq!(rig.states("app").await, ["evt_1|unknown|the worker stopped after sending had begun"]);
    assert_eq!(receiver.requests().len(), 1);
}

#[tokio::test]
async fn case_08_a_stalled_worker_cannot_overwrite_its_successor() {
    let (rig, _receiver, gate, mut stalled) = in_mid_call(true).await;
    stalled.daemon.signal(Signal::SIGSTOP);
    let _successor = rig.serve("effect app").await;
    let record = "select state, attempts, destination_id from @app.actions";
    rig.await_sql(record, &["done|2|result 2"]).await;

    gate.open();
    stalled.daemon.signal(Signal::SIGCONT);
    rig.await_sql("select outcome, late_report from @app.attempts where number = 1", &["unknown|done result 1"]).await;
    assert_eq!(rig.sql(record).await, ["done|2|result 2"]);
}

/// A mail process whose talk with the server is held at `pattern`.
async fn mail_held_at(direction: Direction, pattern: &str) -> (Rig, Proxy, Service) {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let smtp = Proxy::start(rig.mailpit.smtp_port).await;
    smtp.hold(direction, pattern);
    let mut command = rig.command("serve effect mail");
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let mail = rig.start(command).await;
    rig.serve("ingress").await.deliver(invoice_paid("evt_1", "in_1")).await;
    smtp.holding().await;
    (rig, smtp, mail)
}

const FINAL_REPLY: &str = "queued as";

#[tokio::test]
async fn case_07_a_mail_that_went_before_the_crash_is_unknown() {
    let (rig, _smtp, mail) = mail_held_at(Direction::ToClient, FINAL_REPLY).await;
    mail.kill();
    let _successor = rig.serve("effect mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.sql("select state from @mail.actions").await, ["unknown"]);
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn case_08_a_worker_that_stalls_before_sending_does_not_send_after_its_successor() {
    let (rig, smtp, mut stalled) = mail_held_at(Direction::ToClient, "354").await;
    stalled.daemon.signal(Signal::SIGSTOP);
    let _successor = rig.serve("effect mail").await;
    rig.await_sql("select state, attempts from @mail.actions", &["done|2"]).await;

    smtp.release();
    stalled.daemon.signal(Signal::SIGCONT);
    rig.await_sql("select outcome, late_report is not null from @mail.attempts where number = 1", &["retry|t"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn case_34_a_lost_final_reply_is_unknown_and_not_resent() {
    let (rig, smtp, _mail) = mail_held_at(Direction::ToClient, FINAL_REPLY).await;
    smtp.cut();
    rig.settle(&["mail"]).await;

    let mails = rig.mailpit.messages().await.unwrap();
    assert_eq!(mails.len(), 1);
    let action =
        rig.sql("select state, reason from @mail.actions join @mail.contents using (effect_key)").await.join("");
    assert_contains(&action, &["unknown|", &mails[0].message_id]);
}

#[tokio::test]
async fn a_slow_call_keeps_its_lease_and_sigterm_waits_for_it() {
    let (rig, smtp, mut mail) = mail_held_at(Direction::ToClient, FINAL_REPLY).await;
    let _rival = rig.serve("effect mail").await;
    mail.daemon.signal(Signal::SIGTERM);
    assert_eq!(mail.reports("draining").await, 503);
    rig.await_sql("select state from @mail.actions where now() > attempt_at + interval '5s'", &["running"]).await;

    smtp.release();
    mail.exits().await;
    assert_eq!(rig.sql("select state, attempts from @mail.actions").await, ["done|1"]);
}

#[tokio::test]
async fn an_outcome_waits_out_a_database_outage() {
    let (mut rig, smtp, mail) = mail_held_at(Direction::ToClient, FINAL_REPLY).await;
    rig.postgres.daemon.stop();
    smtp.release();
    mail.reports("worker: the database").await;
    rig.postgres.restart().await.unwrap();
    rig.settle(&["mail"]).await;
    assert_eq!(rig.sql("select state, attempts from @mail.actions").await, ["done|1"]);
}
