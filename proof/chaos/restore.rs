//! Restores one ledger from a dump, as an operator would, and tells nobody.

use std::{fs, process::Command, time::Duration};

use anyhow::ensure;
use tokio::time::sleep;

use crate::{cluster::Cluster, faults::persist};

pub async fn run(cluster: &Cluster, service: &str, age: Duration) -> anyhow::Result<()> {
    // The SQL effect's table goes back with its ledger. So would a change of its rules, or the inbox's record of a replay,
    // and those faults wait for this lock.
    let is_sql = service == "credits";
    let _replica = if is_sql || service == "inbox" { Some(cluster.services[service][0].lock().await) } else { None };
    let schema = if service == "inbox" { "hooklatch_inbox".to_owned() } else { format!("hooklatch_effect_{service}") };
    let schemas = Vec::from_iter([&*schema].into_iter().chain(is_sql.then_some("shop")));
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
    persist(|| {
        let mut command = client("psql");
        command.args(["--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1", "--command"]);
        command.arg(format!("drop schema {} cascade", schemas.join(", "))).arg("--file").arg(&dump);
        succeed(command)
    })
    .await?;
    Ok(fs::remove_file(dump)?)
}

async fn succeed(command: Command) -> anyhow::Result<()> {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
