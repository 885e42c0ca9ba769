//! What the work costs on a well-filled ledger. PostgreSQL's own statistics and log say that, whatever the plans were.

use std::time::Instant;

use serde_json::json;

use super::admin;
use crate::rig::{stripe::*, *};

const READS: [&str; 11] = [
    "/v1/events",
    "/v1/events?event_id=evt_12345",
    "/v1/events?object_id=in_4321",
    "/v1/events?type=rare.type",
    "/v1/events?account=acct_7&since=20d",
    "/v1/events?source=billing&until=20d",
    "/v1/events?source=nobody",
    // The key of evt_12345.
    "/v1/events/827ccb0e-ea8a-706c-4c34-a16891f84e7b",
    "/v1/actions",
    "/v1/status",
    "/v1/status?since=7d",
];

async fn filled(events: u32) -> (Rig, testkit::StandIn) {
    let (rig, app) = Rig::of_format_1(events).await;
    rig.succeed("migrate").await;
    (rig, app)
}

impl Rig {
    /// The rows and index entries that were read from each table while `work` ran, with partitions counted as their table.
    /// `work` must close its connections, as each hands its statistics in when it ends.
    pub async fn rows_read(&self, work: impl AsyncFnOnce()) -> Vec<(String, u64)> {
        let alone = "select count(*) from pg_stat_activity where backend_type = 'client backend'";
        self.await_sql(alone, &["1"]).await;
        self.sql("select pg_stat_reset()").await;
        work().await;
        self.await_sql(alone, &["1"]).await;
        let read = "select coalesce(pg_partition_root(relid), relid)::regclass,
                sum(seq_tup_read + coalesce((select sum(idx_tup_read) from pg_stat_user_indexes i where i.relid = t.relid), 0))
            from pg_stat_user_tables t group by 1 order by 1";
        let parse = |row: &String| row.split_once('|').map(|(table, rows)| (table.to_owned(), rows.parse().unwrap()));
        self.sql(read).await.iter().filter_map(parse).collect()
    }
}

#[track_caller]
fn assert_few(read: &[(String, u64)], except: &str) {
    assert!(read.iter().any(|(table, rows)| table.ends_with(".keys") && *rows > 0), "{read:?}");
    let many = Vec::from_iter(read.iter().filter(|(table, rows)| *rows > 2000 && !table.ends_with(except)));
    assert!(many.is_empty(), "{many:?}");
}

#[tokio::test]
async fn search_explain_and_lists_use_indexes() {
    let (rig, _app) = filled(30_000).await;
    let read = rig.rows_read(async || {
        let admin = rig.serve("admin").await;
        for path in READS.iter().filter(|path| !path.contains("status")) {
            admin.read(path).await;
        }
        admin.read("/v1/actions?state=done").await;
        admin.stop().await;
    });
    assert_few(&read.await, "nothing");
}

#[tokio::test]
async fn claims_attempts_decisions_replays_and_erasure_use_indexes() {
    let (rig, _app) = filled(30_000).await;
    let read = rig.rows_read(async || {
        let all = rig.serve("all").await;
        rig.succeed("resume mail").await;
        for number in 0..8 {
            let paid = invoice_paid(&format!("evt_new_{number}"), &format!("in_new_{number}"));
            all.deliver(&paid).await;
            all.deliver(&paid).await;
        }
        testkit::until(async || rig.subjects().await, |subjects| subjects.len() == 9).await;
        rig.succeed("replay --event evt_new_1 --yes").await;
        // The actions of evt_10, which is dead, and of evt_11, which is done.
        for key in rig.sql("select md5('action' || n)::uuid from generate_series(10, 11) n").await {
            rig.succeed(&format!("resolve assign {key} --owner grace")).await;
        }
        rig.succeed("erase --subject cus_1 --yes").await;
        all.stop().await;
    });
    // The gauges count the unfinished actions, of which there are 3,000. The next test is about that table.
    assert_few(&read.await, "mail.work");
}

#[tokio::test]
async fn the_queue_is_not_read_through() {
    use ledger::effect::queue;
    use machine::{Command, Status};

    let (rig, _app) = filled(30_000).await;
    rig.sql(
        "update @mail.work set state = 'pending', due_at = now() + interval '1 day' where reason = 'refused'; analyze",
    )
    .await;
    let read = rig.rows_read(async || {
        let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&rig.postgres.url).await.unwrap();
        let (ledger, now) = (ledger::Ledger::new(pool.clone(), "hooklatch_effect_mail"), jiff::Timestamp::now());
        // PostgreSQL makes a general plan for a statement that it has seen five times.
        for _ in 0..10 {
            let mut tx = ledger.begin().await.unwrap();
            let due = queue::due(&mut tx, Status::Pending, 10, now).await.unwrap();
            assert_eq!(due.len(), 1);
            let commands = due.into_iter().map(Command::Import).collect();
            drop(ledger::transact(tx, commands, &Default::default(), now).await.unwrap());
        }
        pool.close().await;
    });
    assert_few(&read.await, "nothing");
}

#[tokio::test]
async fn a_claim_takes_at_most_five_round_trips() {
    let sql = "[effects.orders]\nkind = 'sql'\n[[effects.orders.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['*']\n\
        statement = 'insert into public.orders values ($1)'\nparams = ['event.id']";
    let rig = Rig::unconfigured().await;
    rig.sql("create table orders (id text); alter database postgres set log_statement = 'all'").await;
    rig.migrate(&[&admin(), BILLING, CONTACTS, MAIL, sql]).await;
    let all = rig.serve("all").await;
    for number in 0..6 {
        all.deliver(customer(&format!("evt_c{number}"), number, "cus_1", "a@example.com")).await;
        all.deliver(invoice_paid(&format!("evt_i{number}"), &format!("in_{number}"))).await;
        rig.settle(&["inbox", "contacts", "mail", "orders"]).await;
    }
    let transactions = rig.postgres.logged_transactions();
    let most = ["inbox", "effect_contacts", "effect_mail", "effect_orders"].map(|schema| {
        let is_claim =
            |statements: &&Vec<String>| statements.concat().contains(&format!("insert into hooklatch_{schema}.keys"));
        // The first also prepares its statements.
        transactions.iter().filter(is_claim).skip(4).map(Vec::len).max()
    });
    assert_eq!(json!(most), json!([4, 5, 4, 5]));
}

/// It reports, and asserts no time.
#[tokio::test]
#[ignore = "a benchmark: `make bench-admin`"]
async fn benchmark_a_million_events() {
    let (rig, _app) = filled(1_000_000).await;
    assert_eq!(rig.sql("select count(*) > 1000000 from @inbox.events").await, ["t"]);
    let (admin, client) = (rig.serve("admin").await, testkit::local::http_client());
    for path in READS {
        let (url, mut times) = (format!("http://{}{path}", admin.address("admin")), Vec::new());
        for _ in 0..21 {
            let started = Instant::now();
            assert_eq!(answer(client.get(&url).bearer_auth("operator-token")).await.0, 200);
            times.push(started.elapsed());
        }
        times.sort();
        println!("{path:<50} median {:>8.1?}  slowest {:>8.1?}", times[10], times[20]);
    }
}
