use futures_util::{StreamExt, stream};
use serde_json::json;

use super::admin;
use crate::rig::{stripe::*, *};

#[tokio::test]
async fn case_14_and_45_a_corrected_rule_is_replayed_once_even_through_a_rewind() {
    let admin = admin();
    let rig = Rig::new(&[&admin, BILLING, &MAIL.replace("customer_email", "mail_address")]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1"), &invoice_paid("evt_2", "in_2")]).await;
    rig.settle(&["inbox"]).await;
    rig.succeed("resolve assign --state dead --yes --owner grace --note typo").await;
    assert_contains(&rig.succeed("actions --owner grace").await, &["evt_1", "mail_address"]);
    assert_eq!(
        rig.ask("replay --event evt_1 --dry-run").await["progress"]["verdicts"]["mail"],
        json!({ "blocked": 1 })
    );
    all.stop().await;

    rig.migrate(&[&admin, BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let preview = rig.fail("replay --event evt_1").await;
    assert_contains(&preview, &["Preview, which changed nothing", "added", "closed", "add --yes"]);
    assert_eq!(rig.sql("select state from @mail.actions").await, ["dead"; 2]);

    rig.succeed("replay --event evt_1 --yes --note fixed").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(
        rig.sql("select state, owner from @mail.actions order by 1").await,
        ["dead|grace", "done|", "withdrawn|grace"]
    );
    assert_contains(&rig.succeed("explain evt_1").await, &["ada: typo", "planned its event again"]);
    all.stop().await;

    // If the replay ran again, the new version would send a second mail.
    rig.migrate(&[&admin, BILLING, MAIL, "version = 2"]).await;
    rig.rewind(&["inbox", "effect-mail"]).await;
    let _all = rig.serve("all").await;
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
    assert_eq!(rig.sql("select count(*) from @inbox.deliveries").await, ["2"]);
}

#[tokio::test]
async fn case_19_a_replay_fills_a_gap_and_closes_it() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let services = [rig.serve("ingress").await, rig.serve("inbox").await, rig.serve("admin").await];
    for (event, invoice) in [("evt_1", "in_1"), ("evt_2", "in_2"), ("evt_3", "in_1")] {
        services[0].deliver(invoice_paid(event, invoice)).await;
    }
    rig.settle(&["inbox"]).await;
    rig.broker.expire(rig.stream().inspect().await.unwrap().partitions.len()).await;
    let _mail = rig.serve("effect mail").await;
    let status = testkit::until(async || rig.succeed("status").await, |status| status.contains("gap (expired")).await;
    assert_contains(&rig.succeed("explain evt_1").await, &["during a gap"]);

    // The very command that `status` suggests.
    let command = status.split("`hooklatch ").nth(1).unwrap().split('`').next().unwrap();
    assert_eq!(rig.ask(&format!("{command} --dry-run")).await["progress"]["verdicts"]["mail"], json!({ "added": 2 }));
    rig.succeed(&format!("{command} --yes")).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
    rig.succeed("status --check").await;
}

#[tokio::test]
async fn replaying_everything_twice_at_once_causes_nothing_new() {
    let rig = Rig::new(&[&admin(), BILLING, ACCESS, CONTACTS, MAIL]).await;
    let (all, _mail, _contacts) =
        (rig.serve("all").await, rig.serve("effect mail").await, rig.serve("effect contacts").await);
    let events = (0..90).flat_map(|number| {
        let (id, name) = (|kind| format!("evt_{kind}{number}"), format!("cus_{}/sub", number % 9));
        [
            invoice_paid(&id("i"), &format!("in_{}", number / 3)),
            customer(&id("c"), number, &name, "a"),
            subscription(&id("s"), "updated", number, &name, "active"),
        ]
    });
    stream::iter(events).for_each_concurrent(10, |event| all.deliver(event)).await;
    rig.settle(&["inbox", "access", "contacts", "mail"]).await;
    let everything = "select count(*), max(xmin::text::bigint) from (select xmin from @mail.history union all select xmin from @access.history
        union all select xmin from @access.grants union all select xmin from @contacts.history union all select xmin from @contacts.records) rows";
    let before = rig.sql(everything).await;

    let (one, other) = tokio::join!(rig.ask("replay --yes"), rig.ask("replay --yes"));
    for progress in [&one["progress"], &other["progress"]] {
        assert_eq!((&progress["handled"], &progress["verdicts"]["mail"]), (&json!(270), &json!({ "finished": 30 })));
    }
    assert_eq!((rig.sql(everything).await, rig.subjects().await.len()), (before, 30));
}

#[tokio::test]
async fn a_replay_is_paced_survives_a_restart_and_can_be_cancelled() {
    let settings = admin();
    let rig = Rig::new(&[&settings, BILLING]).await;
    let (ingress, _inbox) = (rig.serve("ingress").await, rig.serve("inbox").await);
    let event = |number| customer(&format!("evt_{number}"), 1, &format!("cus_{number}"), "a");
    stream::iter(0..450).for_each_concurrent(20, |number| ingress.deliver(event(number))).await;
    rig.settle(&["inbox"]).await;
    rig.migrate(&[&settings, BILLING, CONTACTS]).await;

    // With the effect not running, neither gets past its first page.
    let admin = rig.serve("admin").await;
    let mut ids = Vec::new();
    for effects in [json!(["contacts"]), json!([])] {
        let request = admin
            .admin("POST", "/v1/replays")
            .bearer_auth("operator-token")
            .json(&json!({ "effects": effects, "note": "backfill" }));
        ids.push(
            request.send().await.unwrap().json::<serde_json::Value>().await.unwrap()["id"].as_str().unwrap().to_owned(),
        );
    }
    rig.await_sql("select count(*) from @inbox.replays where progress -> 'place' ->> 'page' is not null", &["2"]).await;
    rig.succeed(&format!("replays --cancel {}", ids[1])).await;
    admin.kill();
    let _contacts = rig.serve("effect contacts").await;
    rig.settle(&["contacts"]).await;
    let pages = "select count(*), count(skipped) from @contacts.replay_receipts group by replay_id order by replay_id";
    assert_eq!(rig.sql(pages).await, ["200|0", "200|200"], "only a replay that names a late effect gives it the past");

    let _admin = rig.serve("admin").await;
    rig.await_sql("select state, progress ->> 'handled' from @inbox.replays order by id", &["done|450", "cancelled|0"])
        .await;
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["450"]);
}

#[tokio::test]
async fn a_live_action_goes_before_those_of_a_replay() {
    let (settings, receiver) = (admin(), testkit::StandIn::accepting().await);
    let rig = Rig::new(&[&settings, BILLING]).await;
    let all = rig.serve("all").await;
    let event = |id: &str| customer(id, 1, id, "a");
    rig.in_turn(&all, "inbox", &[&event("old_1"), &event("old_2")]).await;
    all.stop().await;
    rig.migrate(&[&settings, BILLING, &forward(&receiver.url, "deduplicates = false\nconcurrency = 1")]).await;

    let all = rig.serve("all").await;
    rig.succeed("pause app").await;
    rig.succeed("replay --effect app --yes").await;
    all.deliver(customer("live", now() + 1, "live", "a")).await;
    rig.await_sql("select count(*) from @app.actions where state = 'pending'", &["3"]).await;
    rig.succeed("resume app").await;
    let requests = testkit::until(async || receiver.requests(), |requests| requests.len() == 3).await;
    assert_eq!(requests[0].json()["id"], "live");
}

/// Runs the commands under another configuration.
async fn under(rig: &Rig, mail: &str, commands: &[&str]) {
    rig.migrate(&[&admin(), BILLING, mail]).await;
    let all = rig.serve("all").await;
    for line in commands {
        rig.succeed(line).await;
    }
    rig.settle(&["inbox"]).await;
    all.stop().await;
}

#[tokio::test]
async fn a_replay_under_a_wrong_rule_loses_nothing_and_slanders_nothing() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_sent", "in_1")]).await;
    rig.succeed("pause mail").await;
    all.deliver(invoice_paid("evt_waits", "in_2")).await;
    rig.await_sql("select count(*) from @mail.actions, @inbox.events", &["4"]).await;
    all.stop().await;

    under(&rig, &MAIL.replace("Receipt {{ body.data", "Receipt {{ body.dta"), &["replay --yes"]).await;
    assert_eq!(rig.states("mail").await, ["evt_sent|done|", "evt_waits|pending|"]);
    under(&rig, &format!("{MAIL}when = 'false'"), &["replay --yes"]).await;
    assert_contains(&rig.states("mail").await[1], &["withdrawn|withdrawn"]);
    under(&rig, MAIL, &["replay --yes", "resume mail"]).await;
    let _all = rig.serve("all").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
}

#[tokio::test]
async fn a_decision_holds_and_touches_only_its_own_action() {
    let broken = MAIL.replace("Receipt {{ body.data", "Receipt {{ body.dta");
    let rig = Rig::new(&[&admin(), BILLING, &broken]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    rig.settle(&["inbox"]).await;
    let letter = rig.action("--state dead").await;
    rig.fail(&format!("resolve dismiss {letter} --state held")).await;
    rig.succeed(&format!("resolve mark-done {letter}")).await;
    all.stop().await;

    under(&rig, MAIL, &["replay --yes"]).await;
    assert_eq!(rig.sql("select count(*) from @mail.actions").await, ["1"]);
    let second = MAIL[MAIL.find("[[").unwrap()..].replace("receipt", "other").replace("Receipt", "Other");
    under(&rig, &format!("{MAIL}{second}"), &[&format!("resolve redo {letter} --yes")]).await;
    let _all = rig.serve("all").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);
}

#[tokio::test]
async fn past_the_history_a_replay_touches_only_unfinished_work() {
    let broken = MAIL.replace("Receipt {{ body.data", "Receipt {{ body.dta");
    let (settings, receiver) = (admin(), testkit::StandIn::accepting().await);
    let app = forward(&receiver.url, "deduplicates = false");
    let rig = Rig::new(&[&settings, BILLING, &broken, &app]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle(&["inbox", "mail", "app"]).await;
    all.stop().await;

    // As pruning leaves it after 121 days, with the payload kept for an open quarantine entry.
    let mut connection = rig.connect().await;
    let stored: Vec<u8> =
        sqlx::query_scalar("select bundle from hooklatch_inbox.payloads").fetch_one(&mut connection).await.unwrap();
    let mut old = envelope::Envelope::open(envelope::Bundle::open(stored.into()).unwrap().remove(0)).unwrap();
    old.received_at -= 121 * 86_400 * 1_000_000_000;
    let age = sqlx::query("update hooklatch_inbox.payloads set bundle = $1")
        .bind(envelope::Bundle::seal(vec![envelope::Message::encode_to_vec(&old).into()]));
    age.execute(&mut connection).await.unwrap();
    rig.wipe("app").await;

    rig.migrate(&[&settings, BILLING, &broken, &app]).await;
    let all = rig.serve("all").await;
    assert_eq!(rig.ask("replay --yes").await["progress"]["verdicts"]["app"], json!({ "skipped": 1 }));
    all.stop().await;

    rig.sql("delete from @inbox.keys; delete from @inbox.event_history; delete from @inbox.payloads").await;
    rig.migrate(&[&settings, BILLING, MAIL, &app]).await;
    let _all = rig.serve("all").await;
    rig.succeed("resolve replan --effect mail --yes").await;
    rig.settle(&["mail"]).await;
    assert_eq!((rig.subjects().await, receiver.requests().len()), (vec!["Receipt in_1".into()], 1));
    assert_contains(&rig.fail("resolve redo --effect mail --state done --yes").await, &["has expired", "0 changed"]);
}

#[tokio::test]
async fn a_withdrawn_action_leaves_its_key_to_a_later_event_even_once_it_is_pruned() {
    for (period, left) in [("1 day", "2"), ("128 days", "0")] {
        let rig = Rig::new(&[&admin(), BILLING, &MAIL.replace("invoice.paid", "invoice.finalized")]).await;
        let all = rig.serve("all").await;
        rig.succeed("pause mail").await;
        for invoice in ["in_1", "in_2", "in_imported"] {
            let mut finalized = invoice_paid(&format!("early_{invoice}"), invoice);
            finalized["type"] = json!("invoice.finalized");
            all.deliver(finalized).await;
        }
        rig.await_sql("select count(*) from @mail.actions, @inbox.events", &["9"]).await;
        all.stop().await;
        std::fs::write(rig.folder.path().join("sent.csv"), "invoice\nin_imported\n").unwrap();
        let import = "import sent.csv --effect mail --rule receipt --column invoice";
        under(&rig, MAIL, &["replay --yes", import, "resume mail"]).await;

        rig.let_pass(period, &["mail"]).await;
        let all = rig.serve("all").await;
        rig.await_sql("select count(*) from @mail.actions where state = 'withdrawn'", &[left]).await;
        let paid = [("evt_1", "in_1"), ("evt_2", "in_2"), ("evt_3", "in_1"), ("evt_4", "in_imported")]
            .map(|(id, invoice)| invoice_paid(id, invoice));
        rig.in_turn(&all, "mail", &paid.each_ref()).await;
        assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"], "after {period}");
    }
}

#[tokio::test]
async fn a_replay_for_an_effect_that_admin_does_not_know_reaches_no_other() {
    let settings = admin();
    let rig = Rig::new(&[&settings, BILLING, MAIL, CONTACTS]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle(&["inbox", "mail"]).await;
    rig.succeed("replay --effect contacts --yes").await;
    all.stop().await;

    // As a replica with an older configuration finds a replay that has only just been made.
    rig.sql("update @inbox.replays set state = 'running', progress = progress #- '{place,after}'").await;
    rig.configure(&[&settings, BILLING, MAIL]);
    let (_admin, _mail) = (rig.serve("admin").await, rig.serve("effect mail").await);
    let waiting = "select distinct state, left(progress ->> 'waiting', 29) from @inbox.replays";
    rig.await_sql(waiting, &[r#"running|there is no effect "contacts""#]).await;
    assert_eq!(rig.sql("select count(*) from @mail.replay_receipts").await, ["0"]);
}

#[tokio::test]
async fn a_version_that_is_accepted_past_its_events_history_repeats_nothing() {
    let receiver = testkit::StandIn::accepting().await;
    let rig = Rig::new(&[&admin(), BILLING, &forward(&receiver.url, "deduplicates = false")]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "app", &[&invoice_paid("evt_1", "in_1"), &invoice_paid("evt_1", "in_2")]).await;
    rig.settle(&["inbox"]).await;

    // As pruning leaves it 121 days after the first version, which the open entry keeps in the inbox.
    rig.let_pass("121 days", &["inbox"]).await;
    rig.wipe("app").await;
    let entries = rig.ask("quarantine").await;
    rig.succeed(&format!("quarantine {} --accept", entries["items"][0]["id"].as_str().unwrap())).await;
    rig.await_sql("select skipped is not null from @app.replay_receipts", &["t"]).await;
    assert_eq!(receiver.requests().len(), 1);
}
