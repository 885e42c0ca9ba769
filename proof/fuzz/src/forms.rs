//! A form becomes JSON with every name and value that it had, or else is kept as it came.

use std::collections::BTreeMap;

use envelope::Envelope;
use providers::Request;
use serde_json::{Value, json};

use crate::{documents, senders::SENDERS, within};

pub fn seeds() -> Vec<Vec<u8>> {
    let bodies = SENDERS.iter().map(|sender| sender.request.body.to_vec());
    bodies.filter(|body| documents::reference(body).is_none()).collect()
}

pub fn check(input: &[u8]) {
    let envelope = open("twilio-callbacks", input);
    match reference(input) {
        Some(fields) => assert_eq!(serde_json::from_slice::<Value>(&envelope.body).unwrap(), fields),
        None => {
            assert_eq!(envelope.body, input);
            assert!(envelope.key().is_none() || documents::reference(input).is_some());
        }
    }

    // GitHub's form has one field, which holds the JSON.
    let form = format!("payload={}", String::from_iter(form_urlencoded::byte_serialize(input)));
    let expected = if documents::reference(input).is_some() { input } else { form.as_bytes() };
    assert_eq!(open("github", form.as_bytes()).body, expected);
}

fn open(provider: &str, body: &[u8]) -> Envelope {
    let sender = SENDERS.iter().find(|sender| sender.provider() == provider).unwrap();
    let request = Request { body: body.to_vec().into(), ..sender.request.clone() };
    let opened = within((16 << 10) + 256 * body.len(), || sender.verifier.source.open(&request));
    let [envelope] = opened.envelopes.try_into().unwrap();
    envelope
}

/// The form as JSON, if it is UTF-8. hooklatch uses `form_urlencoded`, so this does not.
fn reference(form: &[u8]) -> Option<Value> {
    let mut fields = BTreeMap::<String, Vec<String>>::new();
    for pair in form.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()) {
        let mut halves = pair.splitn(2, |byte| *byte == b'=');
        let mut text = || String::from_utf8(decode(halves.next().unwrap_or_default())).ok();
        fields.entry(text()?).or_default().push(text()?);
    }
    let value = |values: Vec<String>| if let [one] = &values[..] { json!(one) } else { json!(values) };
    Some(fields.into_iter().map(|(name, values)| (name, value(values))).collect())
}

/// Undoes the escapes of a form or a query.
pub fn decode(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = text.split_first() {
        let escaped = rest.get(..2).filter(|_| first == b'%').and_then(|digits| hex::decode(digits).ok());
        text = if escaped.is_some() { &rest[2..] } else { rest };
        bytes.push(escaped.map_or(if first == b'+' { b' ' } else { first }, |escaped| escaped[0]));
    }
    bytes
}
