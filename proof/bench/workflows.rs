//! A chain of three steps, each of which writes a row once the one before has; and what waiting actions cost.

use std::time::Duration;

use crate::{
    results::{Results, quantile},
    systems::{Bench, Running, System},
    usage,
};

pub const CHAIN: &str = "A chain of three steps";
const WAITING: &str = "Beside waiting actions";

/// The last step writes `payments`, as the one effect of the other trials does.
pub const TABLES: &str =
    "create table step_1 (like payments including all); create table step_2 (like payments including all)";

pub async fn chain(bench: &Bench, system: System, events: u64, results: &mut Results) -> anyhow::Result<()> {
    let mut running = bench.start_chain(system).await?;
    let counts = if system.is_engine() { [2000, (events / 20).next_multiple_of(1000)] } else { [10_000, events] };
    let mut speed = 0.0;
    // The first is the warm-up.
    for count in counts {
        let (range, sent) = running.send(count, 256, None).await?;
        speed = count as f64 / (running.finish(&range).await? - sent.started);
    }
    results.add(CHAIN, system.name(), "chains/s", speed);

    let (range, sent) = running.send(2000, 64, Some(200.0)).await?;
    running.finish(&range).await?;
    let mut before = sent.first_sent;
    for (table, column) in [("step_1", "step 1, ms"), ("step_2", "step 2, ms"), ("payments", "step 3, ms")] {
        let once = format!("select count(*) from {table} where applied = 1");
        running.database.await_number(&once, running.events, Duration::from_secs(1)).await?;
        let commits = running.database.commit_times(table, &range).await?.into_iter();
        let added = commits.filter_map(|(event, at)| Some(at - before.insert(event as u64, at)?));
        results.add(CHAIN, system.name(), column, quantile(&Vec::from_iter(added), 0.5) * 1000.0);
    }
    Ok(())
}

/// One effect gets live events, then `waiting` events that wait for three days unless they are cancelled, and live ones again.
pub async fn waiting(bench: &Bench, waiting: u64, events: u64, results: &mut Results) -> anyhow::Result<()> {
    let (first, end) = (4 * events, 4 * events + waiting);
    let rule = |name, when: String, more| {
        format!(
            "[[effects.mixed.rules]]\nname = '{name}'\nsource = 'billing'\ntypes = ['payment_intent.succeeded']\nwhen = '{when}'\n\
             statement = 'insert into public.payments values ($1, $2, $3)'\n{more}\n\
             params = ['body.data.object.id', 'body.data.object.customer', 'body.data.object.amount']\n"
        )
    };
    let waits = format!("body.data.object.amount >= {first} and body.data.object.amount < {end}");
    let later = "delay = '3d'\ncancel_on = [{ types = ['charge.refunded'], key = 'body.id' }]";
    let rules = rule("live", format!("not ({waits})"), "") + &rule("later", waits, later);
    let mut running = bench.start_with("", &format!("[effects.mixed]\nkind = 'sql'\n{rules}"), None).await?;
    running.serve("effect mixed", "effect").await?;

    beside(bench, &mut running, "none", events, results).await?;
    running.send(waiting, 256, None).await?;
    running
        .database
        .await_number("select count(*) from hooklatch_effect_mixed.work", waiting, Duration::from_secs(5))
        .await?;
    // Actions that have waited for days have been vacuumed.
    running.database.execute("vacuum analyze").await?;
    running.database.execute("checkpoint").await?;
    beside(bench, &mut running, &waiting.to_string(), events, results).await
}

/// Sends four times `events`, of which the first are a warm-up.
async fn beside(
    bench: &Bench,
    running: &mut Running,
    row: &str,
    events: u64,
    results: &mut Results,
) -> anyhow::Result<()> {
    const IDLE: Duration = Duration::from_secs(20);
    for round in 0..4 {
        let (range, sent) = running.send(events, 256, None).await?;
        let finished = running.database.await_rows(&range).await?;
        if round > 0 {
            results.add(WAITING, row, "effects/s", events as f64 / (finished - sent.started));
        }
    }
    let cpu = || {
        running.processes[1..]
            .iter()
            .chain([&bench.postgres.daemon])
            .filter_map(|its| its.id())
            .map(usage::cpu)
            .sum::<f64>()
    };
    let before = cpu();
    tokio::time::sleep(IDLE).await;
    results.add(WAITING, row, "idle, % of a core", (cpu() - before) * 100.0 / IDLE.as_secs_f64());
    Ok(())
}
