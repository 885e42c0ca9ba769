//! Making the ledgers agree with the world outside them.

pub mod backfills;
pub mod differences;
pub mod erasure;
pub mod imports;
pub mod reconciliations;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ledger::effect::requests::{self, Progress};
use providers::Source;
use utoipa_axum::router::OpenApiRouter;
use uuid::Uuid;

use crate::{Admin, Effect, Error, Result};

pub(crate) fn router() -> OpenApiRouter<Arc<Admin>> {
    backfills::router().merge(reconciliations::router()).merge(imports::router()).merge(erasure::router())
}

impl Admin {
    fn source(&self, name: &str) -> Result<&Arc<Source>> {
        self.sources.require(name).map_err(Error::NotFound)
    }
}

impl Effect {
    /// Waits for the effect to carry a request out. It gives up sooner if no process takes the request at all.
    async fn await_request(&self, id: Uuid) -> Result<Progress> {
        let started = Instant::now();
        loop {
            match requests::progress(&mut self.ledger.begin().await?, id).await? {
                Progress::Waiting if started.elapsed() < Duration::from_secs(8) => {}
                Progress::Underway if started.elapsed() < Duration::from_secs(35) => {}
                progress => return Ok(progress),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Takes a request back unless the effect has begun it, and gives whether it did.
    async fn take_back(&self, id: Uuid) -> Result<bool> {
        let mut tx = self.ledger.begin().await?;
        let is_gone = requests::take_back(&mut tx, id).await?;
        Ok(tx.commit().await.map(|()| is_gone)?)
    }
}
