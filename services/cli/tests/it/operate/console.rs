use serde_json::json;

use super::{admin, with_unknown_mail};
use crate::{
    rig::{browser::Browser, stripe::*, *},
    workflows,
};

#[tokio::test]
#[ignore = "it needs Chromium, so `make test-all` runs it"]
async fn an_operator_signs_in_finds_an_event_resolves_a_mail_and_runs_a_replay() {
    const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(1)</script>";
    let settings = admin();
    let rig = Rig::new(&[&settings, BILLING, MAIL]).await;
    let (all, _smtp) = with_unknown_mail(&rig, &invoice_paid("evt_1", "in_1")).await;
    rig.in_turn(&all, "mail", &[&customer("evt_2", 1, MARKUP, "a@example.com")]).await;
    all.stop().await;
    rig.migrate(&[&settings, BILLING, MAIL, CONTACTS]).await;
    let all = rig.serve("all").await;

    let browser = Browser::start(rig.folder.path()).await;
    browser.call("/url", json!({ "url": format!("http://{}/", all.address("admin")) })).await.unwrap();
    browser.submit("token", "operator-token").await;
    browser.shows("Duplicates stopped").await;

    browser.click("Events").await;
    browser.shows(MARKUP).await;
    browser.submit("id", "in_1").await;
    testkit::eventually(json!(1), async || browser.evaluate("document.querySelectorAll('tbody tr').length").await)
        .await;
    browser.click("evt_1").await;
    browser.shows("was sent, but not confirmed").await;

    browser.click("Needs attention").await;
    browser.shows("These wait for a person").await;
    browser.click("Mark done").await;
    browser.submit("note", "It is in the mailbox").await;
    browser.shows("No action is waiting here").await;
    assert_eq!(rig.states("mail").await, ["evt_1|done|ada: It is in the mailbox"]);

    browser
        .call("/url", json!({ "url": format!("http://{}/#/replays?effect=contacts", all.address("admin")) }))
        .await
        .unwrap();
    browser.shows("New replay").await;
    browser.submit("since", "1h").await;
    browser.click("Run this replay").await;
    browser.shows("Actions that will fire: 1").await;
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["0"]);
    browser.submit("note", "backfill").await;
    browser.shows("What happened").await;
    rig.await_sql("select match_value from @contacts.records", &[MARKUP]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);

    browser.click("Reconcile").await;
    browser.click("Compare").await;
    browser.shows("No difference was found").await;

    // The only error is the 401 from before signing in.
    let errors = browser.call("/se/log", json!({ "type": "browser" })).await.unwrap();
    assert!(
        errors.as_array().unwrap().iter().all(|error| error["message"].as_str().unwrap().contains("401")),
        "{errors:#}"
    );
}

#[tokio::test]
#[ignore = "it needs Chromium, so `make test-all` runs it"]
async fn an_event_shows_its_whole_workflow() {
    let (_api, billing) = workflows::customers().await;
    let rig = Rig::new(&[&admin(), &billing, ACCESS, CONTACTS, MAIL, workflows::WELCOME]).await;
    let all = rig.serve("all").await;
    all.deliver(workflows::subscribed("cus_1")).await;
    rig.await_sql("select count(*) from @inbox.events union all select count(*) from @mail.actions", &["2", "1"]).await;

    let browser = Browser::start(rig.folder.path()).await;
    browser.call("/url", json!({ "url": format!("http://{}/", all.address("admin")) })).await.unwrap();
    browser.submit("token", "viewer-token").await;
    browser.click("Events").await;
    browser.click("evt_sub_cus_1").await;
    browser.shows("waiting for contact, until").await;
    browser.click("access.granted").await;
    browser.shows("fct_").await;
    browser.shows("customer.subscription.created").await;
}
