//! The destination of the HTTP effects. It honours `webhook-id` only for those that say so.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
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
    /// What first came with each key, and when.
    keys: HashMap<HeaderValue, (Value, Instant)>,
    /// By effect, in their order.
    arrivals: HashMap<String, Vec<Arrival>>,
    /// The effect and object of each call that had other content than the first with its key, and the times of the two.
    changes: Vec<(String, String, Range<Instant>)>,
    /// When an effect's ledger was made to forget, or every ledger.
    restores: Vec<(Option<&'static str>, Range<Instant>)>,
}

#[derive(Clone, Default)]
pub struct Receiver(Arc<Mutex<Seen>>);

impl Receiver {
    pub fn router(&self) -> Router {
        Router::new().route("/{effect}", post(receive)).with_state(self.clone())
    }

    pub fn note_restore(&self, effect: Option<&'static str>, since: Instant) {
        self.0.lock().unwrap().restores.push((effect, since..Instant::now()));
    }

    /// Other content under a used key counts as a wrong arrival. Only a restored ledger may send it, as it can have made the
    /// action anew from another event with the same business key.
    pub fn arrivals(&self, effect: &str) -> Vec<Arrival> {
        let seen = self.0.lock().unwrap();
        let is_excused = |calls: &Range<Instant>| {
            let mut own = seen.restores.iter().filter(|(of, _)| of.is_none_or(|of| of == effect));
            own.any(|(_, restore)| restore.start < calls.end && calls.start < restore.end)
        };
        let changes = seen.changes.iter().filter(|(of, _, calls)| of == effect && !is_excused(calls));
        let changes = changes.map(|(_, id, _)| (id.clone(), "other content under a used key".to_owned()));
        seen.arrivals.get(effect).into_iter().flatten().cloned().chain(changes).collect()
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
    let (id, now) = (object["id"].as_str().unwrap_or_default().to_owned(), Instant::now());
    match seen.keys.get(key).filter(|_| effect != "plain").map(|(first, at)| (*first == event, *at)) {
        None => seen.arrivals.entry(effect).or_default().push((id, object["metadata"]["value"].to_string())),
        Some((false, first_at)) => seen.changes.push((effect, id, first_at..now)),
        Some((true, _)) => {}
    }
    seen.keys.entry(key.clone()).or_insert((event, now));
    // It has acted, and fails all the same.
    if seen.requests % 500 == 1 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}
