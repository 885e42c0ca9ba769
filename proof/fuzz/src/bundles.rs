//! A broker's message of any bytes is read in bounded memory, and what was sealed or compressed comes back whole.

use std::collections::BTreeSet;

use envelope::{Batch, Bundle, Bytes, Envelope, MAX_BODY, Message, Position, Replay, Span};

use crate::{senders::SENDERS, within};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for sender in SENDERS.iter().step_by(4) {
        for mut envelope in sender.verifier.source.open(&sender.request).envelopes {
            envelope.delivery_id = vec![7; 16].into();
            // A map is encoded in an order that differs from run to run.
            envelope.headers.retain(|name, _| name == "content-type");
            let plain = Bytes::from(envelope.encode_to_vec());
            envelope.compress();
            envelope.replay = Some(Replay { id: vec![0x77; 16].into(), ..Replay::default() });
            let envelopes = vec![plain, envelope.encode_to_vec().into()];
            seeds.push(Bundle::seal(envelopes.clone()));
            seeds.push(Bundle { envelopes, packed: Bytes::new() }.encode_to_vec());
        }
    }
    seeds
}

pub fn check(input: &[u8]) {
    let input = Bytes::copy_from_slice(input);
    // An empty envelope takes 2 bytes in a bundle and 32 in a list, which holds three times that while it grows.
    let opened = within(50 * (input.len() + Bundle::FULL), || Bundle::open(input.clone()));
    // Kafka's messages are single envelopes.
    let envelopes = opened.unwrap_or_else(|_| vec![input.clone()]);
    read(&envelopes[..envelopes.len().min(64)]);

    let parts = Vec::from_iter(input.split(|byte| *byte == 0).map(Bytes::copy_from_slice));
    assert_eq!(Bundle::open(Bundle::seal(parts.clone()).into()).unwrap(), parts);

    let mut envelope = Envelope { body: input.clone(), ..Envelope::default() };
    envelope.compress();
    assert_eq!((envelope.payload_size(), envelope.payload().unwrap()), (input.len(), input.clone()));

    cover(&input[..input.len().min(32)]);
}

/// Reads envelopes as a consumer does. None may get lost.
fn read(envelopes: &[Bytes]) {
    let mut batch = Batch::new("stream");
    for bytes in envelopes {
        let position = Position { partition: 0, offset: 1, stored_at: Span::NO_TIME };
        within((128 << 10) + 64 * bytes.len(), || batch.push(position, bytes.clone()));
    }
    assert_eq!(batch.envelopes.len() + batch.marks.len() + batch.undecodable.len(), envelopes.len());
    for envelope in &batch.envelopes {
        assert_eq!(&Envelope::open(envelope.encode_to_vec().into()).unwrap(), envelope);
        assert_eq!(envelope.key().is_some(), envelope.quarantine_reason.is_empty());
        // None of these may panic.
        let _ = (envelope.received(), envelope.occurred(), envelope.subject(), envelope.fingerprint());
        envelope.replay.as_ref().map(Replay::began_at);

        // A batch counts on this size before the payload is inflated.
        let size = envelope.payload_size();
        assert!(size <= 6 * MAX_BODY);
        assert!(within(size + 1024, || envelope.payload()).ok().is_none_or(|payload| payload.len() == size));
    }
}

/// Takes each byte as a position. A batch's spans hold exactly the positions that it was given.
fn cover(input: &[u8]) {
    let positions = input.iter().map(|byte| (i32::from(byte >> 6), i64::from(byte & 15)));
    let mut batch = Batch::new("stream");
    positions.clone().for_each(|(partition, offset)| batch.pass(partition, offset));
    let covered = batch.spans.iter().flat_map(|span| (span.first..=span.last).map(|offset| (span.partition, offset)));
    assert_eq!(BTreeSet::from_iter(covered), BTreeSet::from_iter(positions));
}
