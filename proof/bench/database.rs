//! The one PostgreSQL that every system uses, and the rows that each must leave in it.

use std::{
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::ensure;
use local::{Postgres, Tools};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use crate::events;

/// As for a small production server. Syncs stay on. Commit times tell when an effect became visible.
const SETTINGS: [(&str, &str); 6] = [
    ("shared_buffers", "4GB"),
    ("max_wal_size", "8GB"),
    ("min_wal_size", "4GB"),
    ("checkpoint_timeout", "15min"),
    ("wal_compression", "lz4"),
    ("track_commit_timestamp", "on"),
];

const PATIENCE: Duration = Duration::from_secs(400);

pub async fn start(folder: &Path) -> anyhow::Result<Postgres> {
    let mut server = Postgres::start(&Tools::from_env()?, folder).await?;
    for (name, value) in SETTINGS {
        execute(&server, format!("alter system set {name} = '{value}'")).await?;
    }
    server.restart().await?;
    Ok(server)
}

async fn execute(server: &Postgres, statement: String) -> anyhow::Result<()> {
    PgConnection::connect(&server.url).await?.execute(sqlx::raw_sql(AssertSqlSafe(statement))).await?;
    Ok(())
}

pub struct Database {
    pub url: String,
    /// The server's process for the benchmark's own queries, whose work is no system's.
    pub checker: u32,
    pub connection: PgConnection,
}

impl Database {
    /// An empty database but for the table `payments`.
    pub async fn create(server: &Postgres, name: &str) -> anyhow::Result<Self> {
        execute(server, format!("drop database if exists {name} with (force)")).await?;
        execute(server, format!("create database {name}")).await?;
        let url = format!("{}{name}", server.url.trim_end_matches("postgres"));
        let mut connection = PgConnection::connect(&url).await?;
        let table = "create table payments (
            id text primary key, customer text not null, amount bigint not null, applied integer not null default 1
        ); set max_parallel_workers_per_gather = 0; set jit = off";
        connection.execute(table).await?;
        let checker: i32 = sqlx::query_scalar("select pg_backend_pid()").fetch_one(&mut connection).await?;
        Ok(Self { url, checker: checker as u32, connection })
    }

    /// Waits for each event's row, checks that it was written once, and gives when the last was committed.
    pub async fn await_rows(&mut self, events: &Range<u64>) -> anyhow::Result<f64> {
        // Counting takes from what is being measured, so it starts only when the end is near.
        let newest = format!("select count(*) from payments where id = '{}'", events::payment_id(events.end - 1));
        self.await_number(&newest, 1, Duration::from_millis(50)).await?;
        let [first, end] = events::payment_ids(events);
        let rows = format!("from payments where id > '{first}' and id < '{end}'");
        let expected = events.end - events.start;
        self.await_number(&format!("select count(*) {rows}"), expected, Duration::from_millis(500)).await?;

        let check = format!(
            "select count(distinct amount) filter (where applied = 1 and amount >= $1 and amount < $2 and customer like 'cus%'),
                extract(epoch from max(pg_xact_commit_timestamp(xmin)))::float8 {rows}"
        );
        let check = sqlx::query_as(AssertSqlSafe(check)).bind(events.start as i64).bind(events.end as i64);
        let (right, last): (i64, f64) = check.fetch_one(&mut self.connection).await?;
        ensure!(right as u64 == expected, "only {right} of {expected} rows are right");
        Ok(last)
    }

    /// Waits until hooklatch's inbox has this many deliveries on record, and gives when it committed the last.
    pub async fn await_inbox(&mut self, deliveries: u64) -> anyhow::Result<f64> {
        let recorded = "select coalesce(sum(count), 0)::bigint from hooklatch_inbox.counts";
        self.await_number(recorded, deliveries, Duration::from_millis(100)).await?;
        let last = "select extract(epoch from max(pg_xact_commit_timestamp(xmin)))::float8 from hooklatch_inbox.counts";
        Ok(sqlx::query_scalar(last).fetch_one(&mut self.connection).await?)
    }

    /// Each event's number, and when its row was committed.
    pub async fn commit_times(&mut self, table: &str, events: &Range<u64>) -> anyhow::Result<Vec<(i64, f64)>> {
        let ([first, end], time) =
            (events::payment_ids(events), "extract(epoch from pg_xact_commit_timestamp(xmin))::float8");
        let sql = AssertSqlSafe(format!("select amount, {time} from {table} where id > $1 and id < $2"));
        Ok(sqlx::query_as(sql).bind(first).bind(end).fetch_all(&mut self.connection).await?)
    }

    /// The bytes of every table and index but `payments`.
    pub async fn size(&mut self) -> anyhow::Result<f64> {
        let sql = "select coalesce(sum(pg_total_relation_size(relid)), 0)::float8 from pg_stat_user_tables where relname <> 'payments'";
        Ok(sqlx::query_scalar(sql).fetch_one(&mut self.connection).await?)
    }

    pub async fn execute(&mut self, statement: &str) -> anyhow::Result<()> {
        Ok(self.connection.execute(sqlx::raw_sql(AssertSqlSafe(statement))).await.map(drop)?)
    }

    pub async fn await_number(&mut self, query: &str, expected: u64, every: Duration) -> anyhow::Result<()> {
        let started = Instant::now();
        loop {
            let found: i64 = sqlx::query_scalar(AssertSqlSafe(query)).fetch_one(&mut self.connection).await?;
            if found as u64 == expected {
                return Ok(());
            }
            ensure!(started.elapsed() < PATIENCE, "`{query}` gives {found}, not {expected}");
            tokio::time::sleep(every).await;
        }
    }
}
