//! The destination of both HTTP effects. It honours `webhook-id` only for the route that is said to.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, HeaderValue, StatusCode},
    routing::post,
};
use serde_json::Value;
use tokio::net::TcpListener;

use crate::{check::Arrival, traffic::Route};

#[derive(Default)]
struct Seen {
    requests: u64,
    /// What first came with each key.
    keys: HashMap<HeaderValue, Value>,
    arrivals: Vec<(Route, Arrival)>,
}

pub struct Receiver {
    pub port: u16,
    seen: Arc<Mutex<Seen>>,
}

impl Receiver {
    pub async fn start() -> anyhow::Result<Self> {
        let (listener, seen) = (TcpListener::bind("127.0.0.1:0").await?, Arc::<Mutex<Seen>>::default());
        let port = listener.local_addr()?.port();
        tokio::spawn(
            axum::serve(listener, Router::new().route("/{route}", post(receive)).with_state(seen.clone()))
                .into_future(),
        );
        Ok(Self { port, seen })
    }

    pub fn arrivals(&self, route: Route) -> Vec<Arrival> {
        let seen = self.seen.lock().unwrap();
        seen.arrivals.iter().filter(|(on, _)| *on == route).map(|(_, arrival)| arrival.clone()).collect()
    }
}

async fn receive(
    State(seen): State<Arc<Mutex<Seen>>>,
    Path(route): Path<Route>,
    headers: HeaderMap,
    Json(event): Json<Value>,
) -> StatusCode {
    let (mut seen, invoice) = (seen.lock().unwrap(), &event["data"]["object"]);
    let Some(key) = headers.get("webhook-id") else { return StatusCode::BAD_REQUEST };
    seen.requests += 1;
    if seen.requests % 50 == 0 {
        return StatusCode::SERVICE_UNAVAILABLE;
    }
    let value = match seen.keys.get(key).filter(|_| route == Route::Keyed) {
        None => Some(invoice["amount_paid"].to_string()),
        Some(first) => (*first != event).then(|| "other content under a used key".to_owned()),
    };
    let object = invoice["id"].as_str().unwrap_or_default().to_owned();
    seen.arrivals.extend(value.map(|value| (route, (object, value))));
    seen.keys.entry(key.clone()).or_insert(event);
    // It has acted, and fails all the same.
    if seen.requests % 500 == 1 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}
