use std::collections::BTreeMap;

use base64::prelude::*;
use hooklatch_providers::{Request, Verifier};
use jiff::Timestamp;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Vector {
    pub name: String,
    secret: String,
    url: String,
    now: i64,
    headers: BTreeMap<String, String>,
    body_base64: String,
    pub valid: bool,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Event {
    id: String,
    r#type: String,
}

/// Every provider but `hmac` and `app`, which have no outside contract.
pub fn presets() -> impl Iterator<Item = &'static str> {
    hooklatch_providers::names().filter(|name| !["hmac", "app"].contains(name))
}

pub fn of(provider: &str) -> Vec<Vector> {
    serde_json::from_slice(
        &std::fs::read(format!("{}/tests/vectors/{provider}.json", env!("CARGO_MANIFEST_DIR"))).unwrap(),
    )
    .unwrap()
}

impl Vector {
    /// A source for this vector, with more `settings`.
    pub fn source(&self, provider: &str, settings: &str) -> Verifier {
        let (url, mode) =
            (self.url.split('?').next().unwrap(), if provider == "stripe" { "mode = 'test'" } else { "" });
        crate::source(&format!(
            "provider = '{provider}'\nsecrets = ['{}']\npublic_url = '{url}'\n{mode}\n{settings}",
            self.secret
        ))
    }

    pub fn request(&self) -> Request {
        Request {
            headers: self.headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
            query: self.url.split_once('?').map(|(_, query)| query.to_owned()),
            body: BASE64_STANDARD.decode(&self.body_base64).unwrap().into(),
        }
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_second(self.now).unwrap()
    }
}

#[test]
fn every_vector_gets_its_verdict_and_its_events() {
    for provider in presets() {
        let vectors = of(provider);
        assert!(vectors.iter().any(|vector| vector.valid) && vectors.iter().any(|vector| !vector.valid));
        for vector in vectors {
            let source = vector.source(provider, "");
            let request = vector.request();
            let verdict = source.verify(&request, vector.now());
            assert_eq!(verdict.is_ok(), vector.valid, "{provider}, {}: {:?}", vector.name, verdict.as_ref().err());
            let envelopes = verdict.map(|verified| verified.open().envelopes).unwrap_or_default();
            let events = envelopes.into_iter().map(|event| Event { id: event.event_id, r#type: event.event_type });
            assert_eq!(events.collect::<Vec<_>>(), vector.events, "{provider}, {}", vector.name);
        }
    }
}
