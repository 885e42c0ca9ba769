//! Carries out the erasures and imports that admin has left in the ledger, through the effect's hooks.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use futures_util::FutureExt;
use ledger::{
    Error, column,
    effect::requests::{self, Counts, Request},
    erasures::Tombstones,
};
use providers::Source;

use super::{POLL, Runtime, remote::Call, transactional::Apply};
use crate::{Import, import::REFUSAL};

/// How long a hook may take. A request that has failed, or whose process has died, is tried again after this.
const LIMIT: Duration = Duration::from_secs(45);

pub(super) enum Hooks {
    Transactional(Arc<dyn Apply>),
    Remote(Arc<dyn Call>),
}

pub(super) struct Requests {
    pub hooks: Hooks,
    /// The effect's name in keys.
    pub effect: String,
    pub sources: BTreeMap<String, Arc<Source>>,
}

impl Requests {
    /// Gives how long to wait.
    pub async fn step(&self, runtime: &Runtime) -> Result<Duration, Error> {
        let mut tx = runtime.ledger.begin().await?;
        let Some((id, request, is_dry_run)) = requests::take(&mut tx, LIMIT).await? else { return Ok(POLL) };
        tx.commit().await?;

        // An erasure has to happen. An import that fails is for its sender to correct.
        let is_final = is_dry_run || matches!(request, Request::Import { .. });
        let work = AssertUnwindSafe(self.carry_out(runtime, id, request, is_dry_run)).catch_unwind();
        let result = match tokio::time::timeout(LIMIT, work).await {
            Ok(result) => result.unwrap_or_else(|_| Err(anyhow!("the effect panicked"))),
            Err(_) => Err(anyhow!("it took longer than {} seconds", LIMIT.as_secs())),
        };
        if let Err(error) = result {
            let mut tx = runtime.ledger.begin().await?;
            requests::fail(&mut tx, id, &telemetry::chain(error.as_ref()), is_final).await?;
            tx.commit().await?;
        }
        runtime.wake.notify_one();
        Ok(Duration::ZERO)
    }

    async fn carry_out(
        &self,
        runtime: &Runtime,
        id: uuid::Uuid,
        request: Request,
        is_dry_run: bool,
    ) -> anyhow::Result<()> {
        let (counts, changed) = match (&self.hooks, request) {
            (Hooks::Remote(_), Request::Import { .. }) => bail!(REFUSAL),
            (Hooks::Remote(_), Request::Erase(_)) if is_dry_run => (Counts::new(), None),
            (Hooks::Remote(client), Request::Erase(erasure)) => (client.erase(&erasure).await?, None),
            (Hooks::Transactional(effect), Request::Erase(erasure)) => {
                let mut tx = runtime.ledger.begin().await?;
                (effect.erase(&mut tx, &erasure).await?, Some(tx))
            }
            (Hooks::Transactional(effect), Request::Import { source, mut rows }) => {
                let scope = &self.sources.get(&source).context("the effect does not read that source")?.scope;
                let subject =
                    |row: &requests::ImportRow| scope.subject_key(row.values.first().map_or("", String::as_str));
                let (subjects, mut tx) = (column(&rows, subject), runtime.ledger.begin().await?);
                let (tombstones, mut subjects) = (Tombstones::of(&mut tx, &subjects).await?, subjects.into_iter());
                rows.retain(|_| subjects.next().is_some_and(|subject| !tombstones.has(subject)));
                let import = Import { tenant: &scope.tenant, rows, scope, effect: &self.effect };
                (Counts::from([("added".into(), effect.import(&mut tx, &import).await?)]), Some(tx))
            }
        };
        // What the hook has changed commits together with its result. For a dry run, dropping it takes that back.
        let mut tx = match changed.filter(|_| !is_dry_run) {
            Some(tx) => tx,
            None => runtime.ledger.begin().await?,
        };
        requests::finish(&mut tx, id, &counts).await?;
        Ok(tx.commit().await?)
    }
}
