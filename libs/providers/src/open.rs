//! From a verified request to envelopes. Whatever cannot be understood still gets one, marked for quarantine.

use bytes::Bytes;
use envelope::{Envelope, nanoseconds};
use json::Json;

use crate::{Reply, Request, Source, Verified, fingerprint};

/// Identifiers, types and headers are cut to this many bytes in an envelope. Keys are made from the whole.
const MAX_LABEL: usize = 4096;

pub struct Opened {
    /// One for each event, still without a delivery ID and time of receipt.
    pub envelopes: Vec<Envelope>,
    pub reply: Option<Reply>,
}

impl Verified<'_> {
    pub fn open(self) -> Opened {
        let mut envelopes = self.verifier.source.envelopes(&self.request);
        envelopes.iter_mut().for_each(|envelope| envelope.secret_index = self.secret_index as u32);
        Opened { envelopes, reply: None }
    }
}

impl Source {
    /// The request's events, whether or not it is signed. Ingress gets them through [`Verified::open`].
    pub(crate) fn envelopes(&self, request: &Request) -> Vec<Envelope> {
        match Json::parse(&request.body) {
            Ok(event) => vec![self.event(event, request.body.clone(), request)],
            Err(error) => {
                vec![Envelope { quarantine_reason: error.to_string(), ..self.blank(request.body.clone(), request) }]
            }
        }
    }

    fn event(&self, event: Json, body: Bytes, request: &Request) -> Envelope {
        let identity = self.provider.identify(event, request);
        let account = identity.account.unwrap_or_default();
        let key = match (&identity.id, identity.unexpected) {
            (_, Some(reason)) => Err(reason),
            (None, _) => Err("the event has no ID".to_owned()),
            (Some(id), _) => Ok(self.scope.event_key(&account, id)),
        };
        Envelope {
            event_key: key.as_ref().map(|key| Bytes::copy_from_slice(key.as_bytes())).unwrap_or_default(),
            quarantine_reason: key.err().unwrap_or_default(),
            account: label(Some(account)),
            event_id: label(identity.id),
            event_type: label(identity.event_type),
            object_id: label(identity.object_id),
            provider_delivery_id: label(identity.delivery_id),
            correlation_id: label(identity.correlation_id),
            schema: label(identity.schema),
            occurred_at: identity.occurred_at.and_then(nanoseconds),
            object_version: identity.version,
            fingerprint: Bytes::copy_from_slice(&fingerprint::of(event, self.provider.changing_fields())),
            fingerprint_version: fingerprint::VERSION,
            ..self.blank(body, request)
        }
    }

    fn blank(&self, body: Bytes, request: &Request) -> Envelope {
        let kept = ["content-type", "user-agent"].iter().chain(self.provider.evidence_headers());
        let headers = kept.filter_map(|name| Some((name.to_string(), label(Some(request.header(name)?.to_owned())))));
        Envelope {
            environment: self.scope.environment.clone(),
            tenant: self.scope.tenant.clone(),
            provider: self.scope.provider.clone(),
            source: self.scope.source.clone(),
            headers: headers.collect(),
            body,
            ..Envelope::default()
        }
    }
}

/// A label that was cut ends in a hash of the whole, so labels that differed still do.
fn label(text: Option<String>) -> String {
    let text = text.unwrap_or_default();
    if text.len() <= MAX_LABEL {
        return text;
    }
    let hash = envelope::KeyBuilder::new("label").part(&text).finish();
    format!("{}…{}", &text[..text.floor_char_boundary(MAX_LABEL)], hash.simple())
}
