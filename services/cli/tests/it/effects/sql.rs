use serde_json::json;
use sqlx::Executor;

use crate::rig::{stripe::*, *};

pub fn rule(statement: &str, params: &str) -> String {
    format!(
        "[effects.db]\nkind = 'sql'\nretry_delay = '50ms'\n[[effects.db.rules]]\nname = 'write'\nsource = 'billing'\ntypes = ['*']\n\
         statement = '''{statement}'''\nparams = [{params}]\n"
    )
}

#[tokio::test]
async fn case_48_a_row_that_is_missing_or_locked_is_retried_while_its_batch_goes_on() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table accounts (id text primary key, credits int default 0); insert into accounts values ('locked'), ('fine')").await;
    rig.migrate(&[
        BILLING,
        &rule("update accounts set credits = credits + $2 where id = $1; ", "'event.object_id', '5'"),
    ])
    .await;
    let mut blocker = rig.connect().await;
    blocker.execute("begin; select from accounts where id = 'locked' for update").await.unwrap();
    let ingress = rig.serve("ingress").await;
    for name in ["missing", "locked", "fine"] {
        ingress.deliver(invoice_paid(name, name)).await;
    }
    let _db = rig.serve("effect db").await;
    let states = "select event_id, state, attempts > 1, left(a.reason, 18) from @db.actions a join @db.receipts using (event_key) order by 1";
    rig.await_sql(
        states,
        &["fine|done|f|", "locked|pending|t|canceling statemen", "missing|pending|t|no row was changed"],
    )
    .await;

    drop(blocker);
    rig.sql("insert into accounts values ('missing')").await;
    rig.settle(&["db"]).await;
    assert_eq!(rig.sql("select credits from accounts").await, ["5"; 3]);
}

#[tokio::test]
async fn case_41_values_reach_their_types_and_text_stays_text() {
    let rig = Rig::unconfigured().await;
    rig.sql(
        "alter role hooklatch set timezone = 'Asia/Tokyo'; create type mood as enum ('ok');
         create table t (a text, b bigint, c numeric, d numeric, e timestamptz, f timestamp, g date, h jsonb, i int[], j bool, k char(3), l mood, m uuid)",
    )
    .await;
    let params = Vec::from_iter(('a'..='m').map(|name| format!("'body.{name}'"))).join(", ");
    rig.migrate(&[
        BILLING,
        &rule(
            "insert into t values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13) returning a -- done",
            &params,
        ),
    ])
    .await;
    let body = r#"{"id": "evt_1", "a": "'; drop table t; --$1", "b": 9007199254740993, "c": 0.1234567890123456789012, "d": "19.99",
        "e": 1790000000, "f": "2026-09-21T23:30:00-04:00", "g": "2026-09-21", "h": {"x": [1, null]}, "i": [1, 2], "j": true, "k": "usd", "l": "ok", "m": null}"#;
    let all = rig.serve("all").await;
    for body in [
        body.to_owned(),
        body.replace("evt_1", "evt_2").replace("\"ok\"", "\"bad\""),
        json!({ "id": "evt_3" }).to_string(),
    ] {
        all.deliver(body).await;
    }
    rig.settle(&["db"]).await;

    let row = r#"'; drop table t; --$1|9007199254740993|0.1234567890123456789012|19.99|2026-09-21 14:13:20+00|2026-09-22 03:30:00|2026-09-21|{"x": [1, null]}|{1,2}|t|usd|ok|"#;
    assert_eq!(rig.sql("table t").await, [row]);
    assert_contains(
        &rig.states("db").await.join("\n"),
        &["evt_2|dead|invalid input value for enum", "evt_3|dead|`params[0]` (body.a) is missing"],
    );
}

#[tokio::test]
async fn a_typo_fails_at_migrate() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table t (a text)").await;
    for (statement, complaint) in [
        ("update t set b = $1", "column \"b\""),
        ("update tt set a = $1", "relation \"tt\""),
        ("update t set a = $1 where a = $2", "it has 2 parameters, and `params` has 1"),
        ("delete from t where a = $1; drop table t", "multiple commands"),
    ] {
        rig.configure(&[BILLING, &rule(statement, "'event.id'")]);
        assert_contains(&rig.fail("migrate").await, &["the effect db: the statement of the rule write", complaint]);
    }
}

#[tokio::test]
async fn a_batch_of_slow_statements_that_are_each_in_time_gets_through() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table pace as select 2 as seconds; create table log (id text)").await;
    // The rules take turns, so each action is a statement of its own. Together they would take 80 seconds.
    let first = rule("insert into log select $1 from pace, pg_sleep(seconds)", "'event.id'");
    let second = first[first.find("[[").unwrap()..].replace("'write'", "'again'").replace("$1", "$1 || '+'");
    rig.migrate(&[BILLING, &first, &second]).await;
    let ingress = rig.serve("ingress").await;
    for number in 0..20 {
        ingress.deliver(invoice_paid(&format!("evt_{number}"), "in_1")).await;
    }
    let _db = rig.serve("effect db").await;
    rig.await_sql("select count(*) > 0 from log", &["t"]).await;

    rig.sql("update pace set seconds = 0").await;
    rig.settle(&["db"]).await;
    assert_eq!(rig.sql("select count(*), count(distinct id) from log").await, ["40|40"]);
    assert_eq!(rig.sql("select distinct state, attempts from @db.actions").await, ["done|1"]);
}

#[tokio::test]
async fn a_batch_of_inserts_goes_at_once_unless_that_could_change_the_result() {
    let count = "create function tally() returns trigger language plpgsql as
            $$ begin update public.seen set rows_then = (select count(*) from public.seen) where id = new.id; return new; end $$;
        create trigger count after insert on seen for each row execute function tally()";
    let upsert = "insert into public.seen as s (id) values ($1) on conflict (id) do update set times = s.times + 1";
    let if_new = "insert into public.seen (id) values ($1) on conflict do nothing";
    // Rows that one statement has written have the same `cmin`.
    let cases = [
        ("", upsert, ["a", "b", "c"], "1|{1,1,1}|{0,0,0}", "3"),
        ("", upsert, ["a", "b", "a"], "2|{2,1}|{0,0}", "3"),
        ("", if_new, ["a", "b", "a"], "2|{1,1}|{0,0}", "2"),
        (count, upsert, ["a", "b", "c"], "3|{1,1,1}|{1,2,3}", "3"),
    ];
    for (trigger, statement, ids, rows, done) in cases {
        let rig = Rig::unconfigured().await;
        rig.sql(&format!(
            "create table seen (id text primary key, times int default 1, rows_then int default 0); {trigger}"
        ))
        .await;
        rig.migrate(&[BILLING, &rule(statement, "'event.object_id'")]).await;
        let ingress = rig.serve("ingress").await;
        // They wait as actions, so that they are sure to be attempted together.
        let _db = rig.serve("effect db").await;
        rig.sql("insert into @db.pauses (kind, reason) values ('operator', 'test')").await;
        for (number, id) in (1..).zip(ids) {
            ingress.deliver(invoice_paid(&format!("evt_{number}"), id)).await;
        }
        rig.await_sql("select count(*) from @db.actions", &["3"]).await;
        rig.sql("delete from @db.pauses").await;
        rig.await_sql("select count(*) from @db.actions where state = 'done' or attempts > 0", &["3"]).await;
        let seen = "select count(distinct (xmin::text, cmin::text)), array_agg(times order by id), array_agg(rows_then order by rows_then) from seen";
        assert_eq!(rig.sql(seen).await, [rows], "{statement} {ids:?}");
        assert_eq!(rig.sql("select count(*) from @db.actions where state = 'done'").await, [done]);
    }
}
