use std::sync::Arc;

use config::Section;
use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, prefixed, sha256, values},
    time::{event_time, signed_seconds},
};

const HEADER: &str = "stripe-signature";

struct Stripe {
    live: bool,
}

pub(super) fn read(source: &Section) -> Option<Arc<dyn Provider>> {
    Some(Arc::new(Stripe { live: source.choice("mode", &[("live", true), ("test", false)]).unwrap_or(true) }))
}

impl Provider for Stripe {
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let header = request.signed_header(HEADER)?;
        let time = values(header, ',', "t").next().unwrap_or_default();
        let offered = values(header, ',', "v1").filter_map(|digest| hex::decode(digest).ok());
        Ok(Signature::sha256(offered, prefixed(format!("{time}."), &request.body)).at(signed_seconds(time)?))
    }

    fn identify(&self, event: Json, _: &Request) -> Identity {
        let [id, event_type, created, livemode, account, context, api_version, data, related_object] = event.pick([
            "id",
            "type",
            "created",
            "livemode",
            "account",
            "context",
            "api_version",
            "data",
            "related_object",
        ]);
        // A live Connect endpoint is sent test events too, with a good signature.
        let unexpected = match livemode.as_bool() {
            Some(false) if self.live => Some("a test-mode event reached a source with mode = \"live\""),
            Some(true) if !self.live => Some("a live event reached a source with mode = \"test\""),
            _ => None,
        };
        let [object_id, customer] = data.get("object").pick(["id", "customer"]);
        let object_id = object_id.as_id().or_else(|| related_object.get("id").as_id());
        let itself = || object_id.clone().filter(|id| id.starts_with("cus_"));
        Identity {
            subject: customer.as_id().or_else(|| customer.get("id").as_id()).or_else(itself),
            id: id.as_id(),
            event_type: event_type.as_id(),
            // Thin events have `context` and `related_object` where snapshots have `account` and `data`.
            account: account.as_id().or_else(|| context.as_id()),
            object_id,
            schema: api_version.as_id(),
            occurred_at: event_time(created),
            unexpected: unexpected.map(str::to_owned),
            ..Identity::default()
        }
    }

    fn changing_fields(&self) -> &[&str] {
        &["pending_webhooks"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = draft.now.as_second();
        let digest = hex::encode(sha256(secret, &prefixed(format!("{time}."), &draft.request.body)));
        draft.set_header(HEADER, &format!("t={time},v1={digest}"));
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_field(&["id"], format!("evt_{}", draft.unique));
        match Json::parse(&draft.request.body).is_ok_and(|event| event.get("created").as_text().is_some()) {
            true => draft.set_field(&["created"], format!("{:.3}", draft.now)),
            false => draft.set_field(&["created"], draft.now.as_second()),
        }
    }
}
