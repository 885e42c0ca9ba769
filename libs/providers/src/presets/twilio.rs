//! Twilio Event Streams: batches of CloudEvents.

use json::Json;
use ring::digest::{SHA256, digest};

use super::twilio_signature;
use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, values},
    time::event_time,
};

pub(super) struct EventStreams;

impl Provider for EventStreams {
    fn signs_url(&self) -> bool {
        true
    }

    /// Only the URL is signed. The body is tied to it by a hash in the query.
    fn signature<'a>(&self, request: &'a Request, url: &str) -> Result<Signature<'a>, Refusal> {
        let signature = twilio_signature::read(request, url, "")?;
        let hash = url.split_once('?').and_then(|(_, query)| values(query, '&', "bodySHA256").last());
        let hash = hash.ok_or(Refusal::Malformed("the URL has no bodySHA256, so the body is not signed"))?;
        match hex::decode(hash).is_ok_and(|hash| hash == digest(&SHA256, &request.body).as_ref()) {
            true => Ok(signature),
            false => Err(Refusal::Altered),
        }
    }

    fn sends_batches(&self) -> bool {
        true
    }

    fn identify(&self, event: Json, _: &Request) -> Identity {
        let [id, event_type, source, time, dataschema, data] =
            event.pick(["id", "type", "source", "time", "dataschema", "data"]);
        // Such as /2010-04-01/Accounts/AC…/Messages/SM….json
        let source = source.as_id().unwrap_or_default();
        let mut path = source.trim_end_matches(".json").split('/').filter(|segment| !segment.is_empty());
        let is_test = event_type.as_id().is_some_and(|kind| kind == "com.twilio.eventstreams.test-event");
        Identity {
            id: id.as_id(),
            // Every test event has the account's SID for an ID.
            qualifier: is_test.then(|| data.get("test_id").as_id().or_else(|| time.as_id())).flatten(),
            event_type: event_type.as_id(),
            account: path.clone().skip_while(|segment| *segment != "Accounts").nth(1).map(str::to_owned),
            object_id: path.next_back().map(str::to_owned),
            schema: dataschema.as_id(),
            occurred_at: event_time(time),
            ..Identity::default()
        }
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let hash = format!("bodySHA256={}", hex::encode(digest(&SHA256, &draft.request.body)));
        draft.request.query = Some(draft.request.query.take().map_or(hash.clone(), |query| format!("{query}&{hash}")));
        twilio_signature::write(draft, secret, "");
    }

    fn refresh(&self, draft: &mut Draft) {
        let (unique, now) = (draft.unique.clone(), format!("{:.3}", draft.now));
        draft.set_each(&["id"], |index| format!("EZ{unique}{index}"));
        draft.set_each(&["time"], |_| now.as_str());
    }
}
