//! Changes of the rules and of the program, and replays.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::ensure;
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::sleep;

use super::{HasStruck, processes::restart};
use crate::{
    cluster::{Cluster, Rules},
    patience::persist,
    sender::Sender,
};

/// Starts a replay of the last seconds' events, and returns once it has brought some to every effect.
pub async fn replay(cluster: &Cluster) -> HasStruck {
    // A failover or a restore of the inbox would forget the replay.
    let _kept = (cluster.timeline.read().await, cluster.services["inbox"][0].lock().await);
    let request = json!({ "filter": { "since": "8s" }, "note": "the crash campaign" });
    let replay = persist(|| cluster.admin("replays", Some(&request))).await?;
    let path = format!("replays/{}", replay["id"].as_str().unwrap_or_default());
    persist(|| async {
        let replay = cluster.admin(&path, None).await?;
        ensure!(replay["state"] == "done" || replay["progress"]["handled"] != 0, "the replay has not begun");
        Ok(replay["progress"]["handled"] != 0)
    })
    .await
}

pub async fn change_rules(cluster: &Cluster, pause: Duration) -> HasStruck {
    roll_out(cluster, "credits", |rules| rules.generation += 1, pause).await
}

/// The replay then plans events again whose actions are done, waiting or in doubt under the old version.
pub async fn raise_version(cluster: &Cluster, pause: Duration) -> HasStruck {
    Ok(roll_out(cluster, "ordered", |rules| rules.version += 1, pause).await? && replay(cluster).await?)
}

/// As a rolling upgrade does: `migrate`, and then one replica after the other, with traffic going on.
async fn roll_out(cluster: &Cluster, effect: &str, change: fn(&mut Rules), pause: Duration) -> HasStruck {
    let (_timeline, [first, second]) = (cluster.timeline.read().await, &cluster.services[effect]);
    let (mut replicas, _turn) = ([first.lock().await, second.lock().await], cluster.migrating.lock().await);
    let manifests = format!("select count(*) from hooklatch_effect_{effect}.manifest_history");
    let (before, mut rules) = (cluster.number(&manifests).await?, cluster.rules());
    change(&mut rules);
    persist(|| cluster.migrate(rules)).await?;
    for replica in &mut replicas {
        sleep(pause).await;
        restart(replica).await?;
    }
    Ok(cluster.number(&manifests).await? > before)
}

/// Follows the changelog: `migrate` with the old services still running, and then a restart of each.
pub async fn upgrade(cluster: &Cluster, sender: &Sender) -> HasStruck {
    let (events, accepted) =
        (cluster.number("select count(*) from hooklatch_inbox.events").await?, sender.accepted.load(Relaxed));
    cluster.install_new_program()?;
    cluster.migrate(cluster.rules()).await?;
    let was_amid_traffic = sender.accepted.load(Relaxed) > accepted;
    for replica in 0..2 {
        try_join_all(cluster.services.values().map(async |service| restart(&mut *service[replica].lock().await).await))
            .await?;
    }
    ensure!(events > 0 && was_amid_traffic, "there was nothing to upgrade, or no traffic");
    Ok(true)
}
