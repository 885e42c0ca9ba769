//! Any body that is well signed verifies, and each of its events gets an envelope. With one byte changed it is refused.
//!
//! An input is a byte that picks the sender, and then the body.

use envelope::{Envelope, Message};
use providers::Request;

use crate::{
    documents,
    senders::{MAX_BODY, SENDERS, Sender, gzipped},
    within,
};

pub fn seeds() -> Vec<Vec<u8>> {
    SENDERS.iter().enumerate().map(|(index, sender)| [&[index as u8], &sender.request.body[..]].concat()).collect()
}

pub fn check(input: &[u8]) {
    let Some((sender, body)) = Sender::pick(input).filter(|(_, body)| body.len() <= MAX_BODY) else { return };
    let Some(request) = sender.sign(body) else { return };
    let verified = sender.verifier.verify(&request, sender.now).expect("a well-signed request verifies");
    // Every two bytes of a batch can be an event, which gets an envelope.
    let opened = within((256 << 10) + 1024 * body.len(), || verified.open());

    let bodies = Vec::from_iter(opened.envelopes.iter().map(|envelope| &envelope.body[..]));
    let document = documents::reference(&request.body);
    match (sender.provider(), document) {
        ("hubspot" | "twilio", Some(list)) if list.get().starts_with('[') => {
            assert_eq!(bodies, Vec::from_iter(documents::children(list).iter().map(|event| event.get().as_bytes())));
        }
        ("slack", Some(_)) if opened.reply.is_some() => assert!(bodies.is_empty()),
        // Here the source's settings say where the events are.
        ("hmac", Some(_)) => assert!(bodies.iter().all(|event| documents::reference(event).is_some())),
        // These can be forms, which have a check of their own.
        ("github" | "twilio-callbacks", _) => assert_eq!(bodies.len(), 1),
        _ => assert_eq!(bodies, [body]),
    }
    for envelope in &opened.envelopes {
        assert_eq!(envelope.key().is_some(), envelope.quarantine_reason.is_empty());
        assert!(envelope.key().is_none() || documents::reference(&envelope.body).is_some());
        let envelope = Envelope { delivery_id: vec![7; 16].into(), ..envelope.clone() };
        assert_eq!(Envelope::open(envelope.encode_to_vec().into()).unwrap(), envelope);
    }

    // The body's own bytes choose the change, and whether to try it gzipped, which is slow.
    let choice = body.iter().fold(0_usize, |sum, byte| sum.wrapping_mul(31).wrapping_add(usize::from(*byte)));
    if choice % 16 == 0 {
        let request = gzipped(&request);
        let inflated = sender.verifier.verify(&request, sender.now).expect("a gzipped request verifies").open();
        assert!(inflated.envelopes.iter().map(|envelope| &envelope.body).eq(&bodies));
    }
    let mut altered = request.body.to_vec();
    match altered.get_mut(choice % (body.len() + 1)) {
        Some(byte) => *byte ^= 1 << (choice / 16 % 8),
        None => altered.push(b' '),
    }
    let altered = Request { body: altered.into(), ..request.clone() };
    if sender.verifier.verify(&altered, sender.now).is_ok() {
        assert!(sender.protected(&altered) == sender.protected(&request), "an altered request verifies");
    }
}
