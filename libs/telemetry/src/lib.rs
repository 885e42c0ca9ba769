//! What every service needs in order to be run and watched: logs, metrics, health and an orderly stop.

mod health;
mod monitor;
mod process;

use std::{error::Error, io::IsTerminal, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tracing_subscriber::EnvFilter;

pub use health::{Condition, Health};
pub use process::{Process, Shutdown, listen, stop_signal};

/// Logs to standard error: text on a terminal, JSON lines elsewhere. `RUST_LOG` sets the level.
pub fn init_logs(default_level: &str) {
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| default_level.to_owned());
    // At lower levels these libraries print what they send and receive, which is payloads and credentials.
    let filter = EnvFilter::new(format!("{wanted},async_nats=off,sqlx=error,hyper=warn,rustls=warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    if std::io::stderr().is_terminal() { logs.init() } else { logs.json().flatten_event(true).init() }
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
