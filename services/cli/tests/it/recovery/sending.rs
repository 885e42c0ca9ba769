use serde_json::json;
use testkit::{Direction, Proxy, StandIn};

use crate::rig::*;

const APP: &str = "[sources.billing]\nprovider = 'app'\nsecrets = ['old', 'app-token']\noutbox = {}\n";

async fn publish(ingress: &Service, token: &str, key: Option<&str>, number: u32) -> u16 {
    let request =
        ingress.request("billing").bearer_auth(token).json(&json!({ "type": "order.paid", "data": { "id": number } }));
    answer(key.into_iter().fold(request, |request, key| request.header("idempotency-key", key))).await.0
}

fn orders(receiver: &StandIn) -> Vec<u64> {
    let mut orders =
        Vec::from_iter(receiver.requests().iter().map(|request| request.json()["data"]["id"].as_u64().unwrap()));
    orders.sort();
    orders
}

#[tokio::test]
async fn case_42_one_intent_is_sent_once_and_a_rolled_back_one_never() {
    let receiver = StandIn::accepting().await;
    let rig = Rig::new(&[APP, &forward(&receiver.url, "deduplicates = false")]).await;
    let all = rig.serve("all").await;
    for (key, number) in [(Some("one"), 1), (Some("one"), 1), (None, 2), (None, 2)] {
        assert_eq!(publish(&all, "app-token", key, number).await, 200);
    }
    assert_eq!(
        (publish(&all, "app-toke", None, 9).await, answer(all.request("billing").body("{}")).await.0),
        (401, 401)
    );

    // As a role that has no more than the documented grant.
    rig.sql("create role shop; grant usage on schema hooklatch_outbox_billing to shop").await;
    let call = |number, key| {
        format!("set role shop; select hooklatch_outbox_billing.publish('order.paid', '{{\"id\": {number}}}', {key})")
    };
    let mut late = rig.connect().await;
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("begin; {}", call(3, "null")))).execute(&mut late).await.unwrap();
    rig.sql(&format!("begin; {}; rollback", call(8, "null"))).await;
    rig.sql(&[call(1, "'one'"), call(4, "'fÜr'"), call(4, "'fÜr'")].join(";")).await;
    receiver.wait_for(4).await;
    sqlx::raw_sql("commit").execute(&mut late).await.unwrap();
    rig.await_sql("select count(*) from hooklatch_outbox_billing.outbox", &["0"]).await;
    rig.settle(&["inbox", "app"]).await;

    assert_eq!(orders(&receiver), [1, 2, 2, 3, 4]);
    assert_eq!(rig.sql("select count(*) from @inbox.quarantine").await, ["0"]);
    let refused = sqlx::raw_sql(sqlx::AssertSqlSafe(call(5, "''"))).execute(&mut late).await.unwrap_err();
    assert_contains(&refused.to_string(), &["an idempotency key is"]);
}

#[tokio::test]
async fn a_row_stays_in_the_outbox_until_the_broker_has_it() {
    let receiver = StandIn::accepting().await;
    let mut rig = Rig::on_own_broker(1, &[APP, &forward(&receiver.url, "deduplicates = false")]).await;
    let fetcher = rig.serve("fetcher").await;
    rig.broker.kill(0);
    rig.sql("select hooklatch_outbox_billing.publish('order.paid', '{\"id\": 1}')").await;
    testkit::until(
        async || fetcher.monitor("metrics").await.1,
        |metrics| metrics.contains(r#"fetch_failing{source="billing"} 1"#),
    )
    .await;
    fetcher.kill();
    rig.broker.restart(0).await;

    let _all = rig.serve("all").await;
    rig.await_sql("select count(*) from hooklatch_outbox_billing.outbox", &["0"]).await;
    rig.settle(&["app"]).await;
    assert_eq!(orders(&receiver), [1]);
}

#[tokio::test]
async fn large_rows_leave_the_outbox_about_a_megabyte_at_a_time() {
    let rig = Rig::new(&[APP]).await;
    rig.sql(
        "create table takes (tx xid8);
         create function note() returns trigger language plpgsql as $$ begin insert into public.takes values (pg_current_xact_id()); return old; end $$;
         create trigger note after delete on hooklatch_outbox_billing.outbox for each row execute function note();
         select hooklatch_outbox_billing.publish('large', to_jsonb(repeat('x', 400000))) from generate_series(1, 7)",
    )
    .await;
    let _all = rig.serve("all").await;
    rig.await_sql("select count(*) from takes group by tx order by tx", &["3", "3", "1"]).await;
    rig.await_sql("select count(*) from @inbox.events", &["7"]).await;
}

#[tokio::test]
async fn one_hooklatch_sends_to_another_through_lost_replies() {
    const SECRET: &str = "whsec_c2VuZGluZy10by1hbm90aGVy";
    let shop = StandIn::accepting().await;
    let source = format!("[sources.billing]\nprovider = 'standard-webhooks'\nsecrets = ['{SECRET}']\n");
    let partner = Rig::new(&[&source, &forward(&shop.url, "deduplicates = false")]).await;
    let receiving = partner.serve("all").await;
    let network = Proxy::start(receiving.address("ingress").rsplit(':').next().unwrap().parse().unwrap()).await;
    let effect = forward(
        &format!("http://127.0.0.1:{}/hooks/billing", network.port),
        &format!("deduplicates = true\nsecret = '{SECRET}'"),
    );
    let rig = Rig::new(&[APP, &effect]).await;
    let sending = rig.serve("all").await;

    network.hold(Direction::ToClient, "200 OK");
    assert_eq!(publish(&sending, "app-token", None, 1).await, 200);
    network.holding().await;
    network.cut();
    rig.await_sql("select state, attempts from @app.actions", &["done|2"]).await;
    partner.settle(&["inbox", "app"]).await;
    assert_eq!(partner.sql("select deliveries, duplicates from @inbox.event_counts").await, ["2|1"]);
    assert_eq!(orders(&shop), [1]);
}
