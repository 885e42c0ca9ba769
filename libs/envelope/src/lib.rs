//! The envelope that carries one delivery from ingress to the consumers, and the keys that identify work.

mod batch;
mod body;
mod bundle;
mod fact;
mod ids;
mod key;

use std::fmt;

use jiff::Timestamp;
use uuid::Uuid;

pub use batch::{Batch, Position, Span, Undecodable};
pub use body::MAX_BODY;
pub use bytes::Bytes;
pub use fact::Lineage;
pub use ids::{DecisionId, DeliveryId, EffectKey, EventKey, LeaseId, ReplayId, ResourceKey, SignalKey, SubjectKey};
pub use key::{Key, KeyBuilder, Scope};
pub use prost::Message;
pub use wire::{Bundle, Cause, Compression, Envelope, Origin, Reach, Replay};

mod wire {
    include!(concat!(env!("OUT_DIR"), "/hooklatch.v1.rs"));
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not an envelope: {0}")]
    Decode(#[from] prost::DecodeError),
    #[error("the envelope has no valid {0}")]
    Incomplete(&'static str),
    #[error("the envelope cannot be decompressed: {0}")]
    Decompress(std::io::Error),
}

impl Envelope {
    /// Decodes an envelope and checks what every consumer relies on. Unknown fields are passed over.
    pub fn open(bytes: Bytes) -> Result<Self, Error> {
        let envelope = Self::decode(bytes)?;
        if envelope.delivery_id.len() != 16 {
            return Err(Error::Incomplete("delivery ID"));
        }
        if envelope.quarantine_reason.is_empty() && envelope.marks_of.is_empty() && envelope.key().is_none() {
            return Err(Error::Incomplete("event key"));
        }
        Ok(envelope)
    }

    /// Makes it a delivery of its own, which arrived `now`.
    pub fn stamp(&mut self, now: Timestamp) {
        self.delivery_id = Bytes::copy_from_slice(Uuid::now_v7().as_bytes());
        self.received_at = nanoseconds(now).unwrap_or_default();
    }

    pub fn delivery(&self) -> DeliveryId {
        Uuid::from_slice(&self.delivery_id).unwrap_or_default().into()
    }

    /// The event key, unless the envelope is marked for quarantine.
    pub fn key(&self) -> Option<EventKey> {
        Key::from_slice(&self.event_key).ok().filter(|_| self.quarantine_reason.is_empty()).map(EventKey::from)
    }

    /// The event's ID, in a form that no other event of its source and account has.
    pub fn unique_id(&self) -> &str {
        if self.qualified_id.is_empty() { &self.event_id } else { &self.qualified_id }
    }

    pub fn subject(&self) -> Option<SubjectKey> {
        Key::from_slice(&self.subject_key).ok().map(SubjectKey::from)
    }

    pub fn fingerprint(&self) -> Key {
        Key::from_slice(&self.fingerprint).unwrap_or_default()
    }

    pub fn received(&self) -> Timestamp {
        timestamp(self.received_at)
    }

    pub fn occurred(&self) -> Option<Timestamp> {
        self.occurred_at.map(timestamp)
    }
}

impl Replay {
    pub fn began_at(&self) -> Option<Timestamp> {
        let (second, part) = Uuid::from_slice(&self.id).ok()?.get_timestamp()?.to_unix();
        Timestamp::new(second as i64, part as i32).ok()
    }
}

/// A time as the envelope holds it, if it lies between the years 1678 and 2262.
pub fn nanoseconds(time: Timestamp) -> Option<i64> {
    time.as_nanosecond().try_into().ok()
}

fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).expect("every i64 of nanoseconds is in range")
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Envelope").field("delivery", &self.delivery()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn envelope() -> Envelope {
        Envelope { delivery_id: vec![1; 16].into(), event_key: vec![2; 16].into(), ..Envelope::default() }
    }

    #[test]
    fn fields_from_a_later_version_are_accepted() {
        let mut bytes = envelope().encode_to_vec();
        bytes.extend([0xc2, 0x3e, 2, b'h', b'i']); // Field 1000, two bytes long.
        assert_eq!(Envelope::open(bytes.into()).unwrap(), envelope());
    }

    #[test]
    fn only_a_quarantined_envelope_may_lack_a_key() {
        let keyless = Envelope { event_key: Bytes::new(), ..envelope() };
        assert!(Envelope::open(keyless.encode_to_vec().into()).is_err());
        let quarantined = Envelope { quarantine_reason: "no ID".into(), ..keyless };
        assert_eq!(Envelope::open(quarantined.encode_to_vec().into()).unwrap().key(), None);
    }
}
