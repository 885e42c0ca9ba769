//! What trouble costs the events that it does not concern, and what marks cost. Each figure is a ratio to an undisturbed
//! measurement of the same round.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::ensure;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::{
    results::Results,
    systems::{Bench, Running},
};

pub const TROUBLE: &str = "Draining a backlog beside trouble";
pub const MARKS: &str = "An unrepeatable effect";
pub const SHARE: &str = "% of undisturbed";

/// In a small table each row is written every half second. In a large one it is written once.
const SMALL: u64 = 10_000;
const LARGE: u64 = 1_000_000;

/// A row of the results.
struct Case {
    name: &'static str,
    /// Its effects, each with the table that it updates.
    effects: &'static [(&'static str, &'static str)],
    rows: u64,
    /// What another session does first. Its connection stays open.
    trouble: &'static str,
    /// The place of the case that it is compared with.
    baseline: Option<usize>,
}

const CASES: [Case; 8] = [
    Case { name: "undisturbed", effects: &[("plain", "a")], rows: SMALL, trouble: "", baseline: None },
    Case {
        name: "one row locked",
        effects: &[("locked", "b")],
        rows: SMALL,
        trouble: "begin; select from b where id = 0 for update",
        baseline: Some(0),
    },
    Case {
        name: "1% find no row",
        effects: &[("missing", "c")],
        rows: SMALL,
        trouble: "delete from c where id = 0",
        baseline: Some(0),
    },
    Case {
        name: "two effects, separate rows",
        effects: &[("left", "d"), ("right", "e")],
        rows: SMALL,
        trouble: "",
        baseline: None,
    },
    Case {
        name: "two effects, the same rows",
        effects: &[("one", "f"), ("other", "f")],
        rows: SMALL,
        trouble: "",
        baseline: Some(3),
    },
    // Any open transaction that has written keeps PostgreSQL from using dead rows' space again.
    Case {
        name: "another row locked",
        effects: &[("beside", "g")],
        rows: SMALL,
        trouble: "insert into g values (-1); commit; begin; select from g where id = -1 for update",
        baseline: Some(0),
    },
    Case { name: "a large table", effects: &[("large", "h")], rows: LARGE, trouble: "", baseline: None },
    Case {
        name: "a large table, one row locked",
        effects: &[("largelocked", "i")],
        rows: LARGE,
        trouble: "begin; select from i where id = 0 for update",
        baseline: Some(6),
    },
];

/// Every hundredth event is for the row 0. The second of two effects goes through the rows in another order.
fn sql_effect(name: &str, table: &str, rows: u64, place: usize) -> String {
    let step = [7919, 3571][place];
    format!(
        "[effects.{name}]\nkind = 'sql'\n[[effects.{name}.rules]]\nname = 'add'\nsource = 'billing'\ntypes = ['*']\n\
         statement = 'update public.{table} set count = count + 1, total = total + $2 where id = $1'\n\
         params = ['body.data.object.amount * {step} % {rows} if body.data.object.amount % 100 else 0', 'body.data.object.amount']\n"
    )
}

/// The effects of each case in turn drain the same backlog. Every other round takes the cases backwards.
pub async fn trouble(bench: &Bench, events: u64, round: u32, results: &mut Results) -> anyhow::Result<()> {
    let (mut tables, mut effects) = (String::new(), String::new());
    let all = CASES.iter().flat_map(|case| case.effects.iter().enumerate().map(|effect| (effect, case.rows)));
    for ((place, (name, table)), rows) in all {
        effects += &sql_effect(name, table, rows, place);
        tables += &format!(
            "create table if not exists {table} (id bigint primary key, count bigint default 0, total bigint default 0);
             insert into {table} select generate_series(0, {rows} - 1) on conflict do nothing;"
        );
    }
    let mut running = bench.start_with(&tables, &effects, None).await?;
    running.send(events, 256, None).await?;

    let (mut speeds, mut order) = ([0.0; CASES.len()], Vec::from_iter(0..CASES.len()));
    if round % 2 == 1 {
        order.reverse();
    }
    for place in order {
        speeds[place] = drain(&mut running, &CASES[place], events).await?;
    }
    for (case, speed) in CASES.iter().zip(speeds) {
        results.add(TROUBLE, case.name, "effects/s", speed);
        if let Some(baseline) = case.baseline {
            results.add(TROUBLE, case.name, SHARE, 100.0 * speed / speeds[baseline]);
        }
    }
    Ok(())
}

/// Gives the actions that were done each second, from the first claim to the last commit.
async fn drain(running: &mut Running, case: &Case, events: u64) -> anyhow::Result<f64> {
    let mut other = PgConnection::connect(&running.database.url).await?;
    sqlx::raw_sql(case.trouble).execute(&mut other).await?;
    for (name, _) in case.effects {
        running.serve(&format!("effect {name}"), name).await?;
    }
    let each = if case.trouble.contains("id = 0") { events - events / 100 } else { events };
    let (done, database) = (each * case.effects.len() as u64, &mut running.database);
    for (name, _) in case.effects {
        let count =
            format!("select coalesce(sum(count), 0)::bigint from hooklatch_effect_{name}.counts where what = 'done'");
        database.await_number(&count, each, Duration::from_millis(100)).await?;
    }
    running.processes.truncate(1);
    drop(other);

    let union = |query: fn(&str, &str) -> String, operator| {
        Vec::from_iter(case.effects.iter().map(|(name, table)| query(name, table))).join(operator)
    };
    let rows = union(|_, table| format!("select '{table}', sum(count) as count from {table}"), " union ");
    database
        .await_number(&format!("select sum(count)::bigint from ({rows}) rows"), done, Duration::from_secs(1))
        .await?;
    let times = union(
        |name, _| {
            format!("select claimed_at, pg_xact_commit_timestamp(xmin) as done_at from hooklatch_effect_{name}.history")
        },
        " union all ",
    );
    let seconds = format!("select extract(epoch from max(done_at) - min(claimed_at))::float8 from ({times}) times");
    let seconds: f64 = sqlx::query_scalar(AssertSqlSafe(seconds)).fetch_one(&mut database.connection).await?;
    Ok(done as f64 / seconds)
}

/// `bench.program` must be a build in which marks can be turned off.
pub async fn marks(bench: &Bench, events: u64, round: u32, results: &mut Results) -> anyhow::Result<()> {
    let mut speeds = [0.0; 2];
    for has_marks in [round % 2 == 1, round % 2 != 1] {
        speeds[usize::from(has_marks)] = forward(bench, events, has_marks).await?;
    }
    results.add(MARKS, "without marks", "calls/s", speeds[0]);
    results.add(MARKS, "with marks", "calls/s", speeds[1]);
    results.add(MARKS, "with marks", SHARE, 100.0 * speeds[1] / speeds[0]);
    Ok(())
}

/// Gives the calls that a receiver gets each second, after the first quarter, during which the events are still being claimed.
/// The inbox runs too, as it has to read past the marks.
async fn forward(bench: &Bench, events: u64, has_marks: bool) -> anyhow::Result<f64> {
    let (listener, calls) = (tokio::net::TcpListener::bind("127.0.0.1:0").await?, Arc::new(Mutex::new(Vec::new())));
    let effect = format!(
        "[effects.app]\nkind = 'http'\nurl = 'http://{}'\ndeduplicates = false\n\
         [[effects.app.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['*']\n",
        listener.local_addr()?
    );
    let noted = calls.clone();
    let receiver = axum::Router::new().fallback(async move |_: String| noted.lock().unwrap().push(Instant::now()));
    let mut server = tokio::task::JoinSet::new();
    server.spawn(axum::serve(listener, receiver).into_future());

    let mut running = bench.start_with("", &effect, (!has_marks).then_some("marks")).await?;
    running.send(events, 256, None).await?;
    running.verify_kept().await?;
    running.serve("effect app", "effect").await?;
    let done = "select coalesce(sum(count), 0)::bigint from hooklatch_effect_app.counts where what = 'done'";
    running.database.await_number(done, events, Duration::from_millis(500)).await?;

    let marked = sqlx::query_scalar::<_, bool>("select max(marks) > 0 from hooklatch_effect_app.history");
    ensure!(
        marked.fetch_one(&mut running.database.connection).await? == has_marks,
        "marks cannot be turned off in this build; run `make bench-marks`"
    );
    let calls = calls.lock().unwrap();
    ensure!(calls.len() as u64 == events, "{} calls were made for {events} events", calls.len());
    let timed = &calls[calls.len() / 4..];
    Ok((timed.len() - 1) as f64 / (timed[timed.len() - 1] - timed[0]).as_secs_f64())
}
