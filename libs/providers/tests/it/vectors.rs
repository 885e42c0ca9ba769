use std::collections::BTreeMap;

use base64::prelude::*;
use hooklatch_providers::Request;
use jiff::Timestamp;
use serde::Deserialize;

#[derive(Deserialize)]
struct Vector {
    name: String,
    secret: String,
    url: String,
    now: i64,
    headers: BTreeMap<String, String>,
    body_base64: String,
    valid: bool,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Event {
    id: String,
    r#type: String,
}

fn run(provider: &str) {
    let file = std::fs::read(format!("{}/tests/vectors/{provider}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let vectors: Vec<Vector> = serde_json::from_slice(&file).unwrap();
    assert!(vectors.iter().any(|vector| vector.valid) && vectors.iter().any(|vector| !vector.valid));
    for vector in vectors {
        let source = crate::source(&format!("provider = '{provider}'\nsecrets = ['{}']", vector.secret));
        let request = Request {
            headers: vector
                .headers
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect(),
            query: vector.url.split_once('?').map(|(_, query)| query.to_owned()),
            body: BASE64_STANDARD.decode(&vector.body_base64).unwrap().into(),
        };
        let verdict = source.verify(&request, Timestamp::from_second(vector.now).unwrap());
        assert_eq!(verdict.is_ok(), vector.valid, "{}: {:?}", vector.name, verdict.as_ref().err());
        if let Ok(verified) = verdict {
            let events = verified
                .open()
                .envelopes
                .into_iter()
                .map(|event| Event { id: event.event_id, r#type: event.event_type });
            assert_eq!(events.collect::<Vec<_>>(), vector.events, "{}", vector.name);
        }
    }
}

#[test]
fn stripe() {
    run("stripe");
}
