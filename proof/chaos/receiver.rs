//! The destination of the HTTP effects. It honours `webhook-id` only for those that say so.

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
use hooklatch_proof::Arrival;
use serde_json::Value;

#[derive(Default)]
struct Seen {
    requests: u64,
    /// What first came with each key.
    keys: HashMap<HeaderValue, Value>,
    /// By effect, in their order.
    arrivals: HashMap<String, Vec<Arrival>>,
}

#[derive(Clone, Default)]
pub struct Receiver(Arc<Mutex<Seen>>);

impl Receiver {
    pub fn router(&self) -> Router {
        Router::new().route("/{effect}", post(receive)).with_state(self.clone())
    }

    pub fn arrivals(&self, effect: &str) -> Vec<Arrival> {
        self.0.lock().unwrap().arrivals.get(effect).cloned().unwrap_or_default()
    }
}

async fn receive(
    State(Receiver(seen)): State<Receiver>,
    Path(effect): Path<String>,
    headers: HeaderMap,
    Json(event): Json<Value>,
) -> StatusCode {
    let (mut seen, object) = (seen.lock().unwrap(), &event["data"]["object"]);
    let Some(key) = headers.get("webhook-id") else { return StatusCode::BAD_REQUEST };
    seen.requests += 1;
    if seen.requests % 50 == 0 {
        return StatusCode::SERVICE_UNAVAILABLE;
    }
    let value = match seen.keys.get(key).filter(|_| effect != "plain") {
        None => Some(object["metadata"]["value"].to_string()),
        Some(first) => (*first != event).then(|| "other content under a used key".to_owned()),
    };
    let id = object["id"].as_str().unwrap_or_default().to_owned();
    seen.arrivals.entry(effect).or_default().extend(value.map(|value| (id, value)));
    seen.keys.entry(key.clone()).or_insert(event);
    // It has acted, and fails all the same.
    if seen.requests % 500 == 1 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}
