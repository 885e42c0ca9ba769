//! `/healthz`, `/readyz` and `/metrics`.

use std::{io, time::Duration};

use axum::{Router, http::StatusCode, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;

use crate::{Health, Shutdown};

const SECONDS: [f64; 12] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0];

/// Serves until the process ends, so that a draining service can still be watched.
pub(crate) fn spawn(listener: TcpListener, health: Health, shutdown: Shutdown) -> io::Result<()> {
    let metrics = PrometheusBuilder::new().set_buckets(&SECONDS).and_then(PrometheusBuilder::install_recorder);
    let metrics = metrics.map_err(io::Error::other)?;

    // Samples pile up until they are folded into their buckets, which a scrape alone might never do.
    let upkeep = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });

    let ready = async move || match health.report() {
        _ if shutdown.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "draining\n".to_owned()),
        (true, report) => (StatusCode::OK, report),
        (false, report) => (StatusCode::SERVICE_UNAVAILABLE, report),
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(async move || metrics.render()));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
