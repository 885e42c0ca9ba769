use serde_json::json;

use super::{admin, with_unknown_mail};
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn an_unknown_mail_is_sent_again_only_on_purpose() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let _running = with_unknown_mail(&rig, &invoice_paid("evt_1", "in_1")).await;
    let key = rig.action("--state unknown").await;
    for decision in ["retry", "release", "replan"] {
        assert_contains(&rig.fail(&format!("resolve {decision} {key}")).await, &["it may have happened"]);
    }
    assert_eq!(rig.ask("replay --yes").await["progress"]["verdicts"]["mail"], json!({ "in_doubt": 1 }));
    assert_contains(&rig.fail(&format!("resolve redo {key}")).await, &["add --yes"]);
    rig.succeed(&format!("resolve mark-done {key} --note found")).await;
    assert_eq!((rig.states("mail").await, rig.subjects().await.len()), (vec!["evt_1|done|ada: found".to_owned()], 1));

    rig.succeed(&format!("resolve redo {key} --yes --note lost")).await;
    rig.settle(&["mail"]).await;
    let mails = rig.mailpit.messages().await.unwrap();
    assert!(mails.len() == 2 && mails[0].message_id != mails[1].message_id, "a deliberate repeat has a key of its own");
    assert_contains(
        &rig.succeed("explain evt_1").await,
        &["attempt 1", "ada: found", "ada: lost", "redone", "attempt 2"],
    );
}

#[tokio::test]
async fn held_and_dead_actions_are_released_retried_and_dismissed() {
    let rig = Rig::new(&[&admin(), BILLING, ACCESS, CONTACTS, MAIL]).await;
    rig.sql("alter table @contacts.records add constraint picky check (false)").await;
    let all = rig.serve("all").await;
    for number in 1..=3 {
        let mut old = invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        old["created"] = json!(now() - 7 * 86_400);
        all.deliver(old).await;
    }
    let update = |id, status| subscription(id, "updated", 100, "cus_1/sub", status);
    rig.in_turn(
        &all,
        "access",
        &[&update("evt_4", "unpaid"), &update("evt_5", "active"), &customer("evt_6", 1, "cus_1", "a")],
    )
    .await;
    rig.settle(&["contacts", "mail"]).await;

    let first = rig.sql("select effect_key from @mail.actions order by created_at").await.remove(0);
    rig.succeed(&format!("resolve dismiss {first}")).await;
    assert_contains(&rig.succeed("resolve release --state held --yes").await, &["3 changed"]);
    rig.sql("alter table @contacts.records drop constraint picky").await;
    rig.succeed("resolve retry --effect contacts --yes").await;
    rig.settle(&["access", "contacts", "mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_2", "Receipt in_3"]);
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["1"]);
    rig.succeed("status --check").await;
}

#[tokio::test]
async fn quarantine_shows_the_differences_and_keeps_the_first_or_accepts_the_second() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let (first, mut second, mut third) = (invoice_paid("evt_1", "in_1"), json!(null), json!(null));
    for (version, invoice) in [(&mut second, "in_2"), (&mut third, "in_3")] {
        *version = first.clone();
        version["data"]["object"]["id"] = json!(invoice);
    }
    rig.in_turn(&all, "mail", &[&first, &second, &third]).await;
    rig.settle(&["inbox"]).await;
    let entries = rig.ask("quarantine").await;
    let [third_id, second_id] = [0, 1].map(|index| entries["items"][index]["id"].as_str().unwrap());
    assert_eq!(
        rig.ask(&format!("quarantine {second_id}")).await,
        json!([{ "path": "body.data.object.id", "first": "\"in_1\"", "second": "\"in_2\"" }])
    );

    rig.succeed(&format!("quarantine {third_id} --keep")).await;
    rig.succeed(&format!("quarantine {second_id} --accept --note corrected")).await;
    rig.in_turn(&all, "mail", &[&second]).await;
    rig.settle(&["inbox"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"], "accepting corrects only work that waits");
    assert_eq!(
        (rig.ask("quarantine").await["items"].clone(), rig.ask("explain evt_1").await["events"][0]["warnings"].clone()),
        (json!([]), json!([]))
    );
}

#[tokio::test]
async fn case_52_waiting_mails_get_the_corrected_text() {
    let (admin, wrong) = (admin(), MAIL.replace("Receipt ", "Wrong "));
    let rig = Rig::new(&[&admin, BILLING, &wrong]).await;
    let all = rig.serve("all").await;
    let deliver = async |numbers: std::ops::Range<u32>| {
        use futures_util::StreamExt;
        let event = |number| invoice_paid(&format!("evt_{number}"), &format!("in_{number}"));
        futures_util::stream::iter(numbers).for_each_concurrent(20, |number| all.deliver(event(number))).await;
    };
    deliver(0..500).await;
    rig.settle(&["mail"]).await;
    rig.succeed("pause mail --note template").await;
    deliver(500..1000).await;
    rig.await_sql("select count(*) from @mail.actions where state = 'pending'", &["500"]).await;
    rig.settle(&["inbox"]).await;
    assert_contains(&rig.succeed("status").await, &["by the operator: ada: template"]);

    let revision = rig.ask("actions --state done --limit 1").await["items"][0]["revision"].as_str().unwrap().to_owned();
    for state in ["done", "pending"] {
        assert_eq!(
            rig.ask(&format!("actions --revision {revision} --state {state} --limit 500")).await["items"]
                .as_array()
                .unwrap()
                .len(),
            500
        );
    }
    all.stop().await;
    rig.migrate(&[&admin, BILLING, MAIL]).await;
    let _all = rig.serve("all").await;
    rig.succeed(&format!("resolve replan --revision {revision} --state pending --yes")).await;
    assert_eq!(rig.subjects().await.len(), 500, "it is still paused");
    rig.succeed("resume mail").await;
    rig.settle(&["mail"]).await;

    let mut expected = Vec::from_iter(
        (0..1000).map(|number| format!("{} in_{number}", if number < 500 { "Wrong" } else { "Receipt" })),
    );
    expected.sort();
    assert_eq!(rig.subjects().await, expected);
}

#[tokio::test]
async fn a_paused_transactional_effect_writes_nothing_until_it_is_resumed() {
    let rig = Rig::new(&[&admin(), BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause contacts").await;
    all.deliver(customer("evt_1", 1, "cus_1", "a")).await;
    testkit::until(
        async || all.monitor("metrics").await.1,
        |metrics| metrics.contains(r#"hooklatch_actions{effect="contacts",state="pending"} 1"#),
    )
    .await;
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["0"]);
    rig.succeed("resume contacts").await;
    rig.await_sql("select count(*) from @contacts.records", &["1"]).await;
}

#[tokio::test]
async fn case_55_a_terminal_action_that_was_dismissed_leaves_no_trace() {
    let receiver = testkit::StandIn::accepting().await;
    let order = "resource = 'event.object_id'\nterminal_types = ['customer.deleted']";
    let rig = Rig::new(&[&admin(), BILLING, &forward(&receiver.url, "deduplicates = false"), order]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause app").await;
    all.deliver(event("deleted", "customer.deleted", 100, json!({ "id": "cus_1" }))).await;
    rig.await_sql("select state from @app.actions", &["pending"]).await;
    rig.succeed("resolve dismiss --effect app --state pending --yes").await;
    rig.succeed("resume app").await;
    rig.in_turn(&all, "app", &[&customer("newer", 200, "cus_1", "a@example.com")]).await;
    assert_eq!(Vec::from_iter(receiver.requests().iter().map(|request| request.json()["id"].take())), ["newer"]);
}

#[tokio::test]
async fn case_61_two_people_who_confirm_a_redo_and_a_request_that_is_sent_again_cause_one_repeat() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    rig.settle(&["inbox"]).await;
    let seen = rig.ask("actions --state done").await["items"][0].take();
    let key = seen["key"].as_str().unwrap();
    let redo = async |id: u8, versions| {
        let id = format!("00000000-0000-4000-8000-00000000000{id}");
        let request = json!({ "id": id, "effect": "mail", "keys": [key], "versions": versions, "decision": "redo", "note": "lost" });
        let request = all.admin("POST", "/v1/actions/resolve").bearer_auth("operator-token").json(&request);
        request.send().await.unwrap().json::<serde_json::Value>().await.unwrap()
    };
    let versions = json!({ key: seen["version"] });
    let answers = <[_; 2]>::from(tokio::join!(redo(1, &versions), redo(2, &versions)));
    let winner = answers.iter().position(|answer| answer["changed"] == json!([key])).unwrap();
    assert_contains(&answers[1 - winner]["refused"].to_string(), &["it has changed since you looked"]);
    rig.await_sql("select state, redone from @mail.actions", &["done|1"]).await;

    assert_eq!(redo(winner as u8 + 1, &versions).await, answers[winner], "the same request gets the same answer");
    assert_contains(&redo(3, &json!({})).await["refused"].to_string(), &["must give the action's `version`"]);
    let stale = format!("resolve redo {key} --yes --if-version {}", seen["version"]);
    assert_contains(&rig.fail(&stale).await, &["it has changed since you looked"]);
    rig.settle(&["mail"]).await;
    assert_eq!(
        (rig.subjects().await.len(), rig.sql("select count(*) from @mail.decisions").await),
        (2, vec!["1".into()])
    );

    // A person who has seen the repeat can ask for another.
    rig.succeed(&format!("resolve redo {key} --yes")).await;
    testkit::eventually(3, async || rig.subjects().await.len()).await;
}
