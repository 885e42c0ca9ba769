use serde_json::{Value, json};

use super::{Stripe, subscription_object};
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

fn differences(report: &Value) -> Vec<String> {
    let line = |one: &Value| ["kind", "id", "effect"].map(|name| one[name].as_str().unwrap_or("-")).join(" ");
    let mut lines = Vec::from_iter(report["differences"].as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}

#[tokio::test]
async fn every_difference_is_listed_and_repair_mends_just_those() {
    let stripe = Stripe::start(None).await;
    let [sent, unseen, lost, mut dead] = ["sent", "unseen", "lost", "dead"].map(|id| invoice_paid(id, id));
    dead["data"]["object"]["customer_email"] = json!(null);
    stripe.has("/events", [&sent, &unseen, &lost, &dead].map(Value::clone));
    let theirs = [
        ("cus_1/same", "active"),
        ("cus_2/ended", "canceled"),
        ("cus_3/new", "active"),
        ("cus_4/long_gone", "canceled"),
    ];
    stripe.has("/subscriptions", theirs.map(|(ids, status)| subscription_object(ids, status)));

    let rig = Rig::new(&[&admin(), &stripe.source(""), ACCESS, MAIL]).await;
    let all = rig.serve("all").await;
    let active = ["cus_1/same", "cus_2/ended"].map(|ids| subscription(ids, "created", now() - 60, ids, "active"));
    rig.succeed("pause mail").await;
    all.deliver(&unseen).await;
    rig.await_sql("select count(*) from @mail.actions", &["1"]).await;
    // As after a gap.
    rig.wipe("mail").await;
    rig.succeed("resume mail").await;
    rig.in_turn(&all, "mail", &[&sent, &dead, &active[0], &active[1]]).await;
    rig.settle(&["inbox", "access"]).await;

    let (is_whole, report) = rig.report("reconcile --since 1h --until 0s").await;
    let expected = [
        "entitlement_differs cus_2/ended access",
        "entitlement_differs cus_3/new access",
        "never_arrived lost -",
        "never_seen unseen mail",
        "unfinished dead mail",
    ];
    assert_eq!((is_whole, differences(&report)), (false, expected.map(String::from).into()));
    assert_eq!(rig.subjects().await, ["Receipt sent"]);

    assert_contains(
        &rig.fail("reconcile --since 1h --until 0s --repair").await,
        &["2 backfills and 1 replays", "1 differences remain"],
    );
    rig.settle(&["inbox", "access", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt lost", "Receipt sent", "Receipt unseen"]);
    assert_eq!(
        rig.sql("select grant_id, status from @access.grants order by 1").await,
        ["cus_1/same|active", "cus_2/ended|canceled", "cus_3/new|active"]
    );
    rig.succeed("resolve dismiss --effect mail --yes").await;
    assert_contains(&rig.succeed("reconcile --since 1h --until 0s").await, &["None."]);
}

#[tokio::test]
async fn a_provider_that_refuses_is_reported_and_not_waited_for() {
    let stripe = Stripe::start(None).await;
    let rig = Rig::new(&[&admin(), &stripe.source("").replace("'sk'", "'revoked'")]).await;
    let _all = rig.serve("all").await;
    assert_contains(
        &rig.fail("reconcile").await,
        &["billing could not be listed to its end: the provider answers 401"],
    );
}

#[tokio::test]
async fn case_62_unfinished_actions_are_listed_for_their_events_time_after_a_replay() {
    let (stripe, admin) = (Stripe::start(None).await, admin());
    let [waiting, mut dead] = ["waiting", "dead"].map(|id| invoice_paid(id, id));
    dead["data"]["object"]["customer_email"] = json!(null);
    stripe.has("/events", [&waiting, &dead].map(Value::clone));
    let rig = Rig::new(&[&admin, &stripe.source(""), MAIL]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause mail").await;
    all.deliver(&waiting).await;
    all.deliver(&dead).await;
    rig.await_sql("select count(*) from @mail.actions, @inbox.events", &["4"]).await;
    all.stop().await;

    let until = jiff::Timestamp::now();
    rig.migrate(&[&admin, &stripe.source(""), MAIL, "version = 2"]).await;
    let _all = rig.serve("all").await;
    rig.succeed("replay --yes").await;
    let (_, report) = rig.report(&format!("reconcile --since 1h --until {until}")).await;
    assert_eq!(differences(&report), ["unfinished dead mail", "unfinished waiting mail"]);
}
