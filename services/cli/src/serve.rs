use std::{net::SocketAddr, sync::Arc};

use config::Document;
use effect::program::{ServeArguments, require_secrets};
use stream::Stream;
use telemetry::Process;

use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    process: ServeArguments,
    #[command(subcommand)]
    service: Service,
}

#[derive(clap::Subcommand)]
pub enum Service {
    /// Verify webhooks and publish them
    Ingress,
    /// Record deliveries and events
    Inbox,
    /// The admin API and console
    Admin,
    /// Backfill, poll, and relay outboxes
    Fetcher,
    /// One effect
    Effect { name: String },
    /// Every service and built-in effect; admin if it has a token
    All,
}

impl Arguments {
    pub async fn run(self, settings: Settings, document: Document) -> anyhow::Result<()> {
        require_secrets(&document, &self.service.tables(&settings)?)?;
        let (mut process, stream) = self.process.begin(&settings.shared, &self.service.name()).await?;
        self.service.start(&settings, &stream, &mut process)?;
        Ok(process.run().await?)
    }
}

/// Where the started services listen.
#[derive(Default)]
pub struct Addresses {
    pub ingress: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    /// By the effect's name.
    pub effects: Vec<(String, SocketAddr)>,
}

impl Service {
    /// As traces show it.
    pub fn name(&self) -> String {
        match self {
            Self::Ingress => "hooklatch-ingress".into(),
            Self::Inbox => "hooklatch-inbox".into(),
            Self::Admin => "hooklatch-admin".into(),
            Self::Fetcher => "hooklatch-fetcher".into(),
            Self::Effect { name } => format!("hooklatch-effect-{name}"),
            Self::All => "hooklatch".into(),
        }
    }

    /// The tables whose secrets the service uses. It reads no others.
    pub fn tables(&self, settings: &Settings) -> anyhow::Result<Vec<String>> {
        let own = match self {
            Self::Ingress => {
                settings.shared.sources.iter().map(|source| format!("sources.{}.secrets", source.name)).collect()
            }
            Self::Inbox => vec!["database".into()],
            Self::Admin => [settings.ledger_tables(), vec!["admin".into()]].concat(),
            Self::Fetcher => {
                let own = |source: &Arc<providers::Source>| {
                    ["api", "outbox"].map(|table| format!("sources.{}.{table}", source.name))
                };
                settings.shared.sources.iter().flat_map(own).chain(["database".into()]).collect()
            }
            Self::Effect { name } => settings.effect(name)?.tables(),
            Self::All => vec!["sources".into(), "database".into(), "effects".into(), "admin".into()],
        };
        Ok([vec!["stream".into()], own].concat())
    }

    pub fn start(
        &self,
        settings: &Settings,
        stream: &Arc<dyn Stream>,
        process: &mut Process,
    ) -> anyhow::Result<Addresses> {
        let mut addresses = Addresses::default();
        if matches!(self, Self::Ingress | Self::All) {
            addresses.ingress =
                Some(ingress::start(&settings.ingress, &settings.shared.sources, stream.clone(), process)?);
        }
        if matches!(self, Self::Inbox | Self::All) {
            inbox::start(settings.inbox()?, &settings.shared, stream.clone(), process);
        }
        if matches!(self, Self::Admin) || (matches!(self, Self::All) && !settings.admin.tokens.is_empty()) {
            addresses.admin =
                Some(admin::start(&settings.admin, &settings.shared, &settings.ledgers, stream.clone(), process)?);
        }
        let has_work =
            !settings.outboxes.is_empty() || settings.shared.sources.iter().any(|source| source.api.is_some());
        if matches!(self, Self::Fetcher) || (matches!(self, Self::All) && has_work) {
            fetcher::start(&settings.shared, &settings.outboxes, stream.clone(), process)?;
        }
        let effects = match self {
            Self::Effect { name } => vec![settings.effect(name)?],
            Self::All => settings.effects.iter().collect(),
            _ => Vec::new(),
        };
        for effect in effects {
            addresses
                .effects
                .extend(effect.start(stream.clone(), process)?.map(|address| (effect.name.name.clone(), address)));
        }
        Ok(addresses)
    }
}
