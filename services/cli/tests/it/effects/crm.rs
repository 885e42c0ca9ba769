use serde_json::{Value, json};

use super::apis::{self, Api, Fault, contacts};
use crate::rig::{stripe::*, *};

async fn both() -> [(&'static str, Api); 2] {
    [("hubspot", Api::start(apis::hubspot).await), ("salesforce", Api::start(apis::salesforce).await)]
}

fn update(id: &str, time: i64, object: Value) -> Value {
    event(id, "customer.updated", time, object)
}

#[tokio::test]
async fn case_36_a_lost_reply_leaves_one_record() {
    for (destination, api) in both().await {
        let rig = Rig::new(&[BILLING, &contacts(destination, &api, "timeout = '1s'\nsettle_time = '1ms'")]).await;
        api.fail(Fault::LoseReply);
        rig.in_turn(&rig.serve("all").await, "contacts", &[&customer("evt_1", 100, "cus_1", "a@example.com")]).await;

        assert_eq!(api.records(), [r#"cus_1 {"email":"a@example.com"}"#]);
        assert_eq!(
            rig.sql("select state, attempts > 1, destination_id from @contacts.actions").await,
            ["done|t|record-cus_1"]
        );
        assert!(!api.server.requests().iter().any(|request| request.line.contains("search")));
    }
}

#[tokio::test]
async fn case_37_an_older_event_sets_only_the_field_that_the_newer_left_alone() {
    let newer = update("evt_2", 200, json!({ "id": "cus_1", "email": "new@example.com" }));
    let older = update("evt_1", 100, json!({ "id": "cus_1", "email": "old@example.com", "name": "Ada" }));
    for (destination, api) in both().await {
        let rig = Rig::new(&[BILLING, &contacts(destination, &api, "")]).await;
        rig.in_turn(&rig.serve("all").await, "contacts", &[&newer, &older]).await;
        assert_eq!(api.records(), [r#"cus_1 {"email":"new@example.com","name":"Ada"}"#]);
    }
}

#[tokio::test]
async fn case_37_by_email_hubspot_gets_every_field_each_time() {
    let api = Api::start(apis::hubspot).await;
    let by_email = contacts("hubspot", &api, "")
        .replace("match.stripe_id = \"body.data.object.id", "match.email = \"body.data.object.email");
    let rig = Rig::new(&[
        BILLING,
        &by_email.replace("fields.email = \"body.data.object.email", "fields.phone = \"body.data.object.phone"),
    ])
    .await;
    let newer = update("evt_2", 200, json!({ "email": "A@example.com", "phone": 2 }));
    let older = update("evt_1", 100, json!({ "email": "a@example.com", "phone": 1, "name": "Ada" }));
    let cleared = update("evt_3", 300, json!({ "email": "a@example.com", "name": null }));
    let all = rig.serve("all").await;
    rig.in_turn(&all, "contacts", &[&newer, &older]).await;
    assert_eq!(api.records(), [r#"a@example.com {"name":"Ada","phone":"2"}"#]);
    rig.in_turn(&all, "contacts", &[&cleared]).await;
    assert_eq!(api.records(), [r#"a@example.com {"name":"","phone":"2"}"#]);
}

#[tokio::test]
async fn by_email_a_kept_field_that_no_rule_maps_any_more_is_not_sent() {
    let api = Api::start(apis::hubspot).await;
    let mistaken = contacts("hubspot", &api, "").replace("match.stripe_id", "match.email");
    let rig = Rig::new(&[BILLING, &mistaken]).await;
    let all = rig.serve("all").await;
    let event = |id, time| update(id, time, json!({ "id": "a@example.com", "email": "invalid", "name": "Ada" }));
    rig.in_turn(&all, "contacts", &[&event("evt_1", 100)]).await;
    assert_contains(&rig.states("contacts").await[0], &["dead"]);
    all.stop().await;

    rig.migrate(&[BILLING, &mistaken.replace("fields.email", "# fields.email")]).await;
    rig.in_turn(&rig.serve("all").await, "contacts", &[&event("evt_2", 200)]).await;
    assert_eq!(api.records(), [r#"a@example.com {"name":"Ada"}"#]);
}

#[tokio::test]
async fn by_email_a_value_that_could_not_be_read_back_blocks_nothing() {
    let api = Api::start(apis::hubspot).await;
    let rig = Rig::new(&[BILLING, &contacts("hubspot", &api, "").replace("match.stripe_id", "match.email")]).await;
    let event = |time, name| update(&format!("evt_{time}"), time, json!({ "id": "a@example.com", "name": name }));
    let all = rig.serve("all").await;
    // Stored, the keys are sorted, and as the first this one is special.
    all.deliver(
        event(100, "NAME").to_string().replace(r#""NAME""#, r#"{"a": 1, "$serde_json::private::RawValue": "x"}"#),
    )
    .await;
    rig.in_turn(&all, "contacts", &[&event(200, "Ada")]).await;
    assert_contains(&rig.states("contacts").await[0], &["evt_100|dead", "read back"]);
    assert_eq!(api.records(), [r#"a@example.com {"name":"Ada"}"#]);
}

#[tokio::test]
async fn case_47_a_write_that_lands_late_is_written_over() {
    let (api, gate) = (Api::start(apis::hubspot).await, Gate::default());
    let rig = Rig::new(&[BILLING, &contacts("hubspot", &api, "timeout = '2s'\nsettle_time = '1h'")]).await;
    let all = rig.serve("all").await;
    api.fail(Fault::Delay(gate.clone()));
    all.deliver(customer("evt_1", 100, "cus_1", "old@example.com")).await;
    api.server.wait_for(1).await;
    all.deliver(customer("evt_2", 200, "cus_1", "new@example.com")).await;

    let (old, new) = ([r#"cus_1 {"email":"old@example.com"}"#], [r#"cus_1 {"email":"new@example.com"}"#]);
    testkit::eventually(new, async || api.records()).await;
    let first_ended = "select count(*) from @contacts.attempts where outcome = 'unknown'";
    assert_eq!(rig.sql(first_ended).await, ["1"], "one write in flight for a record");
    gate.open();
    testkit::eventually(old, async || api.records()).await;

    rig.await_sql("select due_at > now() + interval '59m' from @contacts.actions where reason like 'written%'", &["t"])
        .await;
    rig.let_pass("61 minutes", &["contacts"]).await;
    rig.settle(&["contacts"]).await;
    assert_eq!(api.records(), new);
}

/// Has the events wait, so that they go in one call. Gives each one's state.
async fn one_batch(rig: &Rig, emails: &[&str]) -> Vec<String> {
    let ingress = rig.serve("ingress").await;
    for (number, email) in emails.iter().enumerate() {
        ingress.deliver(customer(&format!("evt_{number}"), 100, &format!("cus_{number}"), email)).await;
    }
    let _contacts = rig.serve("effect contacts").await;
    rig.settle(&["contacts"]).await;
    rig.sql("select state, attempts from @contacts.actions join @contacts.receipts using (event_key) order by event_id")
        .await
}

#[tokio::test]
async fn hubspot_settles_each_row_alone_and_waits_out_its_limits() {
    let api = Api::start(apis::hubspot).await;
    let rig = Rig::new(&[BILLING, &contacts("hubspot", &api, "")]).await;
    api.fail(Fault::Answer(429, json!({ "policyName": "TEN_SECONDLY_ROLLING" })));
    api.fail(Fault::Answer(477, json!({})));
    let states = one_batch(&rig, &["a", "invalid", "b", "poison", "taken", "c"]).await;
    assert_eq!(states, ["done|1", "dead|1", "done|1", "dead|1", "dead|4", "done|1"]);
    assert_eq!(api.records().len(), 3);
    assert!(api.server.requests().iter().any(|request| request.json()["inputs"].as_array().unwrap().len() > 1));
    assert_contains(&rig.states("contacts").await.join("\n"), &["Existing ID: 7", "c-1"]);
}

#[tokio::test]
async fn salesforce_settles_each_row_alone_and_signs_in_again() {
    let api = Api::start(apis::salesforce).await;
    let rig = Rig::new(&[BILLING, &contacts("salesforce", &api, "")]).await;
    assert_eq!(one_batch(&rig, &["a", "invalid", "locked"]).await, ["done|1", "dead|1", "done|2"]);

    let all = rig.serve("all").await;
    api.fail(Fault::Answer(403, json!([{ "errorCode": "REQUEST_LIMIT_EXCEEDED" }])));
    rig.in_turn(&all, "contacts", &[&customer("evt_3", 100, "cus_3", "b")]).await;
    api.state.lock().unwrap().token += 1;
    rig.in_turn(&all, "contacts", &[&customer("evt_4", 100, "cus_4", "c")]).await;
    assert_eq!(rig.sql("select count(*) from @contacts.actions where state = 'done' and attempts = 1").await, ["3"]);
    assert_eq!(api.server.requests().iter().filter(|request| request.line.contains("oauth2")).count(), 3);
    assert_contains(&all.daemon.log(), &["quota is used up"]);
}
