//! Admin on a well-filled ledger.

use std::time::Instant;

use super::admin;
use crate::rig::*;

const READS: [&str; 11] = [
    "/v1/status",
    "/v1/status?since=7d",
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
];

async fn filled(events: u32) -> Rig {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    rig.sql(&include_str!("../../fixtures/history.sql").replace("COUNT", &events.to_string())).await;
    rig
}

/// PostgreSQL's own statistics say how many rows and index entries were read, whatever the plans were.
#[tokio::test]
async fn search_explain_and_the_overview_use_indexes() {
    let rig = filled(30_000).await;
    let alone = "select count(*) from pg_stat_activity where backend_type = 'client backend'";
    rig.await_sql(alone, &["1"]).await;
    rig.sql("select pg_stat_reset()").await;
    let admin = rig.serve("admin").await;
    for path in READS {
        admin.read(path).await;
    }
    // A connection hands its statistics in as it ends.
    admin.stop().await;
    rig.await_sql(alone, &["1"]).await;

    let read = "select relname, rows between 1 and 3000 from (
            select relname, seq_tup_read + (select sum(idx_tup_read) from pg_stat_user_indexes i where i.relid = t.relid) as rows
            from pg_stat_user_tables t where relname in ('events', 'receipts', 'actions')
        ) tables order by 1";
    assert_eq!(rig.sql(read).await, ["actions|t", "events|t", "receipts|t"]);
}

/// It reports, and asserts no time.
#[tokio::test]
#[ignore = "a benchmark: `make bench-admin`"]
async fn benchmark_a_million_events() {
    let rig = filled(1_000_000).await;
    assert_eq!(rig.sql("select count(*) from @inbox.events").await, ["1000000"]);
    let (admin, client) = (rig.serve("admin").await, testkit::local::http_client());
    for path in READS {
        let (url, mut times) = (format!("http://{}{path}", admin.address("admin")), Vec::new());
        for _ in 0..21 {
            let started = Instant::now();
            assert_eq!(answer(client.get(&url).bearer_auth("viewer-token")).await.0, 200);
            times.push(started.elapsed());
        }
        times.sort();
        println!("{path:<50} median {:>8.1?}  slowest {:>8.1?}", times[10], times[20]);
    }
}
