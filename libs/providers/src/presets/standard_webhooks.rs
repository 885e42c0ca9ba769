//! Standard Webhooks, and Svix, which is the same with other header names.

use base64::{engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64, prelude::*};
use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Credential, Signature, prefixed, sha256},
    time::{event_time, signed_seconds},
};

pub(super) struct StandardWebhooks;

/// The secret of a `v1` signature. The `http` effect signs with it too.
pub struct SigningKey(Vec<u8>);

impl SigningKey {
    pub fn parse(secret: &str) -> Result<Self, String> {
        let key = BASE64.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok().filter(|key| !key.is_empty());
        key.map(Self).ok_or_else(|| "write whsec_ and then base64, such as from `openssl rand -base64 32`".into())
    }

    /// One entry of the `webhook-signature` header.
    pub fn sign(&self, id: &str, time: i64, body: &[u8]) -> String {
        format!("v1,{}", BASE64.encode(sha256(&self.0, &prefixed(format!("{id}.{time}."), body))))
    }
}

fn header<'a>(request: &'a Request, name: &str) -> Result<&'a str, Refusal> {
    request
        .signed_header(&format!("webhook-{name}"))
        .or_else(|missing| request.header(&format!("svix-{name}")).ok_or(missing))
}

impl Provider for StandardWebhooks {
    /// The key picks the scheme. Taken as an HMAC secret, a public key would let anyone sign.
    fn credential(&self, secret: &str) -> Result<Credential, String> {
        let Some(public) = secret.strip_prefix("whpk_") else {
            return SigningKey::parse(secret).map(|key| Credential::Shared(key.0));
        };
        let key = BASE64.decode(public).ok().filter(|key| key.len() == 32);
        key.map(Credential::Ed25519).ok_or_else(|| "write whpk_ and then the base64 of 32 bytes".into())
    }

    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let (entries, id, time) =
            (header(request, "signature")?, header(request, "id")?, header(request, "timestamp")?);
        let offered =
            |scheme| entries.split(' ').filter_map(move |entry| BASE64.decode(entry.strip_prefix(scheme)?).ok());
        let signature = Signature::sha256(offered("v1,"), prefixed(format!("{id}.{time}."), &request.body));
        // Each one costs a pass over the body, and a rotation needs two.
        Ok(Signature { ed25519: offered("v1a,").take(4).collect(), ..signature }.at(signed_seconds(time)?))
    }

    fn identify(&self, event: Json, request: &Request) -> Identity {
        let [event_type, timestamp, data] = event.pick(["type", "timestamp", "data"]);
        Identity {
            id: header(request, "id").ok().map(str::to_owned),
            event_type: event_type.as_id(),
            object_id: data.get("id").as_id(),
            occurred_at: event_time(timestamp),
            ..Identity::default()
        }
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let id = header(&draft.request, "id").map_or_else(|_| format!("msg_{}", draft.body_id()), str::to_owned);
        let time = draft.now.as_second();
        draft.set_header("webhook-signature", &SigningKey(secret.to_vec()).sign(&id, time, &draft.request.body));
        draft.set_header("webhook-id", &id);
        draft.set_header("webhook-timestamp", &time.to_string());
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_header("webhook-id", &format!("msg_{}", draft.unique));
        draft.set_field(&["timestamp"], draft.now.to_string());
    }
}
