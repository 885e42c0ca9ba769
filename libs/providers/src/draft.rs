//! The sender's side, for `hooklatch send` and `hooklatch plan`.

use bytes::Bytes;
use envelope::Envelope;
use http::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use json::Json;

use crate::{Request, Source, Verifier, signature::Credential};

/// A payload on its way to being a request.
#[derive(Clone)]
pub struct Draft {
    pub(crate) request: Request,
    pub(crate) now: Timestamp,
    /// Makes IDs that no other draft has.
    pub(crate) unique: String,
}

impl Draft {
    pub fn new(body: Bytes, headers: HeaderMap, now: Timestamp, unique: String) -> Self {
        let mut draft = Self { request: Request { headers, query: None, body }, now, unique };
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

    /// Replaces a field's value, if the payload has that field, and leaves every other byte as it is.
    pub(crate) fn set_field(&mut self, path: &[&str], value: impl Into<serde_json::Value>) {
        let body = &self.request.body;
        let Ok(event) = Json::parse(body) else { return };
        let old = path.iter().fold(event, |parent, name| parent.get(name)).raw();
        if body.as_ptr_range().contains(&old.as_ptr()) {
            let start = old.as_ptr().addr() - body.as_ptr().addr();
            self.request.body =
                [&body[..start], value.into().to_string().as_bytes(), &body[start + old.len()..]].concat().into();
        }
    }
}

impl Source {
    /// Gives the payload a new event ID and the draft's time.
    pub fn refresh(&self, draft: &mut Draft) {
        self.provider.refresh(draft);
    }

    /// The envelopes that the payload would make. No secret is needed.
    pub fn preview(&self, mut draft: Draft) -> Vec<Envelope> {
        // Signing also adds the headers in which some providers carry an event's identity.
        self.provider.sign(&mut draft, b"preview");
        let received_at = envelope::nanoseconds(draft.now).unwrap_or_default();
        self.envelopes(&draft.request).into_iter().map(|envelope| Envelope { received_at, ..envelope }).collect()
    }
}

impl Verifier {
    /// Signs as the provider would, with the source's first secret that can sign.
    pub fn sign(&self, mut draft: Draft) -> Option<Request> {
        let Credential::Shared(secret) = self.credentials.first()?;
        self.source.provider.sign(&mut draft, secret);
        Some(draft.request)
    }
}
