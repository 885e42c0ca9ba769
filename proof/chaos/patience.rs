use std::time::{Duration, Instant};

use anyhow::Context;

/// How long the system may go without getting any further.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Tries until it works, since other faults are under way.
pub async fn persist<T, F: Future<Output = anyhow::Result<T>>>(mut attempt: impl FnMut() -> F) -> anyhow::Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(300)).await,
            result => return result.context("still so after three minutes"),
        }
    }
}
