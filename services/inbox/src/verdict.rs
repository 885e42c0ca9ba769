use std::collections::hash_map;

use envelope::{Envelope, Origin};
use ledger::inbox::{Claimed, Entry, Known, Verdict};

const CHANGED: &str = "the event ID was seen before with other content; the first version stands";

/// Gives an entry for each delivery that is not on record yet. The broker may bring one twice, even in one batch.
pub(crate) fn judge<'a>(deliveries: &[&'a Envelope], mut known: Known) -> Vec<Entry<'a>> {
    let judge = |&delivery: &&'a Envelope| {
        let is_erased = known.tombstones.cover(delivery);
        let (verdict, suspicion) = match delivery.key().map(|key| known.events.entry(key)) {
            Some(hash_map::Entry::Vacant(unclaimed)) => {
                unclaimed.insert(Claimed::by(delivery));
                (Verdict::First, None)
            }
            _ if !known.recorded.insert(delivery.delivery()) => return None,
            None => (Verdict::Unusable, Some(delivery.quarantine_reason.as_str())),
            Some(hash_map::Entry::Occupied(mut first)) => {
                let verdict = of_later(delivery, first.get())?;
                // Another copy of a version that is in quarantine gets no entry of its own there.
                let is_new = verdict == Verdict::Changed && first.get_mut().quarantined.insert(delivery.fingerprint());
                (verdict, is_new.then_some(CHANGED))
            }
        };
        Some(Entry { delivery, verdict, is_erased, suspicion: suspicion.filter(|_| !is_erased) })
    };
    deliveries.iter().filter_map(judge).collect()
}

/// What `delivery` is, given the version that holds its event's key. Nothing, if it is that very delivery again.
fn of_later(delivery: &Envelope, first: &Claimed) -> Option<Verdict> {
    // A provider's API never returns the bytes that it delivered, and each API version has its own shape.
    let is_comparable = delivery.origin() != Origin::Fetched
        && first.origin != "fetched"
        && delivery.fingerprint_version == first.fingerprint_version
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
            delivery_id: Key::max().into(),
            fingerprint: Key::max(),
            fingerprint_version: 1,
            origin: "webhook".into(),
            ..Claimed::default()
        };
        let changed = || Envelope { event_key: vec![255; 16].into(), fingerprint_version: 1, ..Envelope::default() };
        let verdict = |delivery| of_later(&delivery, &first);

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
