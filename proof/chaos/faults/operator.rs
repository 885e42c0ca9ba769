//! What an operator does amid the other faults: decisions, erasures and imports. Pruning is here too.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::Context;
use serde_json::{Map, Value, json};
use sqlx::AssertSqlSafe;
use tokio::time::sleep;

use super::{HasStruck, processes};
use crate::{
    cluster::{CONSUMERS, Cluster, Server, schema},
    evidence,
    link::Trouble,
    patience::persist,
    sender::Sender,
    traffic::{Delivery, Kind, Route},
};

const NOTE: &str = "the crash campaign";

/// No attempt is on its way for longer, through a frozen process and a stalled link.
const LANDING_TIME: Duration = Duration::from_secs(15);

/// What the operator has ruled out, which the checker has to know.
#[derive(Clone, Default)]
pub struct Interventions {
    /// By destination, the invoices that must not arrive there.
    pub dismissed: BTreeMap<&'static str, HashSet<String>>,
    /// The customers and subscriptions of erased people.
    pub erased: HashSet<String>,
}

/// Follows the runbook: what is at the destination is marked done, and the rest is redone or dismissed.
pub async fn resolve_unknown(cluster: &Cluster, sender: &Sender) -> HasStruck {
    let unknown =
        [("mail", list(cluster, "mail", "unknown").await?), ("plain", list(cluster, "plain", "unknown").await?)];
    if unknown.iter().all(|(_, actions)| actions.is_empty()) {
        cluster.links[&Server::Http].suffer(Trouble::LoseReplies, Duration::from_secs(1)).await;
        return Ok(false);
    }
    sleep(LANDING_TIME).await;
    let (_remembered, mut changed) = (cluster.forgetting.write().await, 0);
    for (effect, actions) in unknown {
        let arrivals = evidence::arrivals(cluster, effect).await?;
        let has_arrived = |action: &Value| arrivals.iter().any(|(object, _)| *object == invoice(sender, action));
        let (arrived, absent): (Vec<_>, Vec<_>) = actions.into_iter().partition(has_arrived);
        let (dismissed, redone) = absent.split_at(absent.len() / 3);
        for (decision, actions) in [("mark-done", &*arrived), ("redo", redone), ("dismiss", dismissed)] {
            changed += decide(cluster, sender, effect, decision, actions).await?;
        }
        await_marks(cluster, effect).await?;
    }
    Ok(changed > 0)
}

/// Pauses an effect, dismisses some of what then waits, and resumes it.
pub async fn dismiss(cluster: &Cluster, sender: &Sender, effect: &'static str) -> HasStruck {
    let (_remembered, note) = (cluster.forgetting.write().await, json!({ "note": NOTE }));
    let [pause, resume] = ["pause", "resume"].map(|verb| format!("effects/{effect}/{verb}"));
    persist(|| cluster.admin(&pause, Some(&note))).await?;
    sleep(Duration::from_secs(1)).await;
    let waiting = list(cluster, effect, "pending").await?;
    let changed = decide(cluster, sender, effect, "dismiss", &waiting[..waiting.len().min(5)]).await?;
    persist(|| cluster.admin(&resume, Some(&note))).await?;
    await_marks(cluster, effect).await.map(|()| changed > 0)
}

/// Erases a customer and a subscriber whose events are still coming.
pub async fn erase(cluster: &Cluster, sender: &Sender) -> HasStruck {
    let (_remembered, mut events) = (cluster.forgetting.write().await, 0);
    let recent = sender.log_from(sender.logged().saturating_sub(200));
    for kind in [Kind::Customer, Kind::Subscription] {
        let Some(delivery) = recent.iter().find(|delivery| delivery.kind == kind) else { continue };
        let request =
            json!({ "subject": delivery.subject(), "source": delivery.source(), "dry_run": false, "note": NOTE });
        events += persist(|| cluster.admin("erasures", Some(&request))).await?["events"].as_u64().unwrap_or_default();
        cluster.interventions.lock().unwrap().erased.insert(delivery.object.clone());
    }
    for consumer in CONSUMERS {
        await_marks(cluster, consumer).await?;
    }
    Ok(events > 0)
}

/// Imports invoices whose receipts another system has sent, and then has their events come.
pub async fn import(cluster: &Cluster, sender: &Sender, number: u32) -> HasStruck {
    let invoice = |value| Delivery {
        event: format!("evt_imported_{number}_{value}"),
        kind: Kind::Invoice,
        route: Route::Imported,
        object: format!("in_imported_{number}_{value}"),
        position: 0,
        value,
        generation: 0,
    };
    let invoices = Vec::from_iter((0..20).map(invoice));
    let rows = Vec::from_iter(invoices.iter().map(|invoice| json!({ "values": [invoice.object] })));
    let request = json!({ "effect": "mail", "rule": "receipt", "rows": rows, "dry_run": false, "note": NOTE });
    let remembered = cluster.forgetting.write().await;
    let answer = persist(|| cluster.admin("imports", Some(&request))).await?;
    await_marks(cluster, "mail").await?;
    drop(remembered);
    let keys: u64 = ["added", "known"].iter().filter_map(|count| answer[count].as_u64()).sum();
    sender.send_all(cluster, invoices).await.map(|()| keys == 20)
}

/// Makes an effect's newest history 140 days old, and waits until it has been pruned. Its events go on coming again.
pub async fn prune(cluster: &Cluster, effect: &str) -> HasStruck {
    let schema = schema(effect);
    let age = |table| {
        format!(
            "update {schema}.{table} set filed_at = filed_at - interval '140 days'
             where filed_at between now() - interval '10 s' and now() - interval '1 s'"
        )
    };
    let partitions = format!("select {schema}.add_partitions(now() - interval '141 days')");
    persist(|| async { Ok(sqlx::query(AssertSqlSafe(&*partitions)).execute(&cluster.database).await?) }).await?;
    let aged =
        format!("with keys as ({}), rows as ({} returning 1) select count(*) from rows", age("keys"), age("history"));
    let aged = cluster.number(&aged).await?;
    let expired = format!("select count(*) from {schema}.history where filed_at < now() - interval '130 days'");
    persist(|| async {
        // A process prunes as it starts.
        processes::restart(&mut *cluster.services[effect][1].lock().await).await?;
        sleep(Duration::from_secs(3)).await;
        (cluster.number(&expired).await? == 0).then_some(()).context("the expired history is still there")
    })
    .await?;
    Ok(aged > 0)
}

async fn list(cluster: &Cluster, effect: &str, state: &str) -> anyhow::Result<Vec<Value>> {
    let path = format!("actions?effect={effect}&state={state}&limit=200");
    Ok(serde_json::from_value(persist(|| cluster.admin(&path, None)).await?["items"].take())?)
}

fn invoice(sender: &Sender, action: &Value) -> String {
    sender.invoice_of(action["event_id"].as_str().unwrap_or_default())
}

/// Gives how many actions it changed. The others have changed since they were listed.
async fn decide(
    cluster: &Cluster,
    sender: &Sender,
    effect: &'static str,
    decision: &str,
    actions: &[Value],
) -> anyhow::Result<usize> {
    let version = |action: &Value| (action["key"].as_str().unwrap_or_default().to_owned(), action["version"].clone());
    let versions = Map::from_iter(actions.iter().map(version));
    let request = json!({
        "id": format!("{:032x}", rand::random::<u128>()), "effect": effect, "keys": Vec::from_iter(versions.keys()),
        "versions": versions, "decision": decision, "note": NOTE
    });
    let answer = persist(|| cluster.admin("actions/resolve", Some(&request))).await?;
    let is_changed = |action: &&Value| answer["changed"].as_array().is_some_and(|keys| keys.contains(&action["key"]));
    let changed = Vec::from_iter(actions.iter().filter(is_changed).map(|action| invoice(sender, action)));
    let count = changed.len();
    if decision == "dismiss" {
        cluster.interventions.lock().unwrap().dismissed.entry(effect).or_default().extend(changed);
    }
    Ok(count)
}

/// A decision outlasts a restore once its mark is on the stream.
async fn await_marks(cluster: &Cluster, service: &str) -> anyhow::Result<()> {
    let marks = format!("{}.marks", schema(service));
    let last = cluster.number(&format!("select coalesce(max(number), 0) from {marks}")).await?;
    let waiting = format!("select count(*) from {marks} where number <= {last}");
    persist(|| async { (cluster.number(&waiting).await? == 0).then_some(()).context("a mark has not been relayed") })
        .await
}
