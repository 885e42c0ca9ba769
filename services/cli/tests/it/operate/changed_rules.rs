//! Replays and decisions after a rule has changed.

use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;
use testkit::StandIn;

use super::admin;
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn case_54_a_waiting_state_is_written_after_its_rules_version_is_raised() {
    let admin = admin();
    let rig = Rig::new(&[&admin, BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause contacts").await;
    all.deliver(customer("evt_1", 100, "cus_1", "a@example.com")).await;
    rig.await_sql("select state from @contacts.actions, @inbox.events", &["pending"]).await;
    all.stop().await;

    rig.migrate(&[&admin, BILLING, CONTACTS, "version = 2"]).await;
    let _all = rig.serve("all").await;
    rig.succeed("replay --yes").await;
    rig.succeed("resume contacts").await;
    rig.settle(&["contacts"]).await;
    assert_eq!(rig.sql("select fields ->> 'email' from @contacts.records").await, ["a@example.com"]);
    assert_eq!(
        rig.sql("select rule_version, state from @contacts.actions order by 1").await,
        ["1|withdrawn", "2|done"]
    );
    assert_eq!(rig.ask("actions --state all --reason withdrawn").await["items"][0]["state"], "withdrawn");
}

#[tokio::test]
async fn case_56_an_accepted_version_corrects_waiting_work_and_repeats_nothing() {
    let (admin, mail) =
        (admin(), MAIL.replace("Receipt {{ body.data.object.id }}", "Receipt {{ body.data.object.amount_paid }}"));
    let rig = Rig::new(&[&admin, BILLING, &mail]).await;
    let all = rig.serve("all").await;
    let [sent, waiting] = ["1", "2"].map(|number| invoice_paid(&format!("evt_{number}"), &format!("in_{number}")));
    rig.in_turn(&all, "mail", &[&sent]).await;
    all.stop().await;

    rig.migrate(&[&admin, BILLING, &mail, "version = 2"]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause mail").await;
    all.deliver(&waiting).await;
    rig.await_sql("select count(*) from @mail.actions, @inbox.events", &["4"]).await;
    for (mut event, amount) in [(sent, 1), (waiting, 2)] {
        event["data"]["object"]["amount_paid"] = json!(amount);
        all.deliver(event).await;
    }
    rig.settle(&["inbox"]).await;
    for entry in rig.ask("quarantine").await["items"].as_array().unwrap() {
        rig.succeed(&format!("quarantine {} --accept", entry["id"].as_str().unwrap())).await;
    }
    rig.await_sql("select count(*) from @mail.replay_receipts", &["2"]).await;
    rig.succeed("resume mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt 1500", "Receipt 2"]);
}

#[tokio::test]
async fn case_58_replanning_a_dead_action_does_not_repeat_its_pruned_sibling() {
    let (admin, receiver) = (admin(), StandIn::accepting().await);
    let app = forward(&receiver.url, "deduplicates = false");
    let second = "[[effects.app.rules]]\nname = 'second'\nsource = 'billing'\ntypes = ['*']\npath = '/{{ body.id }}'";
    let rig = Rig::new(&[&admin, BILLING, &app, &second.replace("body.id", "body.typo")]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "app", &[&invoice_paid("evt_1", "in_1")]).await;
    rig.settle(&["inbox"]).await;
    all.stop().await;

    rig.let_pass("128 days", &["inbox", "app"]).await;
    rig.migrate(&[&admin, BILLING, &app, second]).await;
    let _all = rig.serve("all").await;
    rig.await_sql("select state from @app.actions", &["dead"]).await;
    rig.succeed("resolve replan --effect app --yes").await;
    rig.succeed("replay --yes").await;
    rig.settle(&["app"]).await;
    assert_eq!(Vec::from_iter(receiver.requests().into_iter().map(|request| request.line)), ["POST /", "POST /evt_1"]);
}

/// A page ends at 200 events or 1 MiB, so the size of the events sets the size of the pages.
#[tokio::test]
async fn case_60_a_replay_gives_the_same_whatever_its_pages() {
    let mut results = Vec::new();
    for (padding, pages) in [(600_000, "21"), (145_000, "3"), (0, "1")] {
        let (admin, broken) = (admin(), CONTACTS.replace("body.data.object.id", "body.data.object.key"));
        let rig = Rig::new(&[&admin, BILLING, &broken]).await;
        let all = rig.serve("all").await;
        for number in 0..21 {
            // Some are planned and some are dead, and they come out of order.
            let (id, created) = (format!("cus_{}", number % 3), number * 8 % 21);
            let mut event = customer(&format!("evt_{number}"), created, &id, &format!("{created}@example.com"));
            event["padding"] = json!(Alphanumeric.sample_string(&mut rand::rng(), padding));
            event["data"]["object"]["key"] = if number % 4 == 0 { json!(id) } else { json!(null) };
            rig.in_turn(&all, "contacts", &[&event]).await;
        }
        rig.settle(&["inbox"]).await;
        all.stop().await;

        rig.migrate(&[&admin, BILLING, CONTACTS]).await;
        let _all = rig.serve("all").await;
        let preview = rig.ask("replay --dry-run").await["progress"]["verdicts"].take();
        assert_eq!(rig.ask("replay --yes").await["progress"]["verdicts"], preview);
        rig.settle(&["contacts"]).await;
        let claims = format!(
            "select count(distinct claimed_at) between {pages} and 21 from @contacts.replay_receipts where not is_preview"
        );
        assert_eq!(rig.sql(&claims).await, ["t"]);
        results.push((preview, rig.sql("select fields ->> 'email' from @contacts.records order by match_value").await));
    }
    assert_eq!(results[0].1, ["18@example.com", "20@example.com", "19@example.com"]);
    assert!(results.iter().all(|result| *result == results[0]), "{results:#?}");
}
