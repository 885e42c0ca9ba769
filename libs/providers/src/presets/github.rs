use bytes::Bytes;
use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, sha256},
    time::event_time,
};

/// Never `X-Hub-Signature`, which is SHA-1.
const SIGNATURE: &str = "x-hub-signature-256";
const DELIVERY: &str = "x-github-delivery";
const EVENT: &str = "x-github-event";

pub(super) struct GitHub;

impl Provider for GitHub {
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let digest =
            request.signed_header(SIGNATURE)?.strip_prefix("sha256=").and_then(|digest| hex::decode(digest).ok());
        Ok(Signature::sha256(digest, vec![request.body[..].into()]))
    }

    /// A hook that is set to send a form puts the JSON in its one field.
    fn document(&self, request: &Request) -> Bytes {
        let Some(encoded) = request.body.strip_prefix(b"payload=") else { return request.body.clone() };
        // Not through `form_urlencoded`, which would replace bytes that are not UTF-8.
        let spaced: Vec<u8> = encoded.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
        percent_encoding::percent_decode(&spaced).collect()
    }

    fn identify(&self, event: Json, request: &Request) -> Identity {
        let name = request.header(EVENT);
        let object = match name.unwrap_or_default() {
            "issues" => "issue",
            "pull_request_review" => "review",
            name if name.ends_with("_comment") => "comment",
            name => name,
        };
        let [action, sender, installation, organization, repository] =
            event.pick(["action", "sender", "installation", "organization", "repository"]);
        let [id, node_id, updated_at] = event.get(object).pick(["id", "node_id", "updated_at"]);
        Identity {
            // Despite its name it identifies the event: a redelivery has the same one.
            id: request.header(DELIVERY).map(str::to_owned),
            event_type: name
                .map(|name| action.as_id().map_or_else(|| name.to_owned(), |action| format!("{name}.{action}"))),
            account: [installation, organization, repository].into_iter().find_map(|scope| scope.get("id").as_id()),
            subject: sender.get("id").as_id(),
            object_id: id.as_id().or_else(|| node_id.as_id()),
            // It orders the object's states, but is not when the event occurred: a deleted comment keeps its old one.
            version: event_time(updated_at).and_then(envelope::nanoseconds),
            ..Identity::default()
        }
    }

    fn evidence_headers(&self) -> &[&str] {
        &["x-github-hook-id"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        draft.default_header(DELIVERY, &draft.body_id());
        draft.default_header(EVENT, "ping");
        draft.set_header(
            SIGNATURE,
            &format!("sha256={}", hex::encode(sha256(secret, &[draft.request.body[..].into()]))),
        );
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_header(DELIVERY, &draft.unique.clone());
    }
}
