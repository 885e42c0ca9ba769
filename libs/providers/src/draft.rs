//! The sender's side, for `hooklatch send` and `hooklatch plan`.

use bytes::Bytes;
use envelope::Envelope;
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use json::{Json, Kind};
use serde_json::Value;

use crate::{Request, Source, Verifier, signature::Credential, verify::signed_url};

/// A payload on its way to being a request.
#[derive(Clone)]
pub struct Draft {
    pub(crate) request: Request,
    pub(crate) now: Timestamp,
    /// Makes IDs that no other draft has.
    pub(crate) unique: String,
    public_url: String,
}

impl Draft {
    pub fn new(body: Bytes, headers: HeaderMap, now: Timestamp, unique: String) -> Self {
        let mut draft =
            Self { request: Request { headers, query: None, body }, now, unique, public_url: String::new() };
        draft.default_header("content-type", "application/json");
        draft
    }

    pub(crate) fn set_header(&mut self, name: &str, value: &str) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            self.request.headers.insert(name, value);
        }
    }

    pub(crate) fn default_header(&mut self, name: &str, value: &str) {
        if !self.request.headers.contains_key(name) {
            self.set_header(name, value);
        }
    }

    /// An ID for a provider that sends it in a header. Sending one file twice is then a duplicate, as for the others.
    pub(crate) fn body_id(&self) -> String {
        let types = ["x-shopify-topic", "shopify-topic", "x-github-event", "x-webhook-event-type"];
        let types = types.into_iter().filter_map(|name| self.request.header(name));
        types
            .fold(envelope::KeyBuilder::new("draft").part(&self.request.body), |key, name| key.part(name))
            .finish()
            .to_string()
    }

    pub(crate) fn url(&self) -> String {
        signed_url(&self.public_url, &self.request)
    }

    /// Replaces a field's value, if the payload has that field, and leaves every other byte as it is.
    pub(crate) fn set_field(&mut self, path: &[&str], value: impl Into<Value> + Clone) {
        self.set_each(path, |_| value.clone());
    }

    /// The same for each event of a batch, by its index.
    pub(crate) fn set_each<T: Into<Value>>(&mut self, path: &[&str], value: impl Fn(usize) -> T) {
        let body = &self.request.body;
        let Ok(document) = Json::parse(body) else { return };
        let mut events = vec![document];
        if document.kind() == Kind::Array {
            events.clear();
            document.for_each_element(|event| events.push(event));
        }
        let (mut changed, mut copied) = (Vec::new(), 0);
        for (index, event) in events.into_iter().enumerate() {
            let old = path.iter().fold(event, |parent, name| parent.get(name)).raw();
            if body.as_ptr_range().contains(&old.as_ptr()) {
                let start = old.as_ptr().addr() - body.as_ptr().addr();
                changed.extend([&body[copied..start], value(index).into().to_string().as_bytes()].concat());
                copied = start + old.len();
            }
        }
        self.request.body = [&changed, &body[copied..]].concat().into();
    }
}

impl Source {
    /// Gives the payload a new event ID and the draft's time. False if there is no telling where the ID is.
    pub fn refresh(&self, draft: &mut Draft) -> bool {
        let keys = |draft: &Draft| Vec::from_iter(self.preview(draft.clone()).iter().filter_map(Envelope::key));
        let before = keys(draft);
        self.provider.refresh(draft);
        self.overrides.refresh(draft);
        !keys(draft).iter().any(|key| before.contains(key))
    }

    /// The envelopes that the payload would make. No secret is needed.
    pub fn preview(&self, draft: Draft) -> Vec<Envelope> {
        let received_at = envelope::nanoseconds(draft.now).unwrap_or_default();
        // Signing also adds the headers in which some providers carry an event's identity.
        let envelopes = self.open(&self.sign(draft, b"preview")).envelopes;
        envelopes.into_iter().map(|envelope| Envelope { received_at, ..envelope }).collect()
    }

    fn sign(&self, mut draft: Draft, secret: &[u8]) -> Request {
        draft.request.query = self.public_url.split_once('?').map(|(_, query)| query.to_owned());
        draft.public_url.clone_from(&self.public_url);
        self.provider.sign(&mut draft, secret);
        draft.request
    }
}

impl Verifier {
    /// Signs as the provider would, with the source's first secret that can sign.
    pub fn sign(&self, draft: Draft) -> Option<Request> {
        let secret = self.credentials.iter().find_map(|credential| match credential {
            Credential::Shared(secret) => Some(secret),
            Credential::Ed25519(_) => None,
        });
        Some(self.source.sign(draft, secret?))
    }
}
