use base64::prelude::*;
use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::{Signature, sha256},
    time::{event_time, parse_time},
};

pub(super) struct Shopify;

/// The newer Events have the same headers without the `X-`.
fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.header(&format!("x-shopify-{name}")).or_else(|| request.header(&format!("shopify-{name}")))
}

impl Provider for Shopify {
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let digest = header(request, "hmac-sha256").ok_or_else(|| Refusal::Missing("x-shopify-hmac-sha256".into()))?;
        Ok(Signature::sha256(BASE64_STANDARD.decode(digest).ok(), vec![request.body[..].into()]))
    }

    fn identify(&self, event: Json, request: &Request) -> Identity {
        let (text, [id, updated_at, customer]) =
            (|name| header(request, name).map(str::to_owned), event.pick(["id", "updated_at", "customer"]));
        let is_customer = header(request, "topic").is_some_and(|topic| topic.starts_with("customers/"));
        Identity {
            subject: customer.get("id").as_id().or_else(|| id.as_id().filter(|_| is_customer)),
            // Not the event ID: all the topics that one action of the merchant fires have the same one.
            id: text("webhook-id"),
            correlation_id: text("event-id"),
            event_type: text("topic"),
            account: text("shop-domain").map(|shop| shop.to_lowercase()),
            object_id: id.as_id().or_else(|| text("resource-id")),
            schema: text("api-version"),
            occurred_at: header(request, "triggered-at").and_then(parse_time).or_else(|| event_time(updated_at)),
            ..Identity::default()
        }
    }

    fn evidence_headers(&self) -> &[&str] {
        &["shopify-action", "shopify-handle"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let id = draft.body_id();
        for (name, value) in
            [("webhook-id", id.as_str()), ("topic", "orders/create"), ("shop-domain", "example.myshopify.com")]
        {
            if header(&draft.request, name).is_none() {
                draft.set_header(&format!("x-shopify-{name}"), value);
            }
        }
        draft.set_header(
            "x-shopify-hmac-sha256",
            &BASE64_STANDARD.encode(sha256(secret, &[draft.request.body[..].into()])),
        );
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_header("x-shopify-webhook-id", &draft.unique.clone());
        draft.set_header("x-shopify-triggered-at", &draft.now.to_string());
    }
}
