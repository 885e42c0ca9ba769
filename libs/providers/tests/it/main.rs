mod conformance;
mod hmac;
mod properties;
mod stripe;
mod vectors;

use std::path::Path;

use config::Document;
use envelope::Envelope;
use hooklatch_providers::{Draft, Request, Sources, Verifier};
use jiff::Timestamp;

const NOW: Timestamp = Timestamp::constant(1_790_000_000, 0);

/// A source from the lines of its table.
fn source(settings: &str) -> Verifier {
    let document =
        Document::parse(Path::new("test"), &format!("environment = 'test'\n[sources.s]\n{settings}")).unwrap();
    let sources = document.finish(Some(Sources::read(&document.root()))).unwrap();
    Verifier::new(sources.get("s").unwrap().clone()).unwrap()
}

fn draft(body: impl AsRef<[u8]>, headers: &[(&str, &str)]) -> Draft {
    let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    Draft::new(body.as_ref().to_vec().into(), headers, NOW, "unique1".into())
}

fn open(source: &Verifier, request: &Request) -> Vec<Envelope> {
    source.verify(request, NOW).unwrap().open().envelopes
}

/// Signs, verifies and opens a payload that holds one event.
fn receive(source: &Verifier, body: impl AsRef<[u8]>) -> Envelope {
    let mut envelopes = open(source, &source.sign(draft(body, &[])).unwrap());
    assert_eq!(envelopes.len(), 1);
    envelopes.remove(0)
}
