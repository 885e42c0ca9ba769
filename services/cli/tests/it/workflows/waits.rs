//! `delay`, `cancel_on`, `wait_for` and `fetch`.

use serde_json::json;
use testkit::eventually;

use super::*;
use crate::operate::admin;

const REMINDER: &str = r#"
[[effects.mail.rules]]
name = "reminder"
source = "billing"
types = ["invoice.payment_failed"]
once_per = "body.data.object.id"
delay = "3d"
cancel_on = [{ types = ["invoice.settled", "invoice.voided"], key = "body.data.object.id" }]
to = "buyer@example.com"
subject = "Reminder {{ body.data.object.id }}"
text = "Please pay."
"#;

const DELAY: i64 = 3 * 86_400;

fn invoice(id: &str, change: &str, created: i64) -> Value {
    event(&format!("evt_{id}_{change}_{created}"), &format!("invoice.{change}"), created, json!({ "id": id }))
}

#[tokio::test]
async fn case_81_payment_within_the_delay_cancels_the_reminder_in_any_order() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL, REMINDER]).await;
    let (ingress, _inbox, _admin) = (rig.serve("ingress").await, rig.serve("inbox").await, rig.serve("admin").await);
    let mail = rig.serve("effect mail").await;
    // These fall due in a few seconds.
    let at = now() - DELAY + 8;
    let (failed, settled) = (|id, at| invoice(id, "payment_failed", at), |id, at| invoice(id, "settled", at));
    let later = [failed("later", now()), settled("later", now())];
    for event in [
        [failed("paid", at), settled("paid", at)].as_slice(),
        &[settled("paid_first", at + 1), failed("paid_first", at)],
        &[failed("unpaid", at), failed("unpaid", at + 1)],
        &[failed("paid_before", at), settled("paid_before", at - 1)],
        &[failed("again", at), failed("again", at + 2), settled("again", at + 1)],
        &[failed("again_too", at), settled("again_too", at + 1), failed("again_too", at + 2)],
        &later[..1],
    ]
    .concat()
    {
        ingress.deliver(event).await;
    }
    let expected = ["again", "again_too", "paid_before", "unpaid"].map(|id| format!("Reminder {id}"));
    eventually(expected.clone(), async || rig.subjects().await).await;
    let id = later[0]["id"].as_str().unwrap();
    let action = rig.ask(&format!("explain {id}")).await["events"][0]["effects"][0]["actions"][0].take();
    let due = action["due_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    assert_eq!((&action["reason_code"], due), (&json!("delayed"), later[0]["created"].as_i64().unwrap() + DELAY));

    rig.in_turn(&ingress, "mail", &[&later[1]]).await;
    assert_contains(
        &rig.succeed(&format!("explain {id}")).await,
        &["withdrawn", "cancelled by the event evt_later_settled"],
    );
    rig.succeed("replay --yes").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, expected);
    mail.stop().await;
}

#[tokio::test]
async fn a_reminder_that_is_due_waits_until_the_effect_has_read_the_stream() {
    let rig = Rig::new(&[BILLING, MAIL, REMINDER]).await;
    let ingress = rig.serve("ingress").await;
    let at = now() - DELAY + 6;
    ingress.deliver(invoice("paid", "payment_failed", at)).await;
    ingress.deliver(invoice("unpaid", "payment_failed", at)).await;
    let mail = rig.serve("effect mail").await;
    rig.await_sql("select count(*) from @mail.receipts", &["2"]).await;

    // The claim of the payment cannot commit until both reminders are long due.
    let mut lock = rig.connect().await;
    sqlx::raw_sql("begin; lock table hooklatch_effect_mail.signals in exclusive mode")
        .execute(&mut lock)
        .await
        .unwrap();
    let (due, paid_at) = (at + DELAY, now());
    ingress.deliver(invoice("paid", "settled", at)).await;
    assert!(paid_at < due - 1, "the machine is too slow for this test");
    eventually(true, async || now() > due + 2).await;
    assert_eq!(rig.subjects().await, [""; 0]);
    drop(lock);
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Reminder unpaid"]);
    mail.stop().await;
}

#[tokio::test]
async fn a_replay_holds_an_overdue_reminder_as_its_payment_may_come_later() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let (all, at) = (rig.serve("all").await, now() - DELAY - 60);
    for event in [
        invoice("paid", "payment_failed", at),
        invoice("paid", "settled", at + 1),
        invoice("unpaid", "payment_failed", at),
    ] {
        all.deliver(event).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    all.stop().await;
    rig.migrate(&[&admin(), BILLING, MAIL, REMINDER]).await;
    let _all = rig.serve("all").await;
    rig.succeed("replay --type invoice.payment_failed --yes").await;
    rig.await_codes("mail", &["held|too_old"; 2]).await;
    rig.succeed("replay --type invoice.settled --yes").await;
    rig.await_codes("mail", &["held|too_old", "withdrawn|cancelled"]).await;
    rig.succeed("resolve release --state held --yes").await;
    eventually(["Reminder unpaid"], async || rig.subjects().await).await;
}

#[tokio::test]
async fn a_delay_is_no_backlog() {
    let receiver = StandIn::start(async |_| StatusCode::SERVICE_UNAVAILABLE).await;
    let rule = "source = 'billing'\ntypes = ['*']\ndelay = '4s'";
    let rig = Rig::new(&[&admin(), BILLING, &calling(&receiver.url, rule)]).await;
    let (all, at) = (rig.serve("all").await, now());
    all.deliver(invoice("one", "paid", at)).await;
    rig.await_codes("app", &["pending|attempt_failed"]).await;
    let since = async || rig.ask("status").await["effects"][0]["oldest_waiting"].as_str().map(str::to_owned);
    let since = testkit::until(since, Option::is_some).await.unwrap().parse::<jiff::Timestamp>().unwrap();
    assert!(since.as_second() >= at + 4, "{since}");
}

#[tokio::test]
async fn an_event_that_is_known_to_be_unwanted_does_not_take_the_key() {
    let receiver = StandIn::accepting().await;
    let rule = "source = 'billing'\ntypes = ['invoice.updated']\nonce_per = 'event.object_id'\nwhen = 'body.created == 2 and paid.id'\n\
        wait_for.paid = { types = ['invoice.paid'], key = 'event.object_id', their_key = 'event.object_id' }";
    let rig = Rig::new(&[BILLING, &calling(&receiver.url, rule)]).await;
    let all = rig.serve("all").await;
    for (count, (change, at)) in [("updated", 1), ("updated", 2), ("paid", 3)].into_iter().enumerate() {
        all.deliver(invoice("one", change, at)).await;
        rig.await_sql("select count(*) from @app.receipts", &[&(count + 1).to_string()]).await;
    }
    assert_eq!(receiver.wait_for(1).await[0].json()["created"], 2);
}

#[tokio::test]
async fn what_never_comes_is_held_until_it_comes_or_a_person_goes_on_without_it() {
    let (_api, billing) = customers().await;
    let welcome =
        WELCOME.replace("1d", "100ms").replace("contact.result.id", "contact.result.id if contact else 'not known'");
    let welcome = welcome.replace("to =", "when = \"customer.id != 'cus_unwanted'\"\nto =");
    let rig = Rig::new(&[&admin(), &billing, ACCESS, CONTACTS, MAIL, &welcome]).await;
    let all = rig.serve("all").await;
    for id in ["cus_late", "cus_never", "cus_gone", "cus_unwanted"] {
        all.deliver(subscribed(id)).await;
    }
    rig.await_codes("mail", &["held|never_came"; 4]).await;
    rig.fail("status --check").await;
    for id in ["cus_late", "cus_gone", "cus_unwanted"] {
        all.deliver(contact(id)).await;
    }
    rig.await_codes("mail", &["dead|fetch_failed", "done|", "held|never_came", "withdrawn|unwanted"]).await;
    let key = rig.action("--effect mail --state held").await;
    rig.succeed(&format!("resolve release {key} --note without --yes")).await;
    eventually(["Welcome cus_late", "Welcome cus_never"], async || rig.subjects().await).await;
    assert_eq!(rig.mailpit.messages().await.unwrap()[0].snippet, "Your account number is not known.");
}

#[tokio::test]
async fn one_tenant_does_not_get_what_another_waits_for() {
    let other = BILLING.replace("billing", "other");
    let rule = |name, source, rest| format!("[[effects.steps.rules]]\nname = '{name}'\nsource = '{source}'\n{rest}\n");
    let first = "types = ['*']\nstatement = 'select 1'";
    let both = "types = ['first.done']\nwhen = \"body.cause.type == 'a'\"\n\
        wait_for.b = { types = ['first.done'], when = \"body.cause.type == 'b'\", key = 'event.object_id', their_key = 'event.object_id' }\n\
        resource = 'event.object_id'\nstatement = 'insert into public.pairs values ($1, $2, $3)'\n\
        params = ['event.tenant', 'body.cause.id', 'b.cause.id']";
    let rules = [rule("first", "billing", first), rule("first", "other", first), rule("both", "effects.steps", both)];
    let rig = Rig::unconfigured().await;
    rig.sql("create table pairs (tenant text, a text, b text)").await;
    rig.migrate(&[BILLING, &other, "[effects.steps]\nkind = 'sql'", &rules.concat()]).await;
    let all = rig.serve("all").await;
    for (source, id, kind) in [("billing", "evt_1", "a"), ("other", "evt_2", "b"), ("other", "evt_3", "a")] {
        all.deliver_to(source, event(id, kind, now(), json!({ "id": "same" }))).await;
    }
    rig.await_sql("table pairs", &["other|evt_3|evt_2"]).await;
    rig.await_codes("steps", &["done|", "done|", "done|", "done|", "pending|awaiting"]).await;
}
