//! What every service needs in order to be run and watched: logs, metrics, health and an orderly stop.

mod health;
mod monitor;
mod process;
pub mod trace;

use std::{error::Error, io::IsTerminal, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
pub use tracing;
use tracing_subscriber::{EnvFilter, prelude::*};

pub use health::{Condition, Health};
pub use process::{Process, Shutdown, listen, stop_signal};

/// Logs to standard error: text on a terminal, JSON lines elsewhere. `RUST_LOG` sets the level.
/// With `otlp_url` or the `OTEL_*` variables, it also exports traces as `service`.
pub fn init(default_level: &str, service: &str, otlp_url: Option<&str>) -> std::io::Result<()> {
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| default_level.to_owned());
    // At lower levels these libraries print what they send and receive, which is payloads and credentials.
    let quiet =
        "async_nats=off,aws_sigv4=off,sqlx=error,hyper=warn,hyper_util=warn,reqwest=warn,rustls=warn,rdkafka=off";
    let filter = EnvFilter::new(format!("{wanted},{quiet},{}=off", trace::TARGET));
    let logs = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let logs = if std::io::stderr().is_terminal() { logs.boxed() } else { logs.json().flatten_event(true).boxed() };
    tracing_subscriber::registry().with(logs.with_filter(filter)).with(trace::layer(service, otlp_url)?).init();
    Ok(())
}

/// An error and its causes on one line.
pub fn chain(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| (*error).source()).map(ToString::to_string) {
        // Some libraries print their cause and return it too.
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The waits between tries to reach the broker or the database. They never run out.
pub fn reconnect_delays() -> impl Iterator<Item = Duration> + Send {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
    delays.with_max_delay(Duration::from_secs(1)).with_jitter().without_max_times().build()
}
