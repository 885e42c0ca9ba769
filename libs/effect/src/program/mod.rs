//! The commands that the `hooklatch` binary and an external effect's own binary have in common.

mod external;
mod migrate;
mod preview;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::Context;
use config::{Document, Faults};
use consumer::Shared;
use stream::Stream;
use telemetry::Process;

pub use external::main;
pub use migrate::{Installation, MigrateArguments, migrate};
pub use preview::{PayloadArguments, PlanArguments, printable};

#[derive(clap::Args)]
pub struct ConfigArgument {
    /// The configuration file
    #[arg(long, global = true, env = "HOOKLATCH_CONFIG", default_value = "hooklatch.toml", value_name = "FILE")]
    pub config: PathBuf,
}

#[derive(clap::Args)]
pub struct CheckArguments {
    /// Also fail if a secret or URL cannot be had here
    #[arg(long)]
    secrets: bool,
}

#[derive(clap::Args)]
pub struct ServeArguments {
    /// Serve /healthz, /readyz and /metrics on this address
    #[arg(long, global = true, env = "HOOKLATCH_MONITOR_LISTEN", value_name = "ADDR")]
    pub monitor_listen: Option<SocketAddr>,
}

/// Chooses the crypto provider for every TLS client of the process.
pub fn install_crypto() {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Runs a command on a new runtime, and prints its error if it has one.
pub fn run(command: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    install_crypto();
    let result = tokio::runtime::Runtime::new().context("cannot start").and_then(|runtime| {
        let result = runtime.block_on(command);
        // A name lookup that hangs must not keep the process.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        eprintln!("error: {}", telemetry::chain(error.as_ref()));
        ExitCode::FAILURE
    })
}

impl CheckArguments {
    /// Ends `check` for a document that has no faults. A secret that is absent here may well be there in production.
    pub fn finish(&self, document: &Document, summary: &str) -> anyhow::Result<()> {
        let unresolved = document.unresolved(|_| true);
        if self.secrets {
            Faults::check(unresolved)?;
        } else {
            unresolved.iter().for_each(|fault| eprintln!("note: {fault}"));
        }
        println!("The configuration is valid: {summary}.");
        Ok(())
    }
}

/// Lists at once every secret that a command needs and cannot have. `tables` are the keys that it uses.
pub fn require_secrets(document: &Document, tables: &[String]) -> Result<(), Faults> {
    let is_under = |key: &str, table: &String| {
        key.strip_prefix(table).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    Faults::check(document.unresolved(|key| tables.iter().any(|table| is_under(key, table))))
}

/// `service` is the name that traces show.
pub fn init_telemetry(shared: &Shared, default_level: &str, service: &str) -> anyhow::Result<()> {
    let url = shared.otlp_url.as_ref().map(|url| url.resolve()).transpose()?;
    Ok(tokio::task::block_in_place(|| telemetry::init(default_level, service, url.as_ref().map(|url| url.as_str())))?)
}

impl ServeArguments {
    /// Starts a service's process. A broker that is down or not yet migrated is waited for; an unfit one is refused.
    pub async fn begin(&self, shared: &Shared, service: &str) -> anyhow::Result<(Process, Arc<dyn Stream>)> {
        init_telemetry(shared, "info", service)?;
        let process = Process::new(telemetry::stop_signal()?);
        let stream = stream::open(&shared.stream)?;
        if let Ok(Err(unfit @ stream::Error::Unfit(_))) =
            tokio::time::timeout(Duration::from_secs(6), stream.inspect()).await
        {
            return Err(unfit.into());
        }
        if let Some(address) = self.monitor_listen {
            process.monitor(address)?;
        }
        Ok((process, stream))
    }
}
