use base64::prelude::*;
use jiff::Timestamp;
use json::Json;

use crate::{
    Draft, Refusal, Request, fingerprint,
    provider::{Identity, Provider},
    signature::{Message, Signature, sha256},
    time::signed_milliseconds,
};

/// Never `X-HubSpot-Signature`, which has no timestamp.
const SIGNATURE: &str = "x-hubspot-signature-v3";
const TIMESTAMP: &str = "x-hubspot-request-timestamp";

pub(super) struct HubSpot;

fn message<'a>(url: &str, body: &'a [u8], time: &str) -> Message<'a> {
    // HubSpot decodes these escapes and no others. None of them makes a `%`, so the order does not matter.
    let decode = |url: String, byte: u8| url.replace(&format!("%{byte:02X}"), char::from(byte).encode_utf8(&mut [0]));
    let url = ":/?@!$'()*,;".bytes().fold(url.to_owned(), decode);
    vec![format!("POST{url}").into_bytes().into(), body.into(), time.as_bytes().to_vec().into()]
}

impl Provider for HubSpot {
    fn signs_url(&self) -> bool {
        true
    }

    fn signature<'a>(&self, request: &'a Request, url: &str) -> Result<Signature<'a>, Refusal> {
        let (digest, time) = (request.signed_header(SIGNATURE)?, request.signed_header(TIMESTAMP)?);
        Ok(Signature::sha256(BASE64_STANDARD.decode(digest).ok(), message(url, &request.body, time))
            .at(signed_milliseconds(time)?))
    }

    fn sends_batches(&self) -> bool {
        true
    }

    fn identify(&self, event: Json, _: &Request) -> Identity {
        let [id, subscription_type, event_type, portal, occurred_at, objects @ ..] = event.pick([
            "eventId",
            "subscriptionType",
            "eventType",
            "portalId",
            "occurredAt",
            "objectId",
            "fromObjectId",
            "primaryObjectId",
        ]);
        let event_type = subscription_type.as_id().or_else(|| event_type.as_id());
        let object_id = objects.into_iter().find_map(Json::as_id);
        let contact =
            object_id.clone().filter(|_| event_type.as_ref().is_some_and(|kind| kind.starts_with("contact.")));
        Identity {
            // A contact's ID is unique only in its portal.
            subject: portal.as_id().zip(contact).map(|(portal, contact)| format!("{portal}/{contact}")),
            id: id.as_id(),
            // HubSpot says that `eventId` is not unique, so only the whole element tells two events apart.
            qualifier: Some(hex::encode(fingerprint::of_identity(event, self.changing_fields()))),
            event_type,
            account: portal.as_id(),
            object_id,
            occurred_at: occurred_at.as_i64().and_then(|milliseconds| Timestamp::from_millisecond(milliseconds).ok()),
            ..Identity::default()
        }
    }

    fn changing_fields(&self) -> &[&str] {
        &["attemptNumber"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = draft.now.as_millisecond().to_string();
        let digest = BASE64_STANDARD.encode(sha256(secret, &message(&draft.url(), &draft.request.body, &time)));
        draft.set_header(SIGNATURE, &digest);
        draft.set_header(TIMESTAMP, &time);
    }

    fn refresh(&self, draft: &mut Draft) {
        let first = envelope::KeyBuilder::new("fresh").part(&draft.unique).finish().as_fields().0;
        draft.set_each(&["eventId"], |index| u64::from(first) + index as u64);
        let now = draft.now.as_millisecond();
        draft.set_each(&["occurredAt"], |_| now);
    }
}
