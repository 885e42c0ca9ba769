use hooklatch_providers::{Refusal, Verifier};
use jiff::SignedDuration;

use crate::{NOW, draft, open, receive, source};

fn live() -> Verifier {
    source("provider = 'stripe'\nsecrets = ['one']")
}

#[test]
fn either_secret_passes_during_a_rotation() {
    let rotating = source("provider = 'stripe'\nsecrets = ['two', 'one']");
    let request = live().sign(draft(r#"{"id":"evt_1"}"#, &[])).unwrap();
    assert_eq!(open(&rotating, &request)[0].secret_index, 1);
}

#[test]
fn the_tolerance_holds_in_both_directions() {
    let (source, request) = (live(), live().sign(draft("{}", &[])).unwrap());
    let at = |seconds| source.verify(&request, NOW + SignedDuration::from_secs(seconds)).err();
    assert_eq!((at(300), at(-300)), (None, None));
    assert!(matches!((at(301), at(-301)), (Some(Refusal::Stale(_)), Some(Refusal::Stale(_)))));
}

#[test]
fn what_cannot_be_acted_on_is_kept_with_a_reason_and_no_key() {
    for (body, reason) in [
        (r#"{"id":"evt_1","livemode":false}"#, "test-mode"),
        (r#"{"id":"","type":"x"}"#, "no ID"),
        (r#"{"id":null}"#, "no ID"),
        ("[1]", "no ID"),
        ("{oops", "not JSON"),
    ] {
        let envelope = receive(&live(), body);
        assert!(envelope.quarantine_reason.contains(reason), "{body}: {}", envelope.quarantine_reason);
        assert!(envelope.event_key.is_empty());
        assert_eq!(envelope.body, body);
    }
}

#[test]
fn a_refreshed_payload_differs_only_in_id_and_time() {
    let mut draft = draft(r#"{"data": {"id": "in_1"}, "id": "evt_1", "created": 1, "n": 1.50}"#, &[]);
    assert!(live().source.refresh(&mut draft));
    let expected = r#"{"data": {"id": "in_1"}, "id": "evt_unique1", "created": 1790000000, "n": 1.50}"#;
    assert_eq!(live().sign(draft).unwrap().body, expected);
}
