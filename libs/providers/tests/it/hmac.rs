use std::path::Path;

use config::Document;
use hooklatch_providers::Sources;

use crate::{NOW, draft, open, receive, source, vectors};

/// Three senders' schemes, described by configuration alone, get the verdicts of those senders' own vectors.
#[test]
fn other_providers_schemes_can_be_described() {
    for (provider, scheme) in [
        (
            "paddle",
            "header = 'Paddle-Signature', separator = ';', prefix = 'h1=', timestamp_prefix = 'ts=', signed = '{timestamp}:{body}'",
        ),
        ("shopify", "header = 'X-Shopify-Hmac-Sha256', encoding = 'base64'"),
        (
            "slack",
            "header = 'X-Slack-Signature', prefix = 'v0=', timestamp_header = 'X-Slack-Request-Timestamp', signed = 'v0:{timestamp}:{body}'",
        ),
    ] {
        for vector in vectors::of(provider) {
            let source = vector.source("hmac", &format!("identity.hash_body = true\nsignature = {{ {scheme} }}"));
            assert_eq!(
                source.verify(&vector.request(), vector.now()).is_ok(),
                vector.valid,
                "{provider}, {}",
                vector.name
            );
            assert!(source.verify(&source.sign(draft("{}", &[])).unwrap(), NOW).is_ok());
        }
    }
}

/// The digest is from `openssl dgst -sha512 -mac HMAC -macopt hexkey:00ff`.
#[test]
fn algorithm_encodings_url_and_headers_are_configurable() {
    let source = source(
        "provider = 'hmac'\nsecrets = ['00ff']\npublic_url = 'https://example.com/in'\nidentity.event_id = \"headers['X-Id']\"\n\
         signature = { header = 'X-Sig', algorithm = 'sha512', encoding = 'base64url', secret_encoding = 'hex', \
         timestamp_header = 'X-Time', timestamp_format = 'rfc3339', signed = '{url}|{header:X-Id}|{timestamp}|{body}' }",
    );
    let request = source.sign(draft("{}", &[("x-id", "7")])).unwrap();
    assert_eq!(
        request.headers["x-sig"],
        "ChroFT9aMV9dq5UZoahU1o6CoDiPU_LF2OqeLoQI7cSwudVqFl8Myv4PUBhWC4xxWbYBHsbOrhVIs05LaXWaJA"
    );
    assert_eq!(open(&source, &request)[0].event_id, "7");
}

fn sender(identity: &str) -> hooklatch_providers::Verifier {
    source(&format!(
        "provider = 'hmac'\nsecrets = ['s']\nsignature.header = 'X-Signature'\n[sources.s.identity]\n{identity}"
    ))
}

#[test]
fn a_batch_can_be_anywhere_and_its_events_can_see_the_request() {
    let source = sender(
        "batch = 'body.events'\nevent_id = 'body.id'\naccount = 'request.shop'\nobject_id = 'body.order.id'\n\
         version = 'body.order.revision'\noccurred_at = 'body.at'",
    );
    let body = "\u{feff} {\"shop\": 5, \"events\": [ {\"id\": 1, \"at\": 1790000000500, \"order\": {\"id\": \"o\", \"revision\": 3}}, 7 ]}";
    let events = open(&source, &source.sign(draft(body, &[])).unwrap());
    let first = &events[0];
    assert_eq!((&*first.event_id, &*first.account, &*first.object_id, first.object_version), ("1", "5", "o", Some(3)));
    assert_eq!(first.occurred().unwrap().to_string(), "2026-09-21T14:13:20.5Z");
    assert!(events[1].body == "7" && events[1].quarantine_reason.contains("body.id"));
    assert!(receive(&source, "{}").quarantine_reason.contains("not a list"));
}

#[test]
fn a_form_is_read_as_json() {
    let source = sender("event_id = 'body.id'");
    let request = source
        .sign(draft("id=a+1&tag=x&tag=y", &[("content-type", "application/x-www-form-urlencoded; charset=utf-8")]));
    assert_eq!(open(&source, &request.unwrap())[0].body, r#"{"id":"a 1","tag":["x","y"]}"#);
}

#[test]
fn a_hash_of_the_body_is_the_id_only_when_asked_for() {
    let source = sender("hash_body = true\nignore = ['meta.attempt']");
    let key = |body| receive(&source, body).key().unwrap();
    assert_eq!(key(r#"{"a":1,"meta":{"attempt":1}}"#), key(r#"{"meta":{"attempt":2}, "a":1}"#));
    assert_ne!(key(r#"{"a":1,"attempt":1}"#), key(r#"{"a":1,"attempt":2}"#));
}

#[test]
fn a_scheme_that_proves_nothing_is_refused() {
    for (settings, complaint) in [
        ("provider = 'hmac'\nsignature.header = 'X'", "identity.event_id: is missing"),
        ("provider = 'hmac'\nsignature = { header = 'X', signed = '{url}' }", "put {body} in it"),
        ("provider = 'hmac'\nsignature = { header = 'X', timestamp_header = 'T' }", "put {timestamp} in it"),
        ("provider = 'twilio'", "public_url: is missing"),
        ("provider = 'standard-webhooks'", "whsec_"),
    ] {
        let document =
            Document::parse(Path::new("x"), &format!("environment = 'e'\n[sources.s]\nsecrets = ['!']\n{settings}"))
                .unwrap();
        let faults = document.finish(Some(Sources::read(&document.root()))).err().unwrap().to_string();
        assert!(faults.contains(complaint), "{faults}");
    }
}
