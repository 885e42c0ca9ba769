//! From a verified request to envelopes. Whatever cannot be understood still gets one, marked for quarantine.

use std::cell::LazyCell;

use bytes::Bytes;
use envelope::{Envelope, Origin, nanoseconds};
use json::{Json, Kind};
use rules::Context;

use crate::{Reply, Request, Source, Verified, fingerprint, overrides::Overrides};

/// Identifiers and types are cut to this many bytes in an envelope. Keys are made from the whole.
const MAX_LABEL: usize = 4096;
const MAX_HEADER: usize = 256;

/// Each event gets an envelope, so a batch of tiny ones would take many times its own size.
const MAX_BATCH: usize = 10_000;

pub struct Opened {
    /// One for each event, still without a delivery ID and time of receipt.
    pub envelopes: Vec<Envelope>,
    pub reply: Option<Reply>,
}

impl Verified<'_> {
    pub fn open(self) -> Opened {
        let mut opened = self.verifier.source.open(&self.request);
        let origin = if self.verifier.source.scope.provider == "app" { Origin::Published } else { Origin::Webhook };
        for envelope in &mut opened.envelopes {
            (envelope.secret_index, envelope.origin) = (self.secret_index as u32, origin as i32);
        }
        opened
    }
}

impl Source {
    /// The request's events, whether or not it is signed. Ingress gets them through [`Verified::open`].
    pub fn open(&self, request: &Request) -> Opened {
        let bytes = self.provider.document(request);
        let document = Json::parse(&bytes).map_err(|error| error.to_string());
        if let Some(reply) = document.as_ref().ok().and_then(|document| self.provider.handshake(*document)) {
            return Opened { envelopes: Vec::new(), reply: Some(reply) };
        }
        let envelopes = document.and_then(|document| {
            let context = LazyCell::new(|| Overrides::context(document, request));
            let event = |event, body| self.event(event, body, request, "", || context.with_body(event));
            Ok(match self.batch(document, || &context)? {
                None => vec![event(document, bytes.clone())],
                Some(batch) => {
                    batch.into_iter().map(|json| event(json, bytes.slice_ref(json.raw().as_bytes()))).collect()
                }
            })
        });
        let whole =
            |quarantine_reason| vec![Envelope { quarantine_reason, ..self.blank(request.body.clone(), request) }];
        Opened { envelopes: envelopes.unwrap_or_else(whole), reply: self.provider.reply() }
    }

    /// The events in something that was fetched or taken from an outbox, identified as if `request` had been pushed.
    /// `account` is whose they are, if they do not say.
    pub fn adopt(&self, request: &Request, account: &str, origin: Origin) -> Result<Vec<Envelope>, String> {
        let document = Json::parse(&request.body).map_err(|error| error.to_string())?;
        let context = LazyCell::new(|| Overrides::context(document, request));
        let events = match self.scope.provider.as_str() {
            "poll" => self.batch(document, || &context)?.ok_or("the answer is not a list; set `identity.batch`")?,
            _ => vec![document],
        };
        let adopt = |event: Json| {
            let body = request.body.slice_ref(event.raw().as_bytes());
            Envelope { origin: origin as i32, ..self.event(event, body, request, account, || context.with_body(event)) }
        };
        Ok(events.into_iter().map(adopt).collect())
    }

    /// The events of a batch, or nothing if the document is itself the event.
    fn batch<'a, 'c>(
        &self,
        document: Json<'a>,
        context: impl FnOnce() -> &'c Context,
    ) -> Result<Option<Vec<Json<'a>>>, String> {
        let list = match &self.overrides.batch {
            Some(batch) => Json::from_raw(&document.raw()[batch.list_in_body(context()).map_err(|error| error.0)?]),
            None if self.provider.sends_batches() && document.kind() == Kind::Array => document,
            None => return Ok(None),
        };
        let mut events = Vec::new();
        list.for_each_element(|event| events.extend((events.len() <= MAX_BATCH).then_some(event)));
        if events.len() > MAX_BATCH {
            Err(format!("the batch has more than {MAX_BATCH} events"))
        } else {
            Ok(Some(events))
        }
    }

    fn event(
        &self,
        event: Json,
        body: Bytes,
        request: &Request,
        account: &str,
        context: impl FnOnce() -> Context,
    ) -> Envelope {
        let configured = self.overrides.ignore.iter().map(String::as_str);
        let ignored: Vec<_> = self.provider.changing_fields().iter().copied().chain(configured).collect();
        let mut identity = self.provider.identify(event, request);
        self.overrides.apply(&mut identity, event, &ignored, context);

        let qualified = identity.id.as_ref().zip(identity.qualifier).map(|(id, qualifier)| format!("{id}:{qualifier}"));
        let account = identity.account.unwrap_or_else(|| account.to_owned());
        let key = match (qualified.as_ref().or(identity.id.as_ref()), identity.unexpected) {
            (_, Some(reason)) => Err(reason),
            (None, _) => Err("the event has no ID".to_owned()),
            _ if !self.expects(&account) => Err("the event's account is not in the source's `accounts`".to_owned()),
            (Some(id), _) => Ok(self.scope.event_key(&account, id)),
        };
        // Fingerprints that leave out different fields cannot be compared, any more than those of two API versions.
        let ignoring =
            (!self.overrides.ignore.is_empty()).then(|| format!("without {}", self.overrides.ignore.join(", ")));
        let label = |text: Option<String>| cut(text.unwrap_or_default(), MAX_LABEL);
        Envelope {
            event_key: key.as_ref().map(|key| Bytes::copy_from_slice(key.as_bytes())).unwrap_or_default(),
            quarantine_reason: key.err().unwrap_or_default(),
            subject_key: identity
                .subject
                .map(|id| self.scope.subject_key(&id).as_bytes().to_vec().into())
                .unwrap_or_default(),
            account: label(Some(account)),
            event_id: label(identity.id),
            qualified_id: label(qualified),
            event_type: label(identity.event_type),
            object_id: label(identity.object_id),
            provider_delivery_id: label(identity.delivery_id),
            correlation_id: label(identity.correlation_id),
            schema: label(
                identity.schema.into_iter().chain(ignoring).reduce(|version, ignoring| format!("{version} {ignoring}")),
            ),
            occurred_at: identity.occurred_at.and_then(nanoseconds),
            object_version: identity.version,
            fingerprint: Bytes::copy_from_slice(&fingerprint::of(event, &ignored)),
            fingerprint_version: fingerprint::VERSION,
            ..self.blank(body, request)
        }
    }

    pub fn expects(&self, account: &str) -> bool {
        let account = if account.is_empty() { "none" } else { account };
        self.accounts
            .as_ref()
            .is_none_or(|accounts| accounts.iter().any(|expected| expected.eq_ignore_ascii_case(account)))
    }

    fn blank(&self, body: Bytes, request: &Request) -> Envelope {
        let kept = ["content-type", "user-agent"].iter().chain(self.provider.evidence_headers());
        let headers =
            kept.filter_map(|name| Some((name.to_string(), cut(request.header(name)?.to_owned(), MAX_HEADER))));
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
fn cut(text: String, limit: usize) -> String {
    if text.len() <= limit {
        return text;
    }
    let hash = envelope::KeyBuilder::new("label").part(&text).finish();
    format!("{}…{}", &text[..text.floor_char_boundary(limit)], hash.simple())
}
