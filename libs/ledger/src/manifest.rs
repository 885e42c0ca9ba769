//! What `migrate` records in a ledger about the configuration.

use std::collections::BTreeMap;

use envelope::Key;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;

use crate::{Error, Ledger, Transaction, names::Entry};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub rules_hash: Key,
    pub names: Vec<Entry>,
    /// For each source that the effect has ever read: the time before which it skips events, if any.
    pub starts: BTreeMap<String, Option<Timestamp>>,
    /// How many migrations of each kind the schema has.
    pub schemas: BTreeMap<String, usize>,
}

/// The manifest in force. It cannot change until the transaction ends, as [`record`] needs the table to itself.
pub async fn current(tx: &mut Transaction) -> Result<Manifest, Error> {
    let query = tx.query_as::<(Json<Manifest>, String)>(
        "select manifest, current_setting('synchronous_commit') from {schema}.manifests order by number desc limit 1",
    );
    match query.fetch_optional(&mut **tx).await? {
        None => Err(Error::NotMigrated),
        Some((_, commit)) if commit == "off" => {
            // A connection keeps the role's settings from when it was made, so this one would outlast their mending.
            tx.discard_connection().await;
            Err(Error::Asynchronous)
        }
        Some((manifest, _)) => Ok(manifest.0),
    }
}

/// Every manifest, oldest first. A ledger that does not exist yet has none.
pub async fn history(ledger: &Ledger) -> Result<Vec<Manifest>, Error> {
    match read_history(&mut ledger.begin().await?).await {
        Err(Error::NotMigrated) => Ok(Vec::new()),
        history => history,
    }
}

/// The history, once the claims in flight have ended. No new one starts until the transaction ends.
pub async fn lock(tx: &mut Transaction) -> Result<Vec<Manifest>, Error> {
    tx.query("lock table {schema}.manifests in access exclusive mode").execute(&mut **tx).await?;
    read_history(tx).await
}

pub async fn record(tx: &mut Transaction, manifest: &Manifest) -> Result<(), Error> {
    let query = tx.query("insert into {schema}.manifests (rules_hash, manifest) values ($1, $2)");
    query.bind(manifest.rules_hash).bind(Json(manifest)).execute(&mut **tx).await?;
    Ok(())
}

async fn read_history(tx: &mut Transaction) -> Result<Vec<Manifest>, Error> {
    let query = tx.query_scalar::<Json<Manifest>>("select manifest from {schema}.manifests order by number");
    Ok(query.fetch_all(&mut **tx).await?.into_iter().map(|manifest| manifest.0).collect())
}

/// When the ledger was made.
pub async fn began(tx: &mut Transaction) -> Result<Timestamp, Error> {
    let query = tx.query_scalar::<crate::Time>("select migrated_at from {schema}.manifests order by number limit 1");
    Ok(query.fetch_optional(&mut **tx).await?.ok_or(Error::NotMigrated)?.0)
}
