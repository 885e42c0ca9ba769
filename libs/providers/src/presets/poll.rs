//! An API that has no webhooks. The source's `identity.*` keys say what its items are.

use json::Json;

use crate::{
    Draft, Refusal, Request,
    provider::{Identity, Provider},
    signature::Signature,
};

pub(crate) struct Poll;

impl Provider for Poll {
    fn knows_identity(&self) -> bool {
        false
    }

    fn signature<'a>(&self, _: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        Err(Refusal::Malformed("a polling source takes no requests"))
    }

    fn sends_batches(&self) -> bool {
        true
    }

    fn identify(&self, item: Json, _: &Request) -> Identity {
        Identity { event_type: Some("item".into()), object_id: item.get("id").as_id(), ..Identity::default() }
    }

    fn sign(&self, _: &mut Draft, _: &[u8]) {}

    fn refresh(&self, _: &mut Draft) {}
}
