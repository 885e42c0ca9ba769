use bytes::Bytes;
use jiff::Timestamp;

use crate::Envelope;

/// What a consumer takes from the stream at once, and claims in one transaction.
#[derive(Default)]
pub struct Batch {
    /// Changes when the stream is deleted and made again, after which positions start over.
    pub stream_id: String,
    pub envelopes: Vec<Envelope>,
    /// Envelopes that carry marks, of any consumer. Only a recovery looks at them.
    pub marks: Vec<Envelope>,
    pub undecodable: Vec<Undecodable>,
    /// The positions of every message in the batch.
    pub spans: Vec<Span>,
    /// Whether the broker has said that more messages are waiting. Kafka does not say.
    pub has_more: bool,
    bytes: usize,
}

/// Where a message stands. NATS has the one partition 0, and its sequence is the offset.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub partition: i32,
    pub offset: i64,
    pub stored_at: Timestamp,
}

/// Consecutive positions of one partition, both ends included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub partition: i32,
    pub first: i64,
    pub last: i64,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}

impl Span {
    /// The time of a position whose message is not known.
    pub const NO_TIME: Timestamp = Timestamp::UNIX_EPOCH;
}

pub struct Undecodable {
    pub position: Position,
    pub reason: String,
    pub bytes: Bytes,
}

impl Batch {
    const FULL_ENVELOPES: usize = 1024;
    const FULL_BYTES: usize = 4 << 20;

    pub fn new(stream_id: &str) -> Self {
        Self { stream_id: stream_id.to_owned(), ..Self::default() }
    }

    /// Adds one encoded envelope of the message at `position`.
    pub fn push(&mut self, position: Position, bytes: Bytes) {
        self.bytes += bytes.len();
        self.cover(position);
        match Envelope::open(bytes.clone()) {
            Ok(envelope) if !envelope.marks_of.is_empty() => self.marks.push(envelope),
            Ok(envelope) => {
                // Planning inflates the body, and an action may keep a copy of it.
                self.bytes += envelope.payload_size().saturating_sub(envelope.body.len());
                self.envelopes.push(envelope);
            }
            Err(error) => self.undecodable.push(Undecodable { position, reason: error.to_string(), bytes }),
        }
    }

    /// Adds a message that holds no envelopes.
    pub fn push_undecodable(&mut self, position: Position, reason: String, bytes: Bytes) {
        self.bytes += bytes.len();
        self.cover(position);
        self.undecodable.push(Undecodable { position, reason, bytes });
    }

    /// Notes a position that has no message, such as one that was deleted, so that it is not looked for again.
    pub fn pass(&mut self, partition: i32, offset: i64) {
        self.cover(Position { partition, offset, stored_at: Span::NO_TIME });
    }

    pub fn is_full(&self) -> bool {
        self.envelopes.len() + self.undecodable.len() >= Self::FULL_ENVELOPES || self.bytes >= Self::FULL_BYTES
    }

    /// Whether the next batch can be had without waiting.
    pub fn is_behind(&self) -> bool {
        self.has_more || self.is_full()
    }

    fn cover(&mut self, Position { partition, offset, stored_at }: Position) {
        match self.spans.iter_mut().rfind(|span| span.partition == partition) {
            Some(span) if (span.last..=span.last + 1).contains(&offset) => {
                (span.last, span.last_at) = (offset, stored_at)
            }
            _ => self.spans.push(Span {
                partition,
                first: offset,
                last: offset,
                first_at: stored_at,
                last_at: stored_at,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Message;

    #[test]
    fn a_compressed_body_counts_by_its_inflated_size() {
        let id = || Bytes::from(vec![1; 16]);
        let body = vec![b'x'; Batch::FULL_BYTES].into();
        let mut envelope = Envelope { delivery_id: id(), event_key: id(), body, ..Envelope::default() };
        envelope.compress();
        let (mut batch, position) = (Batch::new(""), Position { partition: 0, offset: 0, stored_at: Timestamp::MIN });
        batch.push(position, envelope.encode_to_vec().into());
        assert!(batch.is_full());
    }
}
