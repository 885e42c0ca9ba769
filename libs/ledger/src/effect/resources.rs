use std::collections::{HashMap, HashSet};

use envelope::Key;
use jiff::Timestamp;
use sqlx::types::Json;

use super::{Action, Heads};
use crate::{Error, Time, Transaction, column};

/// The heads of the actions' resources, locked until the transaction ends.
pub async fn lock(tx: &mut Transaction, actions: &[Action]) -> Result<HashMap<Key, Heads>, Error> {
    fetch(tx, actions, include_str!("../../sql/resources_lock.sql")).await
}

pub async fn read(tx: &mut Transaction, actions: &[Action]) -> Result<HashMap<Key, Heads>, Error> {
    fetch(tx, actions, "select resource, heads from {schema}.resources where resource = any ($1)").await
}

async fn fetch(tx: &mut Transaction, actions: &[Action], sql: &'static str) -> Result<HashMap<Key, Heads>, Error> {
    let keys: Vec<Key> = actions.iter().filter_map(|action| action.resource).collect();
    if keys.is_empty() {
        return Ok(HashMap::new());
    }
    let rows = tx.query_as::<(Key, Json<Heads>)>(sql).bind(keys).fetch_all(&mut **tx).await?;
    Ok(rows.into_iter().map(|(key, heads)| (key, heads.0)).collect())
}

/// Stores those of `heads` that differ from `before`.
pub async fn save_changed(
    tx: &mut Transaction,
    before: &HashMap<Key, Heads>,
    heads: &HashMap<Key, Heads>,
    now: Timestamp,
) -> Result<(), Error> {
    let changed = heads.iter().filter(|(key, heads)| before.get(key) != Some(heads)).map(|(key, heads)| (*key, heads));
    save(tx, &Vec::from_iter(changed), now).await
}

/// Stores new heads, and has the held actions of those resources judged again.
pub async fn save(tx: &mut Transaction, changed: &[(Key, &Heads)], now: Timestamp) -> Result<(), Error> {
    if changed.is_empty() {
        return Ok(());
    }
    tx.query(include_str!("../../sql/resources_save.sql"))
        .bind(column(changed, |(key, _)| *key))
        .bind(column(changed, |(_, heads)| serde_json::json!(heads).to_string()))
        .bind(Time(now))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Which of these resources have a running action. The answer holds only for those that are locked.
pub async fn busy(tx: &mut Transaction, resources: Vec<Key>) -> Result<HashSet<Key>, Error> {
    if resources.is_empty() {
        return Ok(HashSet::new());
    }
    let query =
        tx.query_scalar("select resource from {schema}.actions where state = 'running' and resource = any ($1)");
    Ok(query.bind(resources).fetch_all(&mut **tx).await?.into_iter().collect())
}
