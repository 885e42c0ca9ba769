//! The user's own application, which shows a secret as its bearer token.

use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, sha256},
    time::event_time,
};

const KEY: &str = "idempotency-key";

pub(super) struct App;

impl Provider for App {
    /// Two keys give one HMAC only if they are equal, so this compares the token with each secret in constant time.
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let token = request
            .signed_header("authorization")?
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let message = vec![b"bearer"[..].into()];
        Ok(Signature::sha256(
            token.map(|(_, token)| sha256(token.trim().as_bytes(), &message).as_ref().to_vec()),
            message,
        ))
    }

    fn identify(&self, event: Json, request: &Request) -> Identity {
        let [event_type, timestamp, data] = event.pick(["type", "timestamp", "data"]);
        let key = request.header(KEY).map(|key| key.trim_matches('"')).filter(|key| !key.is_empty());
        Identity {
            id: Some(key.map_or_else(|| uuid::Uuid::now_v7().to_string(), str::to_owned)),
            unexpected: event_type.as_id().is_none().then(|| "the body has no `type`".into()),
            event_type: event_type.as_id(),
            object_id: data.get("id").as_id(),
            occurred_at: event_time(timestamp),
            ..Identity::default()
        }
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        draft.set_header("authorization", &format!("Bearer {}", String::from_utf8_lossy(secret)));
        draft.default_header(KEY, &draft.body_id());
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_header(KEY, &draft.unique.clone());
        draft.set_field(&["timestamp"], draft.now.to_string());
    }
}
