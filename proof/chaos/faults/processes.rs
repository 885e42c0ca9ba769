//! Faults that end or stop a process.

use std::{fs, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use anyhow::{bail, ensure};
use local::{Daemon, Signal};
use nix::{sys::signal, unistd::Pid};
use tokio::time::sleep;

use super::HasStruck;
use crate::cluster::Cluster;

/// Nothing restarts a process that ends by itself: that is a finding.
pub fn alive(daemon: &mut Daemon) -> anyhow::Result<&mut Daemon> {
    if let Some(status) = daemon.exit_status() {
        bail!("a process ended by itself, with {status}. Its last line: {}", daemon.log().lines().last().unwrap_or(""));
    }
    Ok(daemon)
}

fn end_at_once(daemon: &mut Daemon) -> HasStruck {
    Ok(alive(daemon)?.end(Signal::SIGKILL).and_then(|status| status.signal()) == Some(Signal::SIGKILL as i32))
}

pub async fn kill(service: &mut Daemon, downtime: Duration) -> HasStruck {
    let was_killed = end_at_once(service)?;
    sleep(downtime).await;
    service.start().map(|()| was_killed)
}

pub async fn freeze(daemon: &mut Daemon, time: Duration) -> HasStruck {
    alive(daemon)?.signal(Signal::SIGSTOP);
    sleep(time).await;
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id().unwrap_or_default()))?;
    daemon.signal(Signal::SIGCONT);
    Ok(status.contains("T (stopped)"))
}

pub async fn crash_broker(cluster: &Cluster) -> HasStruck {
    let mut broker = cluster.broker.lock().await;
    let was_killed = end_at_once(&mut broker)?;
    broker.start_until(cluster.kind.ready()).await.map(|()| was_killed)
}

pub async fn crash_postgres(postgres: &mut Daemon) -> HasStruck {
    let recoveries = |postgres: &Daemon| postgres.log().matches("automatic recovery in progress").count();
    let before = recoveries(postgres);
    // Stopped first, so that it starts no more backends, and the IDs of those that it has stay theirs.
    alive(postgres)?.signal(Signal::SIGSTOP);
    for backend in postgres.id().into_iter().flat_map(hooklatch_proof::children) {
        let _ = signal::kill(Pid::from_raw(backend as i32), Signal::SIGKILL);
    }
    postgres.end(Signal::SIGKILL);
    // It refuses to start while a dying backend still has the shared memory.
    for _ in 0..50 {
        if postgres.start_until("ready to accept connections").await.is_ok() {
            return Ok(recoveries(postgres) > before);
        }
        sleep(Duration::from_millis(100)).await;
    }
    bail!("PostgreSQL did not start again")
}

/// Restarts a service in good order, as a rolling upgrade does.
pub async fn restart(service: &mut Daemon) -> anyhow::Result<()> {
    alive(service)?.signal(Signal::SIGTERM);
    while service.exit_status().is_none() {
        sleep(Duration::from_millis(20)).await;
    }
    // One that had only just started is ended by the signal itself.
    let is_clean = |status: ExitStatus| status.success() || status.signal() == Some(Signal::SIGTERM as i32);
    ensure!(service.exit_status().is_some_and(is_clean), "it stopped with {:?}", service.exit_status());
    service.start()
}
