use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, prefixed, sha256, values},
    time::{event_time, signed_seconds},
};

const HEADER: &str = "paddle-signature";

pub(super) struct Paddle;

impl Provider for Paddle {
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let header = request.signed_header(HEADER)?;
        let time = values(header, ';', "ts").next().unwrap_or_default();
        let offered = values(header, ';', "h1").filter_map(|digest| hex::decode(digest).ok());
        Ok(Signature::sha256(offered, prefixed(format!("{time}:"), &request.body)).at(signed_seconds(time)?))
    }

    fn identify(&self, event: Json, _: &Request) -> Identity {
        let [id, event_type, notification_id, occurred_at, data] =
            event.pick(["event_id", "event_type", "notification_id", "occurred_at", "data"]);
        let [object_id, customer] = data.pick(["id", "customer_id"]).map(Json::as_id);
        Identity {
            subject: customer.or_else(|| object_id.clone().filter(|id| id.starts_with("ctm_"))),
            id: id.as_id(),
            event_type: event_type.as_id(),
            delivery_id: notification_id.as_id(),
            object_id,
            occurred_at: event_time(occurred_at),
            ..Identity::default()
        }
    }

    /// A replay has a new one.
    fn changing_fields(&self) -> &[&str] {
        &["notification_id"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = draft.now.as_second();
        let digest = hex::encode(sha256(secret, &prefixed(format!("{time}:"), &draft.request.body)));
        draft.set_header(HEADER, &format!("ts={time};h1={digest}"));
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_field(&["event_id"], format!("evt_{}", draft.unique));
        draft.set_field(&["notification_id"], format!("ntf_{}", draft.unique));
        draft.set_field(&["occurred_at"], format!("{:.6}", draft.now));
    }
}
