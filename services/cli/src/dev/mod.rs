//! `hooklatch dev`: every service in one process, on private servers.

mod servers;
mod story;

use std::path::{Path, PathBuf};

use config::{Document, Secret};
use effect::program::{init_telemetry, require_secrets};
use rand::distr::{Alphanumeric, SampleString};
use telemetry::Process;

use self::servers::{Broker, Servers};
use crate::{
    init::config_option,
    operate::DevAccess,
    send::local_url,
    serve::{Addresses, Service},
    settings::Settings,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the private servers keep their data [default: .hooklatch beside the configuration]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// The private broker to run if there is no `stream.url`. Kafka needs Java 17 and Maven.
    #[arg(long, value_enum, default_value = "nats")]
    stream: Broker,
    /// Run a private Jaeger too, and send traces to it
    #[arg(long)]
    tracing: bool,
    /// Send a short story of duplicate, late and changed events, and show what happened. It needs the configuration
    /// that `init` writes.
    #[arg(long)]
    demo: bool,
    /// Stop after the story, with status 1 if its outcome is wrong
    #[arg(long, requires = "demo")]
    exit: bool,
    #[command(flatten)]
    process: effect::program::ServeArguments,
}

impl Arguments {
    pub async fn run(self, path: &Path) -> anyhow::Result<bool> {
        let mut document = Document::load(path)?;
        Settings::read(&document)?;
        let data = self.data.clone().unwrap_or_else(|| path.with_file_name(".hooklatch"));

        let shutdown = telemetry::stop_signal()?;
        let Some(prepared) =
            shutdown.run_until_cancelled(prepare(&mut document, &data, self.stream, self.tracing)).await
        else {
            return Ok(!self.exit);
        };
        let (servers, mut settings) = prepared?;
        init_telemetry(&settings.shared, "warn", &Service::All.name())?;
        // The same token as last time, so that an open console stays signed in.
        let token = DevAccess::read(path)
            .map_or_else(|| Alphanumeric.sample_string(&mut rand::rng(), 32), |access| access.token);
        settings.admin.tokens.push(admin::Token {
            name: "dev".into(),
            role: admin::Role::Operator,
            secret: Secret::made(token.clone()),
        });

        let mut process = Process::new(shutdown.clone());
        if let Some(address) = self.process.monitor_listen {
            process.monitor(address)?;
        }
        let addresses = Service::All.start(&settings, &stream::open(&settings.shared.stream)?, &mut process)?;

        let access = DevAccess { url: addresses.admin.map(local_url).map(String::from).unwrap_or_default(), token };
        access.write(path)?;

        let mut is_right = false;
        if self.demo {
            match shutdown.run_until_cancelled(story::tell(&settings, &addresses, servers.mailpit.as_ref())).await {
                Some(Err(error)) => eprintln!("The story went wrong: {error:#}"),
                told => is_right = told.is_some(),
            }
        }
        if self.exit {
            shutdown.cancel();
        } else {
            greet(path, &data, &settings, &addresses, &servers, &access);
        }
        process.run().await?;
        Ok(is_right || !self.exit)
    }
}

async fn prepare(
    document: &mut Document,
    data: &Path,
    broker: Broker,
    tracing: bool,
) -> anyhow::Result<(Servers, Settings)> {
    let servers = Servers::start(document, data, broker, tracing).await?;
    let settings = Settings::read(document)?;
    require_secrets(document, &Service::All.tables(&settings)?)?;
    settings.migrate(Default::default()).await?;
    Ok((servers, settings))
}

fn greet(path: &Path, data: &Path, settings: &Settings, addresses: &Addresses, servers: &Servers, access: &DevAccess) {
    let hook =
        |name: &str| addresses.ingress.map(|address| format!("{}hooks/{name}", local_url(address))).unwrap_or_default();
    let sources = || settings.shared.sources.iter().filter(|source| source.scope.provider != "poll");

    println!("\nhooklatch is running. Ctrl-C stops it; its data stays in {}.\n", data.display());
    println!("  {:<10} {}#token={}", "Console", access.url, access.token);
    sources().for_each(|source| println!("  {:<10} {}", "Webhooks", hook(&source.name)));
    for (name, address) in &addresses.effects {
        println!("  {name:<10} {}v1/entitlements/TENANT/SUBJECT", local_url(*address));
    }
    servers.describe().iter().for_each(|(what, place)| println!("  {what:<10} {place}"));

    println!("\nAsk what happened:\n  hooklatch{0} status\n  hooklatch{0} explain EVENT_ID", config_option(path));
    for source in sources() {
        println!("\nSend an event:\n  hooklatch{} send --source {} --fresh FILE", config_option(path), source.name);
        if source.scope.provider == "stripe" {
            println!("Or forward Stripe's, after making `stripe listen --print-secret` the source's secret:");
            println!("  stripe listen --forward-to {}", hook(&source.name));
        }
    }
}
