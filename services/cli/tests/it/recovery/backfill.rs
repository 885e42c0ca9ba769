use serde_json::json;
use testkit::{StandIn, eventually, until};

use super::{Stripe, query};
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

#[tokio::test]
async fn case_39_silence_is_noticed_and_six_events_make_six_actions() {
    let (gate, events) =
        (Gate::default(), Vec::from_iter((1..=6).map(|n| invoice_paid(&format!("evt_{n}"), &format!("in_{n}")))));
    let stripe = Stripe::start(Some(gate.clone())).await;
    // The six are on the second page.
    stripe
        .has("/events", (0..100).map(|n| event(&format!("other_{n}"), "ping", now(), json!({}))).chain(events.clone()));
    let rig = Rig::new(&[&admin(), &stripe.source("silent_after = '1s'"), MAIL]).await;
    let all = rig.serve("all").await;
    until(
        async || all.monitor("metrics").await.1,
        |metrics| metrics.contains(r#"hooklatch_source_silent{source="billing"} 1"#),
    )
    .await;
    assert_contains(&rig.fail("status --check").await, &["billing: silent"]);

    let resend = async {
        stripe.server.wait_for(4).await;
        gate.open();
        let mut resent = events[2].clone();
        resent["pending_webhooks"] = json!(1);
        resent["data"]["object"]["only_when_pushed"] = json!(true);
        all.deliver(resent).await;
    };
    let (fetch, ()) = tokio::join!(rig.ask("backfill --source billing --since 1h"), resend);
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(
        (&fetch["seen"], rig.subjects().await),
        (&json!(106), Vec::from_iter((1..=6).map(|n| format!("Receipt in_{n}"))))
    );
    assert_eq!(rig.sql("select count(*) from @inbox.quarantine").await, ["0"]);
    assert_eq!(rig.ask("backfill --source billing --since 1h").await["missing"], 0);
}

#[tokio::test]
async fn a_backfill_killed_in_mid_page_misses_nothing_and_two_replicas_fetch_once() {
    let stripe = Stripe::start(None).await;
    stripe.has("/events", (0..450).map(|n| customer(&format!("evt_{n}"), now(), &format!("cus_{n}"), "a")));
    let rig = Rig::new(&[&admin(), &stripe.source(""), CONTACTS]).await;
    let _services = (rig.serve("admin").await, rig.serve("effect contacts").await);

    // The first page is published, and then the cursor cannot be saved.
    rig.sql("create function stall() returns trigger language plpgsql as $$ begin perform pg_advisory_xact_lock(1); return new; end $$;
        create trigger stall before update on @inbox.fetches for each row when (new.seen > 0) execute function stall()").await;
    let mut lock = rig.connect().await;
    sqlx::raw_sql("select pg_advisory_lock(1)").execute(&mut lock).await.unwrap();
    let faults = async {
        let doomed = rig.serve("fetcher").await;
        rig.await_sql("select count(*) from pg_locks where locktype = 'advisory' and not granted", &["1"]).await;
        doomed.kill();
        drop(lock);
        tokio::join!(rig.serve("fetcher"), rig.serve("fetcher"))
    };
    let (fetch, _replicas) = tokio::join!(rig.ask("backfill --source billing --since 1h"), faults);
    rig.settle(&["contacts"]).await;

    assert_eq!(
        (&fetch["seen"], rig.sql("select count(*) from @contacts.records").await),
        (&json!(450), vec!["450".into()])
    );
    let pages = Vec::from_iter(
        stripe.server.requests().iter().map(|request| query(request).remove("starting_after").unwrap_or_default()),
    );
    // The 429, the page that was cut short, the 500, and then each page once.
    assert_eq!(pages, ["", "", "", "", "evt_99", "evt_199", "evt_299", "evt_399"]);
}

#[tokio::test]
async fn a_schedule_starts_now_and_reads_each_account_with_its_key() {
    let (stripe, receiver) = (Stripe::start(None).await, StandIn::accepting().await);
    let source = stripe.source("api.every = '15m'\napi.accounts = ['acct_1']\napi.keys.acct_own = 'sk_own'");
    let rig = Rig::new(&[&source, &forward(&receiver.url, "deduplicates = false")]).await;
    for (list, id) in [("/events", "evt_platform"), ("acct_1/events", "evt_1"), ("acct_own/events", "evt_own")] {
        stripe
            .has(list, [customer(id, now() - 600, "cus_1", "a"), customer("evt_too_old", now() - 7200, "cus_1", "a")]);
    }
    let all = rig.serve("all").await;
    rig.await_sql("select rounds, seen, due_at > now() + interval '14m' from @inbox.fetches", &["1|0|t"]).await;

    // As if it had been turned on an hour ago.
    rig.sql(
        "update @inbox.fetches set since = now() - interval '1h', created_at = now() - interval '1h', due_at = now()",
    )
    .await;
    rig.await_sql(
        "select event_id, account from @inbox.events order by 1",
        &["evt_1|acct_1", "evt_own|acct_own", "evt_platform|"],
    )
    .await;
    let mut pushed = customer("evt_1", now() - 600, "cus_1", "a");
    pushed["account"] = json!("acct_1");
    rig.in_turn(&all, "app", &[&pushed]).await;
    eventually(3, async || receiver.requests().len()).await;

    rig.configure(&[&source.replace("15m", "10m")]);
    assert_contains(&rig.fail("check").await, &["monthly allowance", "\"15m\" or more"]);
}

#[tokio::test]
async fn an_effect_that_was_added_later_takes_the_past_only_if_it_is_named() {
    let (stripe, settings) = (Stripe::start(None).await, admin());
    let rig = Rig::new(&[&settings, &stripe.source("")]).await;
    rig.migrate(&[&settings, &stripe.source(""), CONTACTS]).await;
    let _all = rig.serve("all").await;
    for (id, option) in [("cus_1", ""), ("cus_2", " --effect contacts")] {
        stripe.has("/events", [customer(id, now() - 600, id, "a")]);
        rig.succeed(&format!("backfill --source billing --since 1h{option}")).await;
    }
    rig.settle(&["contacts"]).await;
    assert_eq!(rig.sql("select match_value from @contacts.records").await, ["cus_2"]);
}
