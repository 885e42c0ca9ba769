use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};

use crate::{Envelope, Origin, nanoseconds};

/// How far a time of receipt may be from the broker's time. Clocks may differ by a minute, and a publish takes seconds.
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(2);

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
    /// How many envelopes had a time of receipt from a wrong clock, which has been corrected.
    pub misdated: usize,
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

    /// A broker that has lost messages was away for longer than this.
    const SILENCE: SignedDuration = SignedDuration::from_millis(500);

    /// Whether a message follows the span with no sign that the broker could have lost the span's end in between.
    pub fn goes_on_with(&self, offset: i64, stored_at: Timestamp) -> bool {
        offset == self.last + 1 && stored_at.duration_since(self.last_at) < Self::SILENCE
    }
}

pub struct Undecodable {
    pub position: Position,
    pub reason: String,
    pub bytes: Bytes,
}

impl Batch {
    const FULL_ENVELOPES: usize = 1024;
    const FULL_BYTES: usize = 4 << 20;

    /// In `marks_of`, it says that the stream has lost messages. The body is then two times, between which they were stored.
    pub const LOSS: &str = "the stream";

    pub fn new(stream_id: &str) -> Self {
        Self { stream_id: stream_id.to_owned(), ..Self::default() }
    }

    /// Adds one encoded envelope of the message at `position`.
    pub fn push(&mut self, position: Position, bytes: Bytes) {
        self.bytes += bytes.len();
        self.cover(position);
        match Envelope::open(bytes.clone()) {
            Ok(envelope) if !envelope.marks_of.is_empty() => self.marks.push(envelope),
            Ok(mut envelope) => {
                if let Some(time) = corrected_receipt(&envelope, position.stored_at, Timestamp::now()) {
                    envelope.received_at = nanoseconds(time).unwrap_or_default();
                    self.misdated += 1;
                }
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
            Some(span) if (span.last, span.last_at) == (offset, stored_at) || span.goes_on_with(offset, stored_at) => {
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

/// The time of receipt that an envelope should have, if its own is from a wrong clock. Ingress has nothing to compare its clock
/// with, but whoever acts on a batch has compared `now` with PostgreSQL's. The broker's clock may be the wrong one, so its time
/// is taken only where `now` does not contradict it.
fn corrected_receipt(envelope: &Envelope, stored_at: Timestamp, now: Timestamp) -> Option<Timestamp> {
    let is_after = |time: Timestamp, other| time.duration_since(other) > MAX_SKEW;
    let received = envelope.received();
    if is_after(received, now) {
        return Some(if stored_at > Span::NO_TIME { stored_at.min(now) } else { now });
    }
    // A replay keeps the time of the first delivery.
    let is_fresh = envelope.origin() != Origin::Replay && envelope.received_at != 0;
    (is_fresh && is_after(stored_at, received) && !is_after(stored_at, now)).then_some(stored_at)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Message;

    #[test]
    fn a_time_of_receipt_is_corrected_only_if_it_is_the_wrong_one() {
        let at = |hours: i64| Timestamp::from_second(1_800_000_000 + hours * 3600).unwrap();
        let corrected = |origin: Origin, received, stored| {
            let received_at = nanoseconds(at(received)).unwrap();
            corrected_receipt(
                &Envelope { origin: origin as i32, received_at, ..Envelope::default() },
                at(stored),
                at(0),
            )
        };
        for (received, stored, expected) in [
            (-5, -5, None),
            (9000, -5, Some(-5)),
            (9000, 9000, Some(0)),
            (-9000, -5, Some(-5)),
            (-5, 9000, None),
            (-5, -9000, None),
        ] {
            assert_eq!(corrected(Origin::default(), received, stored), expected.map(at), "{received} {stored}");
        }
        assert_eq!(corrected(Origin::Replay, -9000, -5), None);
    }

    #[test]
    fn a_span_ends_where_the_broker_could_have_lost_messages() {
        let mut batch = Batch::new("");
        for (offset, second) in [(1, 1), (2, 1), (2, 1), (3, 9), (4, 9), (4, 20)] {
            batch.cover(Position { partition: 0, offset, stored_at: Timestamp::from_second(second).unwrap() });
        }
        assert_eq!(Vec::from_iter(batch.spans.iter().map(|span| (span.first, span.last))), [(1, 2), (3, 4), (4, 4)]);
    }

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
