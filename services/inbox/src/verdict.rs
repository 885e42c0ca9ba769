use envelope::{Envelope, Origin};
use ledger::inbox::{Claimed, Verdict};

/// What `delivery` is, given the version that holds its event's key. Nothing, if it is that very delivery again.
pub(crate) fn of(delivery: &Envelope, first: Option<&Claimed>) -> Option<Verdict> {
    if delivery.key().is_none() {
        return Some(Verdict::Unusable);
    }
    let Some(first) = first else { return Some(Verdict::Duplicate) };
    // A provider's API never returns the bytes that it delivered, and each API version has its own shape.
    let is_comparable = delivery.origin() != Origin::Fetched
        && first.origin != "fetched"
        && delivery.fingerprint_version as i32 == first.fingerprint_version
        && ledger::clean(&delivery.schema) == first.api_version.as_deref().unwrap_or_default();
    let is_changed = is_comparable && delivery.fingerprint() != first.fingerprint;
    (delivery.delivery() != first.delivery_id).then_some(if is_changed { Verdict::Changed } else { Verdict::Duplicate })
}

#[cfg(test)]
mod tests {
    use envelope::Key;

    use super::*;

    #[test]
    fn other_content_is_a_change_only_where_it_can_be_compared() {
        let first = Claimed {
            event_key: Key::max(),
            delivery_id: Key::max(),
            fingerprint: Key::max(),
            fingerprint_version: 1,
            api_version: None,
            origin: "webhook".into(),
        };
        let changed = || Envelope { event_key: vec![255; 16].into(), fingerprint_version: 1, ..Envelope::default() };
        let verdict = |delivery| of(&delivery, Some(&first));

        assert_eq!(verdict(changed()), Some(Verdict::Changed));
        assert_eq!(verdict(Envelope { delivery_id: vec![255; 16].into(), ..changed() }), None);
        for plain in [
            Envelope { fingerprint: vec![255; 16].into(), ..changed() },
            Envelope { fingerprint_version: 2, ..changed() },
            Envelope { schema: "2025-03-31".into(), ..changed() },
            Envelope { origin: Origin::Fetched as i32, ..changed() },
        ] {
            assert_eq!(verdict(plain), Some(Verdict::Duplicate));
        }
    }
}
