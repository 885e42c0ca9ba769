use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;
use json::Json;

use crate::{
    Draft, Refusal,
    signature::{Credential, Signature},
};

/// A request as it arrived.
#[derive(Clone, Default)]
pub struct Request {
    pub headers: HeaderMap,
    /// The URL's query, without the `?` and not decoded.
    pub query: Option<String>,
    pub body: Bytes,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let text = str::from_utf8(self.headers.get(name)?.as_bytes()).ok()?.trim();
        (!text.is_empty()).then_some(text)
    }

    pub fn is_gzipped(&self) -> bool {
        self.header("content-encoding")
            .is_some_and(|coding| ["gzip", "x-gzip"].contains(&coding.to_lowercase().as_str()))
    }

    /// A header without which there is nothing to verify.
    pub(crate) fn signed_header(&self, name: &str) -> Result<&str, Refusal> {
        self.header(name).ok_or_else(|| Refusal::Missing(name.to_owned()))
    }
}

/// The body of a 200 for a sender that expects one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub header: (&'static str, String),
    pub body: String,
}

/// What an event says about itself.
#[derive(Default)]
pub(crate) struct Identity {
    pub id: Option<String>,
    /// What else tells events apart, where `id` alone does not.
    pub qualifier: Option<String>,
    pub event_type: Option<String>,
    pub account: Option<String>,
    pub object_id: Option<String>,
    /// The person whom it is about, for erasure.
    pub subject: Option<String>,
    pub delivery_id: Option<String>,
    pub correlation_id: Option<String>,
    pub schema: Option<String>,
    pub occurred_at: Option<Timestamp>,
    pub version: Option<i64>,
    /// Why this source must not act on the event, though it is well signed.
    pub unexpected: Option<String>,
}

/// One sender's contract.
pub(crate) trait Provider: Send + Sync {
    /// Reads a configured secret. The error says what to write, and does not repeat the secret.
    fn credential(&self, secret: &str) -> Result<Credential, String> {
        Ok(Credential::Shared(secret.as_bytes().to_vec()))
    }

    /// Whether the source needs a `public_url`.
    fn signs_url(&self) -> bool {
        false
    }

    /// Whether [`Provider::identify`] finds an ID without the source's help.
    fn knows_identity(&self) -> bool {
        true
    }

    fn max_body(&self) -> usize {
        envelope::MAX_BODY
    }

    /// What the request claims: its signatures, and the bytes that they are meant to cover.
    fn signature<'a>(&self, request: &'a Request, url: &str) -> Result<Signature<'a>, Refusal>;

    /// The JSON in a verified request.
    fn document(&self, request: &Request) -> Bytes {
        request.body.clone()
    }

    /// The answer to a request that only tests the endpoint, and holds no event.
    fn handshake(&self, _document: Json) -> Option<Reply> {
        None
    }

    /// The answer to every other request, if an empty one will not do.
    fn reply(&self) -> Option<Reply> {
        None
    }

    /// Whether a JSON array is a list of events.
    fn sends_batches(&self) -> bool {
        false
    }

    fn identify(&self, event: Json, request: &Request) -> Identity;

    /// The fields that change when the sender delivers an event again, each as a path with dots.
    fn changing_fields(&self) -> &[&str] {
        &[]
    }

    /// The headers worth keeping as evidence, beyond the content type and user agent.
    fn evidence_headers(&self) -> &[&str] {
        &[]
    }

    /// Does what the sender does to a payload before it posts it.
    fn sign(&self, draft: &mut Draft, secret: &[u8]);

    /// Makes a payload into a new event that has just happened.
    fn refresh(&self, draft: &mut Draft);
}
