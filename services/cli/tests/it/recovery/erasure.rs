use envelope::{Bundle, Bytes, Envelope};
use futures_util::future::join_all;
use serde_json::json;
use sqlx::AssertSqlSafe;

use super::{Stripe, subscription_object};
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

/// The tables that hold the text anywhere, compressed envelopes included.
pub async fn tables_with(rig: &Rig, text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for table in rig
        .sql("select oid::regclass::text from pg_class where relkind in ('r', 'p') and not relispartition and relnamespace::regnamespace::text like 'hooklatch%' order by 1")
        .await
    {
        let mut has_it = !rig.sql(&format!("select 1 from {table} t where t::text like '%{text}%'")).await.is_empty();
        let stored = async |column| {
            let select = sqlx::query_scalar::<_, Vec<u8>>(AssertSqlSafe(format!("select {column} from {table}")));
            select.fetch_all(&mut rig.connect().await).await.unwrap().into_iter().map(Bytes::from)
        };
        let envelopes: Vec<_> = match table.rsplit('.').next() {
            Some("payloads") => stored("bundle").await.flat_map(|bundle| Bundle::open(bundle).unwrap()).collect(),
            Some("contents") => stored("envelope").await.collect(),
            _ => Vec::new(),
        };
        let body = |bytes| Envelope::open(bytes).unwrap().payload().unwrap();
        has_it |= envelopes.into_iter().any(|bytes| String::from_utf8_lossy(&body(bytes)).contains(text));
        found.extend(has_it.then_some(table));
    }
    found
}

#[tokio::test]
async fn case_53_an_erased_person_does_not_come_back_and_nothing_repeats() {
    let stripe = Stripe::start(None).await;
    let rig = Rig::new(&[&admin(), &stripe.source(""), ACCESS, CONTACTS, MAIL]).await;
    let all = rig.serve("all").await;
    let [paid, mut changed, mut dead, never_pushed] =
        [("evt_1", "in_1"), ("evt_1", "in_1"), ("evt_2", "in_2"), ("evt_3", "in_3")]
            .map(|(id, invoice)| invoice_paid(id, invoice));
    changed["data"]["object"]["amount_paid"] = json!(1);
    dead["data"]["object"]["customer_email"] = json!("buyer at nowhere");
    let profile = customer("evt_4", now(), "cus_1", "buyer@example.com");
    let (active, other) = (
        subscription("evt_5", "created", now(), "cus_1/sub", "active"),
        customer("evt_6", now(), "cus_2", "other@example.com"),
    );
    rig.in_turn(&all, "mail", &[&paid, &changed, &dead, &profile, &active, &other]).await;
    rig.settle(&["inbox", "access", "contacts"]).await;
    rig.succeed("replay --dry-run").await;

    let before = tables_with(&rig, "buyer").await;
    assert_contains(&before.join(" "), &["inbox.payloads", "contacts.records", "mail.contents"]);
    assert_eq!(rig.ask("erase --subject cus_1 --dry-run").await["events"], 4);
    assert_eq!(tables_with(&rig, "buyer").await, before);
    assert_contains(
        &rig.succeed("erase --subject cus_1 --yes").await,
        &["Erased 4 events", "mail: 1 actions reached", "stream's copies expire by"],
    );

    stripe.has(
        "/events",
        [paid.clone(), never_pushed, profile, customer("evt_7", now() - 60, "cus_1", "buyer@example.com")],
    );
    stripe.has("/subscriptions", [subscription_object("cus_1/sub", "active")]);
    rig.succeed("backfill --source billing --since 1h").await;
    rig.succeed("backfill --source billing --objects").await;
    all.deliver(&changed).await;
    rig.succeed("replay --yes").await;
    rig.settle(&["inbox", "access", "contacts", "mail"]).await;
    all.stop().await;
    rig.rewind(&["inbox", "effect-contacts"]).await;
    let all = rig.serve("all").await;
    rig.settle(&["inbox", "contacts"]).await;

    for text in ["buyer", "cus_1"] {
        assert_eq!(tables_with(&rig, text).await, [""; 0], "{text}");
    }
    assert_eq!(
        (rig.subjects().await, rig.sql("select match_value from @contacts.records").await),
        (vec!["Receipt in_1".into()], vec!["cus_2".into()])
    );
    rig.succeed("reconcile --since 1h --until 0s").await;

    // What they do from now on is new.
    rig.in_turn(&all, "contacts", &[&customer("evt_8", now() + 5, "cus_1", "back@example.com")]).await;
    assert_eq!(rig.sql("select count(*) from @contacts.records").await, ["2"]);
}

#[tokio::test]
async fn erasing_and_pruning_a_shared_row_touch_only_their_own_payloads() {
    let settings = admin();
    let rig = Rig::new(&[&settings, BILLING]).await;
    let event =
        |number, email| customer(&format!("evt_{number}"), 1, &format!("cus_{number}"), &format!("{email}{number}@"));
    let ingress = rig.serve("ingress").await;
    join_all((0..10).map(|number| ingress.deliver(event(number, "first")))).await;
    ingress.deliver(event(7, "changed")).await;
    let all = rig.serve("all").await;
    rig.settle(&["inbox"]).await;
    assert_eq!(rig.sql("select count(*) < 6 from @inbox.payloads").await, ["t"], "they share rows");

    rig.succeed("erase --subject cus_3 --yes").await;
    assert_eq!(tables_with(&rig, "first3@").await, [""; 0]);
    let progress = rig.ask("replay --yes").await["progress"].take();
    assert_eq!([&progress["expired"], &progress["handled"]], [1, 9]);
    all.stop().await;

    // The open quarantine entry keeps both of its versions, and no neighbour.
    rig.migrate(&[&settings, "retention.payloads = '1ms'", BILLING]).await;
    let _all = rig.serve("all").await;
    rig.await_sql("select sum(cardinality(deliveries)) from @inbox.payloads", &["2"]).await;
    for (text, tables) in [("first7@", 1), ("changed7@", 1), ("first6@", 0)] {
        assert_eq!(tables_with(&rig, text).await.len(), tables, "{text}");
    }
}

#[tokio::test]
async fn erasure_reaches_what_has_outlasted_its_events_and_holds_for_a_later_effect() {
    let (stripe, settings) = (Stripe::start(None).await, admin());
    let broken = MAIL.replace("Receipt {{ body.data", "Receipt {{ body.dta");
    let rig = Rig::new(&[&settings, &stripe.source(""), ACCESS, &broken]).await;
    let all = rig.serve("all").await;
    let session = json!({ "mode": "subscription", "customer": "cus_1", "subscription": "cus_1/sub", "client_reference_id": "buyer" });
    let checkout = event("evt_1", "checkout.session.completed", now(), session);
    let active = subscription("evt_2", "created", now(), "cus_1/sub", "active");
    rig.in_turn(&all, "access", &[&checkout, &active, &invoice_paid("evt_3", "in_1")]).await;
    rig.settle(&["inbox", "mail"]).await;

    all.stop().await;
    rig.let_pass("128 days", &["inbox", "access"]).await;
    rig.configure(&[&settings, "retention.payloads = '1ms'", &stripe.source(""), ACCESS, &broken]);
    let all = rig.serve("all").await;
    rig.await_sql(
        "select from @inbox.events union all select from @inbox.payloads union all select from @access.history",
        &[],
    )
    .await;
    assert_contains(&tables_with(&rig, "buyer").await.join(" "), &["access.links", "mail.contents"]);
    rig.succeed("erase --subject cus_1 --yes").await;
    assert_eq!(tables_with(&rig, "buyer").await, [""; 0]);
    all.stop().await;

    rig.migrate(&[&settings, "retired_effects = ['mail']", &stripe.source(""), ACCESS, CONTACTS]).await;
    let _all = rig.serve("all").await;
    stripe.has(
        "/events",
        [("cus_1", 1200), ("cus_2", 1200), ("cus_3", 60)]
            .map(|(id, age)| customer(&format!("evt_{id}"), now() - age, id, "a@example.com")),
    );
    // What the third did since their erasure is new.
    rig.succeed("erase --subject cus_3 --yes").await;
    rig.sql("update @inbox.tombstones set erased_at = now() - interval '10m'; update @contacts.tombstones set erased_at = now() - interval '10m'").await;
    rig.succeed("backfill --source billing --since 1h --effect contacts").await;
    rig.settle(&["contacts"]).await;
    assert_eq!(rig.sql("select match_value from @contacts.records order by 1").await, ["cus_2", "cus_3"]);
    assert_contains(&rig.succeed("erase --subject cus_1 --dry-run").await, &["mail: it is retired"]);
}

/// An effect of a user's own, whose destination can delete what it was sent.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Profiles {
    url: String,
}

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Profile {
    email: String,
}

impl effect::Handler for Profiles {
    type Input = Profile;

    async fn apply(&self, http: &reqwest::Client, attempt: &effect::Attempt<Profile>) -> effect::Outcome {
        http.post(&self.url).json(&attempt.input).send().await.unwrap();
        effect::Outcome::done_as(&attempt.input.email)
    }

    async fn erase(&self, http: &reqwest::Client, erasure: &effect::Erasure) -> anyhow::Result<effect::Counts> {
        let request = http.delete(format!("{}/{}", self.url, erasure.id)).json(&erasure.destination_ids);
        request.send().await?.error_for_status()?;
        Ok([("profiles".into(), 1)].into())
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn case_64_erasure_reaches_rows_and_results_that_are_younger_than_their_events_in_any_effect() {
    let api = testkit::StandIn::accepting().await;
    let profiles = format!(
        "[effects.profiles]\nkind = 'external'\nurl = '{}'\n[[effects.profiles.rules]]\nname = 'all'\nsource = 'billing'\n\
         types = ['*']\nemail = '{{{{ body.data.object.email }}}}'",
        api.url
    );
    let rig = Rig::new(&[&admin(), "retention.payloads = '1ms'", BILLING, CONTACTS, &profiles]).await;
    let external = rig.external("profiles", effect::Definition::handler::<Profiles>).await;
    let all = rig.serve("all").await;
    rig.succeed("pause profiles").await;
    for number in 1..=2 {
        all.deliver(customer(&format!("evt_{number}"), 100, &format!("cus_{number}"), &format!("buyer{number}@")))
            .await;
    }
    rig.await_sql("select count(*) from @inbox.events, @profiles.actions, @contacts.records", &["8"]).await;
    all.stop().await;

    rig.let_pass("128 days", &["inbox", "contacts", "profiles"]).await;
    let _all = rig.serve("all").await;
    rig.await_sql(
        "select from @inbox.events union all select from @inbox.payloads union all select from @contacts.history",
        &[],
    )
    .await;
    rig.succeed("resume profiles").await;
    rig.settle(&["profiles"]).await;
    assert_contains(&tables_with(&rig, "buyer1@").await.join(" "), &["contacts.records", "profiles.history"]);

    assert_contains(&rig.succeed("erase --subject cus_1 --yes").await, &["profiles  profiles"]);
    assert_eq!(tables_with(&rig, "buyer1@").await, [""; 0]);
    assert_eq!(rig.sql("select match_value from @contacts.records").await, ["cus_2"]);
    let deletion = api.requests().pop().unwrap();
    assert_eq!((deletion.line.as_str(), deletion.json()), ("DELETE /cus_1", json!(["buyer1@"])));

    // An effect that is down carries the erasure out when it is back, and until then `status` says so.
    drop(external);
    rig.report("erase --subject cus_2 --yes").await;
    rig.let_pass("2 minutes", &["profiles"]).await;
    assert_contains(&rig.fail("status --check").await, &["erasure"]);
    let _external = rig.external("profiles", effect::Definition::handler::<Profiles>).await;
    testkit::eventually("DELETE /cus_2", async || api.requests().pop().unwrap().line).await;
    testkit::until(async || tables_with(&rig, "buyer").await, Vec::is_empty).await;
}

#[tokio::test]
async fn an_erasure_that_succeeds_late_does_not_remove_what_the_person_did_since() {
    let rig = Rig::new(&[&admin(), BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "contacts", &[&customer("evt_1", 100, "cus_1", "old@example.com")]).await;
    rig.sql(
        "create function refuse() returns trigger language plpgsql as $$ begin raise 'not now'; end $$;
         create trigger refuse before delete on @contacts.records execute function refuse()",
    )
    .await;
    assert_contains(&rig.report("erase --subject cus_1 --yes").await.1.to_string(), &["not now"]);

    all.deliver(customer("evt_2", now() + 5, "cus_1", "new@example.com")).await;
    all.deliver(customer("evt_3", 100, "cus_2", "other@example.com")).await;
    let unfinished = "select reason_code from @contacts.actions where finished_at is null";
    rig.await_sql(unfinished, &["awaits_erasure"]).await;
    let emails = "select fields ->> 'email' from @contacts.records order by 1";
    rig.await_sql(emails, &["old@example.com", "other@example.com"]).await;

    rig.sql("drop trigger refuse on @contacts.records; update @contacts.requests set due_at = now()").await;
    rig.await_sql(&format!("{unfinished} union all select null from @contacts.requests where result is null"), &[])
        .await;
    assert_eq!(rig.sql(emails).await, ["new@example.com", "other@example.com"]);
}
