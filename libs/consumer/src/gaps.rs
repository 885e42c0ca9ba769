//! Finds lost messages. Brokers skip them without an error, so the ledger's own positions are compared with what
//! the stream still holds.

use std::collections::BTreeMap;

use envelope::Span;
use jiff::Timestamp;
use ledger::journal::Gap;
use stream::{Extent, Partition};

/// The spans to keep, merged and with the gaps filled in so that each is reported once, and those gaps.
///
/// `earlier` is the stream as it was a while ago: a message that expired since may be in a claim that has not yet
/// committed. `current` must have been read after `recorded`. `since` is when the ledger began.
pub(crate) fn find(
    recorded: Vec<(String, Span)>,
    earlier: &Extent,
    current: &Extent,
    since: Timestamp,
    now: Timestamp,
) -> (Vec<Span>, Vec<Gap>) {
    let (spans, foreign): (Vec<_>, Vec<_>) = recorded.into_iter().partition(|(id, _)| *id == current.stream_id);
    let (mut kept, mut gaps) = (Vec::new(), Vec::new());

    if let Some(after) = handled_until(foreign) {
        gaps.push(Gap { kind: "recreated", partition: None, messages: None, after, before: now });
    }

    for partition in &current.partitions {
        let Partition { number, origin, next, .. } = *partition;
        // This also marks the stream as seen, so that its replacement is noticed though nothing was ever read.
        let start = Span { partition: number, first: origin - 1, last: origin - 1, first_at: since, last_at: since };
        let mut own: Vec<Span> =
            spans.iter().map(|(_, span)| span.clone()).filter(|span| span.partition == number).collect();
        own.push(start);
        let mut own = merge(own);

        let first = earlier
            .partitions
            .iter()
            .find(|earlier| earlier.number == number)
            .map_or(origin, |earlier| earlier.first.min(next));
        for index in 0..own.len() {
            let (resumes, before) = own.get(index + 1).map_or((i64::MAX, now), |span| (span.first, span.first_at));
            let span = &mut own[index];
            if let missing @ 1.. = resumes.min(first) - span.last - 1 {
                gaps.push(Gap {
                    kind: "expired",
                    partition: Some(number),
                    messages: Some(missing),
                    after: span.last_at,
                    before,
                });
                span.last += missing;
            }
        }
        kept.extend(merge(own));
    }
    (kept, gaps)
}

/// The time up to which nothing was left out. Partitions are read at different paces, and a process that died leaves a
/// hole behind what the others have read.
fn handled_until(recorded: Vec<(String, Span)>) -> Option<Timestamp> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for (stream_id, span) in recorded {
        partitions.entry((stream_id, span.partition)).or_default().push(span);
    }
    partitions.into_values().map(|spans| merge(spans)[0].last_at).min()
}

pub(crate) fn merge(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_by_key(|span| (span.first, std::cmp::Reverse(span.last)));
    let mut merged: Vec<Span> = Vec::new();
    for span in spans {
        match merged.last_mut() {
            Some(last) if span.last <= last.last => {}
            Some(last) if span.first <= last.last + 1 => (last.last, last.last_at) = (span.last, span.last_at),
            _ => merged.push(span),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Message N was stored at second N.
    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn extent(first: i64, next: i64) -> Extent {
        let partitions = vec![Partition { number: 0, origin: 1, first, next }];
        Extent { stream_id: "new".into(), partitions, ..Extent::default() }
    }

    fn gaps(
        id: &str,
        handled: &[(i64, i64)],
        earlier: Extent,
        current: Extent,
    ) -> Vec<(&'static str, Option<i64>, i64, i64)> {
        let span = |&(first, last)| {
            (id.to_owned(), Span { partition: 0, first, last, first_at: at(first), last_at: at(last) })
        };
        let (kept, gaps) = find(handled.iter().map(span).collect(), &earlier, &current, at(0), at(99));

        let kept = kept.into_iter().map(|span| ("new".to_owned(), span)).collect();
        assert_eq!(find(kept, &earlier, &current, at(0), at(99)).1, [], "a gap is reported once");
        gaps.iter().map(|gap| (gap.kind, gap.messages, gap.after.as_second(), gap.before.as_second())).collect()
    }

    #[test]
    fn a_hole_is_a_gap_only_once_the_stream_has_let_it_go() {
        let handled = [(8, 9), (1, 2), (2, 3)];
        assert_eq!(gaps("new", &handled, extent(4, 10), extent(4, 10)), []);
        assert_eq!(gaps("new", &handled, extent(4, 10), extent(9, 10)), []);
        assert_eq!(gaps("new", &handled, extent(9, 10), extent(9, 10)), [("expired", Some(4), 3, 8)]);
    }

    #[test]
    fn a_gap_can_reach_to_either_end() {
        assert_eq!(gaps("new", &[], extent(6, 6), extent(6, 6)), [("expired", Some(5), 0, 99)]);
    }

    #[test]
    fn the_loss_of_a_stream_begins_at_its_first_hole() {
        assert_eq!(gaps("old", &[(8, 9), (1, 2), (3, 4)], extent(1, 3), extent(1, 3)), [("recreated", None, 4, 99)]);
    }

    #[test]
    fn another_stream_is_a_gap() {
        assert_eq!(gaps("old", &[(1, 5)], extent(1, 3), extent(1, 3)), [("recreated", None, 5, 99)]);
    }
}
