use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, prefixed, sha256},
    time::signed_seconds,
};

const SIGNATURE: &str = "x-webhook-signature";
const TIMESTAMP: &str = "x-webhook-timestamp";
const EVENT_ID: &str = "x-webhook-event-id";
const EVENT_TYPE: &str = "x-webhook-event-type";

pub(super) struct Semitexa;

impl Provider for Semitexa {
    /// Semitexa's own receiver takes a signature without a timestamp, but its sender never makes one.
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let digest =
            request.signed_header(SIGNATURE)?.strip_prefix("sha256=").and_then(|digest| hex::decode(digest).ok());
        let time = request.signed_header(TIMESTAMP)?;
        Ok(Signature::sha256(digest, prefixed(format!("{time}."), &request.body)).at(signed_seconds(time)?))
    }

    /// These headers are a convention that the sending application has to follow.
    fn identify(&self, _: Json, request: &Request) -> Identity {
        let text = |name| request.header(name).map(str::to_owned);
        Identity { id: text(EVENT_ID), event_type: text(EVENT_TYPE), ..Identity::default() }
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = draft.now.as_second().to_string();
        let digest = hex::encode(sha256(secret, &prefixed(format!("{time}."), &draft.request.body)));
        draft.set_header(SIGNATURE, &format!("sha256={digest}"));
        draft.set_header(TIMESTAMP, &time);
        draft.default_header(EVENT_ID, &draft.body_id());
        draft.default_header(EVENT_TYPE, "example");
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_header(EVENT_ID, &draft.unique.clone());
    }
}
