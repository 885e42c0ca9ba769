//! The crash walk: the real runtime, on real servers, stopped dead at each step of its protocol.
//!
//! A trigger in the ledger blocks the chosen commit. The effect's runtime is then torn down, and the commit is either
//! rolled back or let through, which are the two things that a crash at that moment can leave.

use std::{path::Path, sync::Arc};

use config::Document;
use consumer::Shared;
use effect::{Definition, Process, Setup, jiff::Timestamp, providers::Draft, telemetry::Shutdown};
use envelope::Key;
use local::{Nats, Postgres};
use sqlx::{AssertSqlSafe, Executor, PgPool};
use stream::{Publisher, Stream};
use tokio::runtime::Runtime;

use crate::{tools, until};

/// Each step that an effect commits, with the change to its ledger that marks it.
const STEPS: [(&str, &str, &str); 4] = [
    ("claims an event", "insert on {schema}.keys", "true"),
    ("takes a lease", "update on {schema}.work", "old.state = 'pending' and new.state = 'running'"),
    (
        "marks sending",
        "update on {schema}.work",
        "old.action #>> '{state,running,is_sending}' = 'false' and new.action #>> '{state,running,is_sending}' = 'true'",
    ),
    ("records the result", "insert on {schema}.history", "new.state = 'done'"),
];

/// Where an effect acts, as its test sees it.
#[allow(async_fn_in_trait, reason = "a test awaits these on its own task")]
pub trait Destination {
    /// Makes the destination empty, and gives a configuration with one source and one effect that acts on it.
    /// `database` is the ledger's, new for each round.
    async fn reset(&mut self, database: &PgPool) -> String;

    /// One line for each business result that the destination has now, in any order.
    async fn results(&self, database: &PgPool) -> Vec<String>;
}

/// Runs `events` once cleanly. Then, for each step, it repeats and reorders them and crashes the effect there.
///
/// Every round must leave the results of the clean one, which are given back, sorted. A result may be missing only if
/// the ledger has an unknown action for it. The error says which crash broke that.
pub async fn crash_walk(
    define: fn(&Setup) -> Option<Definition>,
    events: &[impl ToString],
    mut destination: impl Destination,
) -> Result<Vec<String>, String> {
    effect::program::install_crypto();
    let folder = tempfile::tempdir().unwrap();
    let postgres = Postgres::start(&tools(), &folder.path().join("postgres")).await.unwrap();
    let nats = Nats::start(&tools(), &folder.path().join("nats"), "").await.unwrap();
    let mut events = Vec::from_iter(events.iter().map(ToString::to_string));

    let crashes = STEPS.into_iter().flat_map(|step| [Some((step, false)), Some((step, true))]);
    let mut clean = Vec::new();
    for (number, crash) in [None].into_iter().chain(crashes).enumerate() {
        let round = Round::new(define, &postgres.url, &nats.url, number, &mut destination).await;
        if let Some(((_, operation, condition), commits)) = crash {
            if commits {
                events.rotate_left(1)
            } else {
                events.reverse()
            }
            round.publish(&events[..events.len().div_ceil(2)]).await;
            round.crash(operation, condition, commits).await;
        }
        round.publish(&events).await;
        let runtime = round.start();
        until(async || round.is_finished().await, |is_finished| *is_finished).await;
        stop(runtime).await;

        let mut results = destination.results(&round.database).await;
        results.sort();
        match crash {
            None if results.is_empty() => return Err("without any crash, the events had no result".into()),
            None => clean = results,
            Some(((step, ..), commits)) => {
                compare(&clean, &results, round.count("state = 'unknown'").await).map_err(|fault| {
                    format!(
                        "after a crash just {} the effect {step}: {fault}",
                        if commits { "after" } else { "before" }
                    )
                })?
            }
        }
    }
    Ok(clean)
}

fn compare(clean: &[String], results: &[String], unknown: i64) -> Result<(), String> {
    let mut missing = clean.to_vec();
    for result in results {
        let place = missing.iter().position(|expected| expected == result);
        missing.remove(place.ok_or_else(|| format!("{result:?} happened twice, or should not have"))?);
    }
    if missing.len() as i64 > unknown { Err(format!("these never happened: {missing:?}")) } else { Ok(()) }
}

struct Round {
    shared: Shared,
    definition: Definition,
    stream: Arc<dyn Stream>,
    database: PgPool,
    consumer: String,
    schema: String,
}

impl Round {
    async fn new(
        define: fn(&Setup) -> Option<Definition>,
        postgres: &str,
        nats: &str,
        number: usize,
        destination: &mut impl Destination,
    ) -> Self {
        let name = format!("round{number}");
        PgPool::connect(postgres)
            .await
            .unwrap()
            .execute(AssertSqlSafe(format!("create database {name}")))
            .await
            .unwrap();
        let url = format!("{}{name}", postgres.trim_end_matches("postgres"));
        let database = PgPool::connect(&url).await.unwrap();

        let mut document = Document::parse(Path::new("hooklatch.toml"), &destination.reset(&database).await).unwrap();
        let effect =
            document.root().section("effects").keys().next().expect("the configuration has an effect").to_owned();
        let servers = [("url", nats), ("takeover", "300ms"), ("max_size", "64 MiB")];
        servers.into_iter().for_each(|(key, value)| document.set(&["stream", key], value));
        document.set(&["environment"], &name);
        document.set(&["database", "url"], &url);
        const HASTE: [(&str, &str); 3] = [("lease", "1s"), ("retry_delay", "10ms"), ("settle_time", "10ms")];
        HASTE.into_iter().for_each(|(key, value)| document.set(&["effects", &effect, key], value));

        let root = document.root();
        root.skip();
        let (shared, (named, section)) = (Shared::read(&root), root.named_sections("effects").remove(0));
        // Not every effect has a use for these.
        HASTE.into_iter().map(|(key, _)| key).chain(["kind"]).for_each(|key| _ = section.has(key));
        let definition =
            document.finish(define(&Setup::new(&named, &section, &shared))).unwrap_or_else(|faults| panic!("{faults}"));
        let parts = effect::program::Installation { effects: vec![&definition], ..Default::default() };
        effect::program::migrate(&shared, parts, Default::default()).await.unwrap();

        let (consumer, stream) = (definition.consumer().unwrap(), stream::open(&shared.stream).unwrap());
        Self {
            schema: consumer.ledger.schema().to_owned(),
            consumer: consumer.name,
            shared,
            definition,
            stream,
            database,
        }
    }

    async fn publish(&self, events: &[String]) {
        let source = self.shared.sources.iter().next().unwrap();
        for event in events {
            let envelopes =
                source.preview(Draft::new(event.clone().into(), Default::default(), Timestamp::now(), String::new()));
            let deliver = |envelope| {
                Publisher::encode(envelope::Envelope {
                    delivery_id: Key::now_v7().as_bytes().to_vec().into(),
                    ..envelope
                })
            };
            self.stream.publish(envelopes.into_iter().map(deliver).collect()).await.unwrap();
        }
    }

    fn start(&self) -> Runtime {
        let runtime = Runtime::new().unwrap();
        let guard = runtime.enter();
        let mut process = Process::new(Shutdown::new());
        self.definition.start(stream::open(&self.shared.stream).unwrap(), &mut process).unwrap();
        runtime.spawn(process.run());
        drop(guard);
        runtime
    }

    /// Runs the effect until it reaches the step, or has finished without it.
    async fn crash(&self, operation: &str, condition: &str, commits: bool) {
        const BLOCKED: &str = "from pg_stat_activity where datname = current_database() and wait_event = 'advisory'";
        let trap = format!(
            "create function trap() returns trigger language plpgsql as $$ begin perform pg_advisory_xact_lock_shared(1); return new; end $$;
             create constraint trigger trap after {} initially deferred for each row when ({condition}) execute function trap();
             select pg_advisory_lock(1)",
            operation.replace("{schema}", &self.schema)
        );
        let mut blocker = self.database.acquire().await.unwrap().detach();
        blocker.execute(sqlx::raw_sql(AssertSqlSafe(trap))).await.unwrap();

        let runtime = self.start();
        until(
            async || self.scalar(format!("select count(*) {BLOCKED}")).await > 0 || self.is_finished().await,
            |is_there| *is_there,
        )
        .await;
        stop(runtime).await;
        if !commits {
            self.scalar(format!("select count(pg_terminate_backend(pid, 10000)) {BLOCKED}")).await;
        }
    }

    async fn is_finished(&self) -> bool {
        self.stream.backlog(&self.consumer).await.unwrap().messages == 0
            && self.count("state in ('pending', 'running')").await == 0
    }

    async fn count(&self, condition: &str) -> i64 {
        self.scalar(format!("select count(*) from {}.actions where {condition}", self.schema)).await
    }

    async fn scalar(&self, sql: String) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&self.database).await.unwrap()
    }
}

/// Drops every task where it stands, and so every connection.
async fn stop(runtime: Runtime) {
    tokio::task::spawn_blocking(move || drop(runtime)).await.unwrap();
}
