//! Ingress: limit the size, verify the raw bytes, identify each event, publish, answer.
//!
//! A 200 is sent only after the broker has acknowledged every event of the request. Any other end, a crash between
//! two steps included, makes the provider send again, and the ledgers then drop what they have already seen.

mod body;
mod budget;
mod rejection;
mod route;
mod server;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use config::{Section, Size};
use providers::Sources;
use stream::{Publisher, Stream};
use telemetry::Process;

/// The table `[ingress]`.
#[derive(Clone)]
pub struct Settings {
    pub listen: SocketAddr,
    read_timeout: Duration,
    max_in_flight: usize,
    max_connections: usize,
}

impl Settings {
    pub fn read(root: &Section) -> Self {
        let section = root.section("ingress");
        Self {
            listen: section.optional("listen").unwrap_or(([127, 0, 0, 1], 8080).into()),
            read_timeout: section.optional("read_timeout").unwrap_or(Duration::from_secs(10)),
            max_in_flight: section.optional("max_in_flight").map_or(160 << 20, |Size(bytes)| bytes as usize),
            max_connections: section.count("max_connections", 1_000_000).unwrap_or(4096) as usize,
        }
    }
}

/// Starts serving, and gives the address.
pub fn start(
    settings: &Settings,
    sources: &Sources,
    stream: Arc<dyn Stream>,
    process: &mut Process,
) -> anyhow::Result<SocketAddr> {
    let publisher = Arc::new(Publisher::new(stream));
    let ingress = Arc::new(route::Ingress::new(settings, sources, publisher.clone())?);
    let listener = telemetry::listen("ingress", settings.listen)?;
    let address = listener.local_addr()?;

    let (condition, shutdown) = (process.health.condition("ingress stream", true), process.shutdown.clone());
    process.spawn(async move { publisher.watch(condition, shutdown).await });
    process.spawn(server::serve(listener, ingress, settings.clone(), process.shutdown.clone()));
    Ok(address)
}
