//! Reading one object, to settle a tie.

use envelope::{Compression, Envelope};
use json::Json;
use providers::Feed;

use crate::Api;

impl Api {
    /// The event with its object as the provider has it now. The error holds nothing from the object.
    pub async fn refresh(&self, event: &Envelope) -> Result<Envelope, String> {
        let is_stripe = matches!(self.settings().feed, Feed::Stripe);
        let payload = event.payload().map_err(|error| error.to_string())?;
        let body = Json::parse(&payload).map_err(|error| error.to_string())?;
        let old = if is_stripe { body.get("data").get("object") } else { body.get("data") };
        let id = old.get("id").as_id().ok_or("the event's object has no ID")?;

        let collection = collection(is_stripe, &event.event_type, old.get("object").as_id());
        let mut request = self.get(&event.account, self.address("", collection.split('/').chain([&*id]))?)?;
        // In the event's own API version, so that the rules find the same fields.
        if let Some(version) = body.get("api_version").as_id().filter(|_| is_stripe) {
            request = request.header("stripe-version", version);
        }
        let answer = self.send(request).await.map_err(|failure| failure.reason)?.body;

        let new = Json::parse(&answer).map_err(|error| error.to_string())?;
        let new = if is_stripe { new } else { new.get("data") };
        if new.get("id").as_id() != Some(id) {
            return Err("the answer is not the object that was asked for".into());
        }
        let start = old.raw().as_ptr().addr() - payload.as_ptr().addr();
        let body = [&payload[..start], new.raw().as_bytes(), &payload[start + old.raw().len()..]].concat().into();
        Ok(Envelope { body, compression: Compression::None as i32, ..event.clone() })
    }
}

/// Both providers name a collection after its kind of object, which is also in the event's type.
fn collection(is_stripe: bool, event_type: &str, kind: Option<String>) -> String {
    let from_type = event_type.rsplit('.').nth(1).unwrap_or_default();
    match is_stripe {
        true => format!("v1/{}s", kind.as_deref().unwrap_or(from_type).replace('.', "/")),
        false => format!("{from_type}s"),
    }
}
