//! What the inbox and every effect share: a durable place on the stream, a ledger, and the loop between them.

mod claim;
mod gaps;
mod loss;
mod marks;
mod migrate;
mod recovery;
mod rewrites;
mod watch;

use std::{sync::Arc, time::Duration};

use config::{Secret, Section};
use envelope::Key;
use ledger::{Ledger, Retention, Schema, manifest::Manifest, names::Names};
use providers::Sources;
use stream::Stream;
use telemetry::Process;
use url::Url;

pub use claim::Claim;
pub use loss::losses;
pub use marks::Marks;
pub use migrate::{Migration, shared_names};
pub use recovery::Findings;

/// The settings that every service has in common.
#[derive(Clone)]
pub struct Shared {
    pub sources: Sources,
    pub stream: stream::Settings,
    pub database: ledger::Settings,
    pub retention: Retention,
    pub otlp_url: Option<Secret<Url>>,
}

impl Shared {
    pub fn read(root: &Section) -> Self {
        let sources = Sources::read(root);
        let stream = stream::Settings::read(root, &sources.environment.key);
        let resends = sources.iter().map(|source| (format!("the provider of {}", source.name), source.resend_window()));
        let retention = Retention::read(root, resends.chain([("the stream".to_owned(), stream.retention())]));
        let otlp_url = root.section("telemetry").secret("otlp_url", providers::parse_url);
        Self { sources, stream, database: ledger::Settings::read(root), retention, otlp_url }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    #[error(transparent)]
    Stream(#[from] stream::Error),
    #[error("the configuration would change the keys of past work:\n- {}", .0.join("\n- "))]
    Refused(Vec<String>),
}

/// An effect's name on the broker.
pub fn effect_name(effect: &config::Named) -> String {
    format!("effect-{}", effect.key)
}

/// One consumer, as the configuration describes it.
#[derive(Clone)]
pub struct Consumer {
    /// Its name on the broker.
    pub name: String,
    pub ledger: Ledger,
    pub schemas: Vec<Schema>,
    pub rules_hash: Key,
    pub names: Names,
    /// The sources that it acts on, by their names in keys.
    pub sources: Vec<String>,
}

impl Consumer {
    /// Claims batches until the process stops. If it is not `essential`, the process is ready without the stream.
    pub fn start(
        self,
        claim: impl Claim,
        (stream, marks): (Arc<dyn Stream>, Arc<Marks>),
        essential: bool,
        process: &mut Process,
    ) {
        let condition = process.health.condition(format!("{} claims", self.name), essential);
        let ledger = process.health.condition(format!("{} ledger", self.name), true);
        let [recovery, relay] =
            ["recovery", "marks"].map(|task| process.health.condition(format!("{} {task}", self.name), false));
        let claim = Arc::new(claim);
        process.spawn(marks.run(relay, process.shutdown.clone()));
        process.spawn(watch::run(
            self.clone(),
            claim.clone(),
            stream.clone(),
            (ledger, recovery),
            process.shutdown.clone(),
        ));
        process.spawn(claim::run(self, claim, stream, condition, process.shutdown.clone()));
    }

    pub fn marks(&self, stream: &Arc<dyn Stream>) -> Arc<Marks> {
        Arc::new(Marks::new(&self.name, &self.ledger, stream.clone()))
    }

    /// The ledger's manifest, if its rules are this process's.
    async fn own_manifest(&self, tx: &mut ledger::Transaction) -> Result<Manifest, ledger::Error> {
        let manifest = self.manifest(tx).await?;
        if manifest.rules_hash == self.rules_hash { Ok(manifest) } else { Err(ledger::Error::OtherRules) }
    }

    /// The ledger's manifest, if the schema is one that this program can use.
    pub async fn manifest(&self, tx: &mut ledger::Transaction) -> Result<Manifest, ledger::Error> {
        let manifest = ledger::manifest::current(tx).await?;
        let is_applied = |schema: &Schema| manifest.schemas.get(schema.kind) >= Some(&schema.steps.len());
        if self.schemas.iter().all(is_applied) { Ok(manifest) } else { Err(ledger::Error::NotMigrated) }
    }
}

/// Bounds a transaction, for a database that has gone silent without closing the connection.
pub async fn in_time<T, E: From<ledger::Error>>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let result = tokio::time::timeout(Duration::from_secs(60), work).await;
    result.unwrap_or_else(|_| Err(ledger::Error::Unreachable.into()))
}
