//! One tenant's trouble, and one row's.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use axum::http::StatusCode;
use futures_util::{StreamExt, stream};
use serde_json::json;
use testkit::{Request, StandIn, until};

use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

fn of_tenant(tenant: &str, number: usize) -> serde_json::Value {
    event(&format!("evt_{tenant}_{number}"), "order.paid", now(), json!({ "id": tenant }))
}

#[tokio::test]
async fn case_74_one_tenants_failures_stop_no_other() {
    let receiver = StandIn::start(async |request: Request| {
        let status = match request.line.as_str() {
            "POST /missing" => StatusCode::NOT_FOUND,
            "POST /locked-out" => StatusCode::UNAUTHORIZED,
            "POST /throttled" => StatusCode::TOO_MANY_REQUESTS,
            "POST /hangs" => std::future::pending().await,
            _ => StatusCode::OK,
        };
        (status, [("retry-after", "86400")])
    })
    .await;
    // No probe comes and no call times out while the test runs, so a pause of the whole effect would be for good.
    let effect = forward(&receiver.url, "deduplicates = false\ntimeout = '1h'").replace("50ms", "1h");
    let rig = Rig::new(&[&admin(), BILLING, &effect, "path = '/{{ event.object_id }}'"]).await;
    let all = rig.serve("all").await;
    for tenant in ["missing", "locked-out", "throttled", "hangs"] {
        stream::iter(0..40).for_each_concurrent(10, |number| all.deliver(of_tenant(tenant, number))).await;
        until(async || receiver.requests(), |requests| requests.iter().any(|request| request.line.ends_with(tenant)))
            .await;
    }
    stream::iter(0..100).for_each_concurrent(10, |number| all.deliver(of_tenant("good", number))).await;
    rig.await_sql("select count(*) from @app.actions where state = 'done'", &["100"]).await;

    let calls = |tenant| receiver.requests().iter().filter(|request| request.line.ends_with(tenant)).count();
    assert!(calls("missing") <= 12 && calls("locked-out") <= 6 && calls("throttled") <= 6);
    assert_eq!(calls("hangs"), 6);
    until(async || rig.fail("status --check").await, |status| status.contains("the others go on")).await;
}

#[tokio::test]
async fn one_tenants_backlog_does_not_delay_anothers_first_event() {
    let receiver = StandIn::accepting().await;
    let effect = forward(&receiver.url, "deduplicates = true\nconcurrency = 1");
    let rig = Rig::new(&[&admin(), BILLING, &effect]).await;
    let all = rig.serve("all").await;
    rig.succeed("pause app").await;
    let of_account = |account: &str, number| {
        let mut event = of_tenant(account, number);
        event["account"] = account.into();
        event
    };
    stream::iter(0..200).for_each_concurrent(10, |number| all.deliver(of_account("acct_large", number))).await;
    all.deliver(of_account("acct_small", 0)).await;
    rig.await_sql("select count(*) from @app.actions", &["201"]).await;
    rig.succeed("resume app").await;
    assert!(receiver.wait_for(2).await[..2].iter().any(|request| request.body.contains("acct_small")));
}

#[tokio::test]
async fn case_75_resume_lifts_a_pause_that_the_destination_asked_for() {
    let is_throttling = Arc::new(AtomicBool::new(true));
    let switch = is_throttling.clone();
    let receiver = StandIn::start(move |_| {
        let status = if switch.load(SeqCst) { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
        async move { (status, [("retry-after", "86400")]) }
    })
    .await;
    let rig = Rig::new(&[&admin(), BILLING, &forward(&receiver.url, "deduplicates = true")]).await;
    let all = rig.serve("all").await;
    all.deliver(of_tenant("a", 1)).await;
    all.reports("paused: the destination answers 429").await;
    is_throttling.store(false, SeqCst);
    rig.succeed("resume app").await;
    rig.await_sql("select state from @app.actions", &["done"]).await;
}

#[tokio::test]
async fn the_rate_holds_across_replicas() {
    let times = Arc::new(std::sync::Mutex::new(Vec::new()));
    let noted = times.clone();
    let receiver = StandIn::start(move |_| {
        noted.lock().unwrap().push(std::time::Instant::now());
        async { "{}" }
    })
    .await;
    let rig = Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = true\nrate = '10/s'")]).await;
    let (all, _second, _third) = (rig.serve("all").await, rig.serve("effect app").await, rig.serve("effect app").await);
    let started = std::time::Instant::now();
    stream::iter(0..41).for_each_concurrent(10, |number| all.deliver(of_tenant("a", number))).await;
    receiver.wait_for(41).await;
    // A lower bound, which no slow machine can break.
    assert!(times.lock().unwrap()[40] - started >= std::time::Duration::from_millis(3900));
}

#[tokio::test]
async fn case_76_a_locked_or_missing_row_costs_its_batch_no_further_round_trips() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table accounts as select 'a' || n as id, 0 as count from generate_series(2, 99) n").await;
    // A sequence is not rolled back, so it counts how often the locked row is tried.
    rig.sql("create sequence tries").await;
    let effect = "[effects.count]\nkind = 'sql'\nretry_delay = '1h'\n[[effects.count.rules]]\nname = 'all'\nsource = 'billing'\n\
        types = ['*']\nstatement = \"update public.accounts set count = count + 1 + case id when 'a2' then 0 * nextval('public.tries') else 0 end \
        where id = $1\"\nparams = ['event.object_id']";
    rig.migrate(&[&admin(), BILLING, effect]).await;
    let ingress = rig.serve("ingress").await;
    stream::iter(0..2000)
        .for_each_concurrent(20, |number| ingress.deliver(of_tenant(&format!("a{}", number % 100), number)))
        .await;

    let mut locker = rig.connect().await;
    sqlx::raw_sql("begin; select from accounts where id = 'a2' for update").execute(&mut locker).await.unwrap();
    rig.sql("alter system set log_statement = 'all'").await;
    rig.sql("select pg_reload_conf()").await;
    let _services = (rig.serve("admin").await, rig.serve("effect count").await);
    let states = "select state, attempts, count(*) from @count.actions group by 1, 2 order by 1, 2";
    rig.await_sql(states, &["done|1|1940", "pending|1|60"]).await;
    let longest = rig.postgres.logged_transactions().iter().map(Vec::len).max();
    assert!(longest <= Some(12), "{longest:?}");
    assert_eq!(rig.sql("select last_value < 20 from tries").await, ["t"], "each of its 20 events waited for the lock");

    drop(locker);
    rig.sql("insert into accounts values ('a0', 0), ('a1', 0)").await;
    rig.succeed("resolve retry --state pending --yes").await;
    rig.await_sql("select count, count(*) from accounts group by 1", &["20|100"]).await;
}

#[tokio::test]
async fn case_76_two_effects_that_write_the_same_rows_in_opposite_orders_each_write_them_once() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table accounts as select generate_series(0, 99) as id, 0 as up, 0 as down").await;
    let effect = |name: &str, row: &str| {
        format!(
            "[effects.{name}]\nkind = 'sql'\nretry_delay = '50ms'\n[[effects.{name}.rules]]\nname = 'all'\nsource = 'billing'\n\
             types = ['*']\nstatement = 'update public.accounts set {name} = {name} + 1 where id = {row}'\n\
             params = ['body.data.object.row']"
        )
    };
    rig.migrate(&[BILLING, &effect("up", "$1"), &effect("down", "99 - $1")]).await;
    let ingress = rig.serve("ingress").await;
    let of_row = |number: u32| event(&format!("evt_{number}"), "x", now(), json!({ "row": number % 100 }));
    stream::iter(0..1000).for_each_concurrent(20, |number| ingress.deliver(of_row(number))).await;

    // Both effects are kept from the table until both are at work.
    let mut locker = rig.connect().await;
    sqlx::raw_sql("begin; lock table accounts").execute(&mut locker).await.unwrap();
    let _effects = tokio::join!(rig.serve("effect up"), rig.serve("effect down"));
    for name in ["up", "down"] {
        rig.await_sql(&format!("select count(*) > 0 from @{name}.attempts"), &["t"]).await;
    }
    drop(locker);
    rig.settle(&["up", "down"]).await;
    assert_eq!(rig.sql("select up, down, count(*) from accounts group by 1, 2").await, ["10|10|100"]);
}
