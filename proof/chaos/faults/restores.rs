//! Faults in which PostgreSQL or the broker forgets what it has acknowledged. Nobody tells hooklatch.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use local::Signal;
use tokio::time::sleep;

use super::{HasStruck, alive};
use crate::{
    cluster::{Cluster, schema},
    patience::persist,
    sender::{self, Sender},
};

/// A query for when the newest message that a ledger has read was stored, in microseconds since 1970.
fn read_until(service: &str) -> String {
    format!("select coalesce(extract(epoch from max(last_at)) * 1000000, 0)::bigint from {}.positions", schema(service))
}

/// Waits until the ledger has something to forget. A restore before that would miss, and only start its recovery over.
async fn await_reading(cluster: &Cluster, service: &str) -> anyhow::Result<()> {
    await_reading_past(cluster, service, cluster.number(&read_until(service)).await?).await
}

async fn await_reading_past(cluster: &Cluster, service: &str, until: i64) -> anyhow::Result<()> {
    persist(|| async { (cluster.number(&read_until(service)).await? > until).then_some(()).context("nothing is read") })
        .await
}

/// Restores one ledger from a dump, as an operator would.
pub async fn ledger(cluster: &Cluster, service: &'static str, age: Duration) -> HasStruck {
    let _timeline = cluster.timeline.read().await;
    // A change of rules would go back with its ledger, as would the inbox's record of a replay. Those wait for this lock.
    let can_change = ["credits", "ordered", "inbox"].contains(&service);
    let _replica = if can_change { Some(cluster.services[service][0].lock().await) } else { None };
    // The SQL effect's table goes back with its ledger.
    let schemas = Vec::from_iter([schema(service)].into_iter().chain((service == "credits").then(|| "shop".into())));
    let dump = cluster.folder().join(format!("{service}-{}.sql", rand::random::<u32>()));

    let client = |name: &str| {
        let mut command = Command::new(cluster.clients.join(name));
        command.arg("--dbname").arg(&cluster.database_url);
        command
    };
    persist(|| {
        let mut command = client("pg_dump");
        command.args(schemas.iter().map(|schema| format!("--schema={schema}"))).arg("--file").arg(&dump);
        succeed(command)
    })
    .await?;
    sleep(age).await;
    await_reading(cluster, service).await?;

    let _forgetting = cluster.forgetting.read().await;
    let (before, since) = (cluster.number(&read_until(service)).await?, Instant::now());
    let restore = persist(|| {
        let mut command = client("psql");
        command.env("PGAPPNAME", format!("restore {service}"));
        command.args(["--no-psqlrc", "--quiet", "--tuples-only", "--single-transaction", "--set=ON_ERROR_STOP=1"]);
        command.arg("--command").arg(format!("drop schema {} cascade", schemas.join(", ")));
        command.arg("--file").arg(&dump).arg("--command").arg(read_until(service));
        succeed(command)
    });
    let printed = tokio::select! {
        printed = restore => printed?,
        error = make_way(cluster, service) => return Err(error),
    };
    cluster.receiver.note_restore(Some(service), since);
    fs::remove_file(dump)?;
    Ok(printed.split_whitespace().last().unwrap_or_default().parse::<i64>()? < before)
}

/// Ends the sessions of hooklatch that a restore waits for. It would otherwise deadlock with them again and again.
async fn make_way(cluster: &Cluster, service: &str) -> anyhow::Error {
    let end = format!(
        "select count(pg_terminate_backend(pid)) from pg_stat_activity where application_name like 'hooklatch%' and pid in (
            select unnest(pg_blocking_pids(pid)) from pg_stat_activity
            where application_name = 'restore {service}' and wait_event_type = 'Lock')"
    );
    loop {
        sleep(Duration::from_millis(100)).await;
        if let Err(error) = cluster.number(&end).await {
            return error;
        }
    }
}

/// Loses PostgreSQL, and promotes a replica that lagged.
pub async fn fail_over(cluster: &Cluster, lag: Duration) -> HasStruck {
    let _timeline = cluster.timeline.write().await;
    let postgres = cluster.postgres.clone().lock_owned().await;
    let mut postgres = tokio::task::spawn_blocking(|| postgres.make_replica().map(|()| postgres)).await??;
    sleep(lag).await;
    await_reading(cluster, "inbox").await?;

    let _forgetting = cluster.forgetting.read().await;
    let (before, since) = (cluster.number(&read_until("inbox")).await?, Instant::now());
    postgres.fail_over().await?;
    cluster.receiver.note_restore(None, since);
    let after = cluster.number(&read_until("inbox")).await?;
    cluster.number("select (not pg_is_in_recovery() or pg_promote())::int::bigint").await?;
    Ok(after < before)
}

/// Puts the broker's store back to a copy. Its newest events are then gone, so hooklatch has to report a gap, after which
/// the provider sends them again.
pub async fn broker(cluster: &Cluster, sender: &Sender, age: Duration) -> HasStruck {
    let _timeline = cluster.timeline.write().await;
    await_reading(cluster, "inbox").await?;
    // The application cannot send its events again, so none is to be on its way.
    persist(|| cluster.ensure_empty_outbox()).await?;
    let (store, copy) = (cluster.folder().join("broker"), cluster.folder().join("broker-copy"));
    let (store, mut broker) = (store.join(cluster.kind.store()), cluster.broker.lock().await);

    let first = sender.logged();
    alive(&mut broker)?.signal(Signal::SIGSTOP);
    let mut command = Command::new("cp");
    command.arg("--archive").args([&store, &copy]);
    succeed(command).await?;
    let copied_at = (hooklatch_proof::now() * 1e6) as i64;
    broker.signal(Signal::SIGCONT);
    sleep(age).await;
    await_reading_past(cluster, "inbox", copied_at).await?;

    let gaps = cluster.number(GAPS).await?;
    alive(&mut broker)?.end(Signal::SIGKILL);
    fs::remove_dir_all(&store)?;
    fs::rename(copy, store)?;
    // After this time, no answer to a lost delivery is still on its way.
    let (started, ()) = tokio::join!(broker.start_until(cluster.kind.ready()), sleep(sender::TIMEOUT));
    started?;
    let lost = sender.log_from(first);
    drop(broker);

    persist(|| async { (cluster.number(GAPS).await? > gaps).then_some(()).context("the inbox has reported no gap") })
        .await?;
    sender.send_all(cluster, lost).await.map(|()| true)
}

const GAPS: &str = "select count(*) from hooklatch_inbox.gaps where kind = 'truncated'";

/// Gives what the command has printed.
async fn succeed(command: Command) -> anyhow::Result<String> {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
