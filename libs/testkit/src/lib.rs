//! Helpers for tests against real servers.

mod proxy;
mod stand_in;
mod walk;

use std::{
    fmt::Debug,
    path::Path,
    time::{Duration, Instant},
};

pub use local;
pub use proxy::{Direction, Proxy};
pub use sqlx::PgPool;
pub use stand_in::{Request, StandIn};
pub use walk::{Destination, crash_walk};

/// Only a failing test waits this long. It is generous because tests share a few cores with their servers.
const PATIENCE: Duration = Duration::from_secs(60);

/// The checkout's `.tools` if there is one, and otherwise those of `hooklatch dev`.
pub fn tools() -> local::Tools {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools").canonicalize();
    checkout.map(local::Tools).or_else(|_| local::Tools::from_env()).expect("a folder for tools")
}

/// Polls until `holds` accepts what `look` gives, and gives that. If it never does, it panics with the last one.
pub async fn until<T: Debug>(mut look: impl AsyncFnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let seen = look().await;
        if holds(&seen) {
            return seen;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting; the last state was {seen:#?}");
        tokio::time::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
    }
}

/// Polls until `look` gives `expected`.
pub async fn eventually<T: Debug + PartialEq<E>, E>(expected: E, look: impl AsyncFnMut() -> T) {
    until(look, |seen| *seen == expected).await;
}
