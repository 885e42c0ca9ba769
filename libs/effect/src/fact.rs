use envelope::{Envelope, Key, KeyBuilder, Lineage};
use jiff::Timestamp;
use serde_json::Value;

/// A fact of a type that a transactional effect has of its own, such as `access.granted`.
pub struct Fact {
    /// Two facts with one ID are the same fact, and act once.
    pub id: Key,
    pub fact_type: String,
    pub object_id: String,
    pub at: Timestamp,
    pub body: Value,
    pub lineage: Lineage,
}

impl Fact {
    /// Another effect's fact may have the same ID, so the key is made from the source too.
    pub(crate) fn into_envelope(self, source: &str) -> Envelope {
        let key = KeyBuilder::new("own fact").part(source).part(self.id).finish().as_bytes().to_vec().into();
        let (labels, body) = ((self.fact_type, self.object_id), self.body.to_string().into());
        Envelope { event_key: key, ..self.lineage.fact(self.id, labels, body, self.at) }
    }

    pub(crate) fn of(envelope: &Envelope) -> Option<Self> {
        Some(Self {
            id: envelope.fact_id()?,
            fact_type: envelope.event_type.clone(),
            object_id: envelope.object_id.clone(),
            at: envelope.occurred()?,
            body: serde_json::from_slice(&envelope.payload().ok()?).ok()?,
            lineage: Lineage::of(envelope),
        })
    }
}
