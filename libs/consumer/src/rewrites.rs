//! Notices that the broker has lost its newest messages. It then gives their offsets to new ones, so an offset alone proves
//! nothing. The ledger also has the time at which each span's last message was stored, and that is compared.

use std::collections::HashMap;

use envelope::Span;
use jiff::{SignedDuration, Timestamp};
use ledger::journal::Gap;
use stream::{Error, Extent, Partition, Stream};

/// By partition, where it ended and which spans were last found true. While that stays, nothing is read again.
pub(crate) type Checked = HashMap<i32, (i64, Vec<Span>)>;

/// Of a partition, in one check. Only a sparse backlog has more breaks, and a loss cannot hide among its old ones: a message
/// that took the place of one that was read is recent.
const MAX_WITNESSES: usize = 1000;

/// Takes what the broker no longer has out of `recorded`, and gives a gap for each partition that has lost something.
pub(crate) async fn find(
    (stream, consumer): (&dyn Stream, &str),
    extent: &Extent,
    recorded: &mut Vec<(String, Span)>,
    checked: &mut Checked,
) -> Result<Vec<Gap>, Error> {
    let mut gaps = Vec::new();
    for partition @ &Partition { number, first, next, .. } in &extent.partitions {
        let is_own = |(id, span): &(String, Span)| *id == extent.stream_id && span.partition == number;
        let spans = Vec::from_iter(recorded.iter().filter(|entry| is_own(entry)).map(|(_, span)| span.clone()));
        let state = (next, spans);
        if checked.get(&number) == Some(&state) {
            continue;
        }
        let witnesses = witnesses(state.1.clone(), partition);
        let times = stream.stored_at(consumer, number, witnesses.iter().map(|span| span.last).collect()).await?;
        let is_false = |span: &&Span| {
            // PostgreSQL keeps microseconds.
            let differs = |at: &Timestamp| at.duration_since(span.last_at).abs() > SignedDuration::from_micros(1);
            span.last >= next || times.get(&span.last).is_some_and(differs)
        };
        let Some(lost_until) = witnesses.iter().filter(is_false).map(|span| span.last_at).max() else {
            checked.insert(number, state);
            continue;
        };
        let stored_at = async |offset: i64| {
            Ok::<_, Error>(stream.stored_at(consumer, number, [offset].into()).await?.remove(&offset))
        };

        // The messages that took the place of the lost ones were stored after all of those.
        let mut range = first..next;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end - 1);
            let is_new = stored_at(middle).await?.is_some_and(|at| at > lost_until + SignedDuration::from_micros(1));
            range = if is_new { range.start..middle } else { middle + 1..range.end };
        }
        let lost_from = witnesses.iter().filter(is_false).map(|span| span.last).fold(range.start, i64::min);
        let last_kept = if lost_from > first { stored_at(lost_from - 1).await? } else { None };
        let is_lost = |entry: &(String, Span)| is_own(entry) && has_lost(&entry.1, lost_from, lost_until);
        let oldest = recorded.iter().filter(|entry| is_lost(entry)).map(|(_, span)| span.first_at).min();
        for (_, span) in recorded.iter_mut().filter(|entry| is_lost(entry)) {
            (span.last, span.last_at) = (lost_from - 1, last_kept.unwrap_or(Span::NO_TIME));
        }
        recorded.retain(|(_, span)| span.first <= span.last);
        let (after, before) = (last_kept.or(oldest).unwrap_or(lost_until), Timestamp::now());
        gaps.push(Gap { kind: "truncated", partition: Some(number), messages: None, after, before });
    }
    Ok(gaps)
}

/// Whether the span has messages that were lost, and not only those that took their place. On a Kafka topic that keeps the
/// producers' times, a span's first message can be newer than its last.
fn has_lost(span: &Span, lost_from: i64, lost_until: Timestamp) -> bool {
    span.last >= lost_from && span.first_at.min(span.last_at) <= lost_until
}

/// The spans whose last message is compared: the newest, and each that a break follows. The last span that was read before a
/// loss is always among them. What is read after it either has other offsets than those that come next, or was stored after
/// the silence of a broker that was away. So the spans in between need no read of their own.
fn witnesses(mut spans: Vec<Span>, partition: &Partition) -> Vec<Span> {
    spans.retain(|span| span.last >= partition.next || (span.last >= partition.first && span.last_at != Span::NO_TIME));
    spans.sort_by_key(|span| (span.last_at, span.last));
    let ends_run = |(index, span): &(usize, &Span)| {
        let goes_on = |later: &Span| span.goes_on_with(later.first, later.first_at);
        span.last >= partition.next || !spans.get(index + 1).is_some_and(goes_on)
    };
    spans.iter().enumerate().rev().filter(ends_run).take(MAX_WITNESSES).map(|(_, span)| span.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each span has its offsets and the tenth of a second in which it was stored. Gives the witnesses' places in the list.
    fn chosen(spans: &[(i64, i64, i64)]) -> Vec<usize> {
        let at = |tenths: i64| Timestamp::from_millisecond(tenths * 100).unwrap();
        let span = |&(first, last, time)| Span { partition: 0, first, last, first_at: at(time), last_at: at(time) };
        let spans = Vec::from_iter(spans.iter().map(span));
        let witnesses = witnesses(spans.clone(), &Partition { number: 0, origin: 1, first: 1, next: 100 });
        (0..spans.len()).filter(|index| witnesses.contains(&spans[*index])).collect()
    }

    #[test]
    fn a_span_whose_times_are_out_of_order_is_lost_too() {
        let at = |milliseconds| Timestamp::from_millisecond(milliseconds).unwrap();
        let span = |first_at, last_at| Span {
            partition: 0,
            first: 20,
            last: 30,
            first_at: at(first_at),
            last_at: at(last_at),
        };
        assert!(has_lost(&span(1050, 1000), 10, at(1000)));
        assert!(!has_lost(&span(9000, 8950), 10, at(1000)));
        assert!(!has_lost(&span(900, 1000), 31, at(1000)));
    }

    #[test]
    fn steady_reading_costs_one_witness() {
        assert_eq!(chosen(&[(1, 10, 10), (11, 20, 11), (21, 30, 12)]), [2]);
    }

    #[test]
    fn offsets_that_are_read_lost_and_read_again_have_a_witness() {
        assert_eq!(chosen(&[(1, 20, 10), (21, 30, 11), (21, 25, 12), (26, 40, 13)]), [1, 3]);
    }

    #[test]
    fn a_loss_that_the_consumer_read_across_has_a_witness_though_a_longer_outage_followed() {
        assert_eq!(chosen(&[(1, 20, 10), (21, 30, 11), (31, 40, 50), (41, 50, 51), (51, 60, 900)]), [1, 3, 4]);
    }
}
