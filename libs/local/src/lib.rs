//! Private servers on loopback, for `hooklatch dev` and for tests. Each keeps its data in a folder, and ends with the
//! process that started it.

mod daemon;
mod jaeger;
mod kafka;
mod mailpit;
mod nats;
mod postgres;
mod tools;

use std::{collections::BTreeSet, net::TcpListener, sync::Mutex};

pub use daemon::{Daemon, Signal};
pub use jaeger::Jaeger;
pub use kafka::Kafka;
pub use mailpit::{Mail, Mailpit};
pub use nats::Nats;
pub use postgres::Postgres;
pub use tools::Tools;

/// A port that nothing listens on. It is below the range of outgoing connections, which could otherwise take it
/// before its server starts, or while that restarts.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut given = GIVEN.lock().unwrap();
    let mut candidates = std::iter::repeat_with(|| rand::random_range(12_000..32_000));
    candidates.find(|port| given.insert(*port) && is_free(*port)).expect("the search does not end")
}

pub fn is_free(port: u16) -> bool {
    TcpListener::bind(("127.0.0.1", port)).is_ok()
}

/// An HTTP client for loopback, which a proxy in the environment must not intercept.
pub fn http_client() -> reqwest::Client {
    #[allow(deprecated, reason = "ring is the workspace's one crypto provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Without loading the system's certificates, which is slow and not needed.
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().expect("valid settings")
}
