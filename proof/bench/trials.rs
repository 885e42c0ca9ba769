//! The measurements. Each adds its figures to the results.

use std::{fs, path::Path, time::Duration};

use local::Daemon;

use crate::{
    results::{Results, quantile},
    systems::{Bench, Running, System},
    usage,
};

pub const ROUND_TRIPS: &str = "Round trips to PostgreSQL for a claim";

const RATE: f64 = 2000.0;

/// A rate that the workflow engines keep up with. At 2,000 a second their queues only grow.
const ENGINE_RATE: f64 = 200.0;

/// Long enough for Node and Java to have compiled their hot code.
async fn warm_up(running: &mut Running, system: System, effects: bool) -> anyhow::Result<()> {
    let (events, _) = running.send(if system.is_engine() { 2000 } else { 30_000 }, 64, None).await?;
    if effects {
        running.finish(&events).await?;
    }
    // Or the kernel would write out the warm-up's files, and the last system's, under this one's syncs.
    anyhow::ensure!(tokio::process::Command::new("sync").status().await?.success(), "`sync` failed");
    Ok(())
}

fn ids(daemons: &[Daemon]) -> Vec<u32> {
    daemons.iter().filter_map(Daemon::id).collect()
}

/// The CPU seconds so far of the system's own processes, its broker, PostgreSQL and the sender.
fn cpu(bench: &Bench, running: &Running) -> [(&'static str, f64); 4] {
    let total = |daemons| ids(daemons).into_iter().map(usage::cpu).sum::<f64>();
    [
        ("own", total(&running.processes)),
        ("broker", total(running.broker.as_slice())),
        ("PostgreSQL", total(std::slice::from_ref(&bench.postgres.daemon)) - usage::cpu(running.database.checker)),
        ("sender", usage::sender_cpu()),
    ]
}

pub async fn throughput(bench: &Bench, system: System, events: u64, results: &mut Results) -> anyhow::Result<()> {
    let (mut running, name) = (bench.start(system, "trial", true).await?, system.name());
    warm_up(&mut running, system, true).await?;
    let count = if system.is_engine() { (events / 40).next_multiple_of(1000) } else { events };
    for (connections, table) in [(64, "64 connections"), (256, "256 connections")] {
        let (before, groups) = (cpu(bench, &running), [ids(&running.processes), ids(running.broker.as_slice())]);
        let work = async {
            let (events, sent) = running.send(count, connections, None).await?;
            anyhow::Ok((running.finish(&events).await?, sent))
        };
        let (work, [own, broker]) = usage::peak_memory(groups, work).await;
        let (finished, sent) = work?;
        results.add(table, name, "effects/s", count as f64 / (finished - sent.started));
        results.add(table, name, "accepted/s", sent.deliveries as f64 / (sent.ended - sent.started));
        if connections == 256 {
            for ((part, after), (_, before)) in cpu(bench, &running).into_iter().zip(before) {
                results.add("CPU per event, µs", name, part, (after - before) * 1e6 / count as f64);
            }
            results.add("Peak memory, MiB", name, "own", own);
            results.add("Peak memory, MiB", name, "broker", broker);
        }
    }
    // With so few events, the size would be that of empty tables and preallocated files.
    if system.is_engine() {
        return Ok(());
    }
    let (database, table) = (running.database.size().await?, "Disk per event, bytes");
    results.add(table, name, "PostgreSQL", database / running.events as f64);
    results.add(table, name, "broker", size(&running.folder.join("broker")) / running.events as f64);
    Ok(())
}

pub async fn ingress(bench: &Bench, system: System, events: u64, results: &mut Results) -> anyhow::Result<()> {
    let mut running = bench.start(system, "trial", false).await?;
    warm_up(&mut running, system, false).await?;
    let (_, sent) = running.send(events, 256, None).await?;
    running.verify_kept().await?;
    results.add("Ingress alone", system.name(), "accepted/s", sent.deliveries as f64 / (sent.ended - sent.started));
    Ok(())
}

pub async fn latency(bench: &Bench, system: System, results: &mut Results) -> anyhow::Result<()> {
    let mut running = bench.start(system, "trial", true).await?;
    warm_up(&mut running, system, true).await?;
    let (rate, table) = match system.is_engine() {
        true => (ENGINE_RATE, "Latency at 200 deliveries/s, ms"),
        false => (RATE, "Latency at 2,000 deliveries/s, ms"),
    };
    let (events, sent) = running.send((rate as u64 * 18).next_multiple_of(1000), 64, Some(rate)).await?;
    running.finish(&events).await?;
    let commits = running.database.commit_times("payments", &events).await?;
    let effects = Vec::from_iter(commits.into_iter().map(|(event, at)| at - sent.first_sent[&(event as u64)]));
    for (column, times, share) in [
        ("answer p50", &sent.acknowledgements, 0.5),
        ("answer p99", &sent.acknowledgements, 0.99),
        ("effect p50", &effects, 0.5),
        ("effect p99", &effects, 0.99),
    ] {
        results.add(table, system.name(), column, quantile(times, share) * 1000.0);
    }
    Ok(())
}

/// PostgreSQL's log has a line for each round trip. Logging takes time, so nothing is timed here.
pub async fn round_trips(bench: &Bench, results: &mut Results) -> anyhow::Result<()> {
    let mut running = bench.start(System::Nats, "trial", false).await?;
    let settings =
        "alter database trial set log_statement = 'all'; alter database trial set log_parameter_max_length = 0";
    running.database.execute(settings).await?;
    running.start_consumers().await?;
    let (events, _) = running.send(20_000, 256, None).await?;
    running.finish(&events).await?;
    let transactions = bench.postgres.logged_transactions();
    for (row, schema) in [("inbox", "hooklatch_inbox"), ("effect", "hooklatch_effect_payments")] {
        let is_claim = |statements: &&Vec<String>| statements.concat().contains(&format!("insert into {schema}.keys"));
        let counts = Vec::from_iter(transactions.iter().filter(is_claim).map(|statements| statements.len() as f64));
        results.add(ROUND_TRIPS, row, "median", quantile(&counts, 0.5));
        results.add(ROUND_TRIPS, row, "most", quantile(&counts, 1.0));
    }
    Ok(())
}

pub async fn idle(bench: &Bench, system: System, results: &mut Results) -> anyhow::Result<()> {
    const TIME: Duration = Duration::from_secs(20);
    let mut running = bench.start(system, "trial", true).await?;
    let (events, _) = running.send(1000, 8, None).await?;
    running.finish(&events).await?;
    running.database.execute("checkpoint").await?;
    let before = cpu(bench, &running);
    tokio::time::sleep(TIME).await;
    for ((part, after), (_, before)) in cpu(bench, &running).into_iter().zip(before).take(3) {
        results.add("Idle, % of a core", system.name(), part, (after - before) * 100.0 / TIME.as_secs_f64());
    }
    Ok(())
}

/// Two installations take turns, so that the machine's drift falls on both. Each gets the first fifth of its history
/// as a backlog.
pub async fn history(bench: &Bench, large: u64, events: u64, rounds: u32, results: &mut Results) -> anyhow::Result<()> {
    let mut installations = Vec::new();
    for (name, history) in [("small", large / 10), ("large", large)] {
        let mut running = bench.start(System::Nats, name, false).await?;
        let (backlog, _) = running.send(history / 5, 256, None).await?;
        let started = hooklatch_proof::now();
        running.start_consumers().await?;
        let (drained, [memory]) = usage::peak_memory([ids(&running.processes[1..])], running.finish(&backlog)).await;
        let (drained, row) = (drained?, format!("{} events", backlog.end));
        results.add("Draining a backlog", &row, "effects/s", backlog.end as f64 / (drained - started));
        results.add("Draining a backlog", &row, "peak MiB", memory);

        // The middle round then starts at the named size.
        let rest = (history - backlog.end).saturating_sub(events * u64::from(rounds / 2)).max(1000);
        let (rest, _) = running.send(rest, 256, None).await?;
        running.finish(&rest).await?;
        // Old history has been vacuumed. Otherwise the first round would pay for that.
        running.database.execute("vacuum analyze").await?;
        installations.push((name, running));
    }
    for _ in 0..rounds {
        for (row, running) in &mut installations {
            // The worst moment for a large index: each page that is touched goes whole into the log.
            running.database.execute("checkpoint").await?;
            let (range, sent) = running.send(events, 256, None).await?;
            results.add("History", row, "effects/s", events as f64 / (running.finish(&range).await? - sent.started));
        }
    }
    Ok(())
}

/// The bytes that the files under `path` take on the disk.
fn size(path: &Path) -> f64 {
    use std::os::unix::fs::MetadataExt;
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0.0, |file| file.blocks() as f64 * 512.0),
    }
}
