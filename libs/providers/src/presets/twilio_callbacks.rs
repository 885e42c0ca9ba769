//! Twilio's classic callbacks: one form, with no event ID.

use std::collections::BTreeSet;

use bytes::Bytes;
use json::Json;

use super::twilio_signature;
use crate::{
    Draft, Refusal, Reply, Request, form,
    provider::{Identity, Provider},
    signature::Signature,
};

pub(super) struct Callbacks;

/// The form is decoded before it is verified, so a stranger's must not be able to fill memory.
const MAX_FORM: usize = 256 << 10;

/// Each name and value, sorted, with identical pairs counted once.
fn signed_pairs(body: &[u8]) -> String {
    BTreeSet::from_iter(form_urlencoded::parse(body)).into_iter().flat_map(|(name, value)| [name, value]).collect()
}

impl Provider for Callbacks {
    fn signs_url(&self) -> bool {
        true
    }

    fn max_body(&self) -> usize {
        MAX_FORM
    }

    fn signature<'a>(&self, request: &'a Request, url: &str) -> Result<Signature<'a>, Refusal> {
        twilio_signature::read(request, url, &signed_pairs(&request.body))
    }

    fn document(&self, request: &Request) -> Bytes {
        form::to_json(&request.body)
    }

    fn identify(&self, event: Json, request: &Request) -> Identity {
        let [message, call, account, sequence, statuses @ ..] = event.pick([
            "MessageSid",
            "CallSid",
            "AccountSid",
            "SequenceNumber",
            "MessageStatus",
            "CallStatus",
            "SmsStatus",
        ]);
        let (sid, status) = (message.as_id().or_else(|| call.as_id()), statuses.into_iter().find_map(Json::as_id));
        Identity {
            id: sid.clone(),
            // The SID names the message or call. An event is one of its statuses.
            qualifier: Some(Vec::from_iter(status.iter().cloned().chain(sequence.as_id())).join(":")),
            event_type: status,
            account: account.as_id(),
            object_id: sid,
            delivery_id: request.header("i-twilio-idempotency-token").map(str::to_owned),
            version: sequence.as_id().and_then(|number| number.parse().ok()),
            ..Identity::default()
        }
    }

    /// A hook for incoming messages or calls must answer in TwiML. This says "do nothing".
    fn reply(&self) -> Option<Reply> {
        Some(Reply { header: ("content-type", "text/xml".into()), body: "<Response/>".into() })
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        // An editor's last newline would become part of the last value.
        draft.request.body = draft.request.body.slice_ref(draft.request.body.trim_ascii_end());
        draft.set_header("content-type", "application/x-www-form-urlencoded");
        twilio_signature::write(draft, secret, &signed_pairs(&draft.request.body));
    }

    fn refresh(&self, draft: &mut Draft) {
        let pairs = form_urlencoded::parse(draft.request.body.trim_ascii_end()).map(|(name, value)| match &*name {
            "MessageSid" | "SmsSid" => (name, format!("SM{}", draft.unique).into()),
            "CallSid" => (name, format!("CA{}", draft.unique).into()),
            _ => (name, value),
        });
        draft.request.body = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish().into();
    }
}
