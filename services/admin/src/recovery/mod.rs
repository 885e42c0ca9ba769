//! Making the ledgers agree with the world outside them.

pub mod backfills;
pub mod differences;
pub mod erasure;
pub mod imports;
pub mod reconciliations;

use std::sync::Arc;

use ledger::Transaction;
use providers::Source;
use utoipa_axum::router::OpenApiRouter;

use crate::{Admin, Error, Result};

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    backfills::router().merge(reconciliations::router()).merge(imports::router()).merge(erasure::router())
}

impl Admin {
    fn source(&self, name: &str) -> Result<&Arc<Source>> {
        self.sources.require(name).map_err(Error::NotFound)
    }
}

/// Whether the ledger has the tables of an effect that keeps its results beside them, such as `entitlement`.
async fn has_schema(tx: &mut Transaction, kind: &str) -> Result<bool> {
    Ok(ledger::manifest::current(tx).await?.schemas.contains_key(kind))
}
