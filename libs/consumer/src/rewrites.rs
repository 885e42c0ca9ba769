//! Notices that the broker has lost its newest messages. It then gives their offsets to new ones, so an offset alone proves
//! nothing. The ledger also has the time at which each span's last message was stored, and that is compared.

use std::collections::HashMap;

use envelope::Span;
use jiff::{SignedDuration, Timestamp};
use ledger::journal::Gap;
use stream::{Error, Extent, Partition, Stream};

/// By partition, where it ended when its spans were last found true. While that stays, nothing is read again.
pub(crate) type Checked = HashMap<i32, (i64, Timestamp)>;

/// Messages that come again also make the offsets go back, and each witness costs a read.
const STEPS_BACK: usize = 16;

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
        let state = (next, spans.iter().map(|span| span.last_at).max().unwrap_or_default());
        if checked.get(&number) == Some(&state) {
            continue;
        }
        let (stored_at, mut lost_until) = (|offset| stream.stored_at(consumer, number, offset), None);
        for span in witnesses(spans, partition) {
            // PostgreSQL keeps microseconds.
            let differs = |at: Timestamp| at.duration_since(span.last_at).abs() > SignedDuration::from_micros(1);
            if span.last >= next || stored_at(span.last).await?.is_some_and(differs) {
                lost_until = lost_until.max(Some(span.last_at));
            }
        }
        let Some(lost_until) = lost_until else {
            checked.insert(number, state);
            continue;
        };

        // The messages that took the place of the lost ones were stored after all of those.
        let mut range = first..next;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end - 1);
            let is_new = stored_at(middle).await?.is_some_and(|at| at > lost_until + SignedDuration::from_micros(1));
            range = if is_new { range.start..middle } else { middle + 1..range.end };
        }
        let (lost_from, last_kept) =
            (range.start, if range.start > first { stored_at(range.start - 1).await? } else { None });
        let is_lost =
            |entry: &(String, Span)| is_own(entry) && entry.1.first_at <= lost_until && entry.1.last >= lost_from;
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

/// The spans whose last message is worth comparing. Of those since the last check, these are the oldest, the newest, the
/// one before the longest silence, during which the broker could have been away, and those after which the offsets went back.
fn witnesses(mut spans: Vec<Span>, partition: &Partition) -> Vec<Span> {
    spans.retain(|span| span.last >= partition.next || (span.last >= partition.first && span.last_at != Span::NO_TIME));
    spans.sort_by_key(|span| span.last_at);
    let before_silence = spans.windows(2).max_by_key(|pair| pair[1].last_at.duration_since(pair[0].last_at));
    let beyond_end = spans.iter().rfind(|span| span.last >= partition.next);
    let chosen = [spans.first(), before_silence.map(|pair| &pair[0]), spans.last(), beyond_end];
    let before_step_back = spans.windows(2).rev().filter(|pair| pair[1].first <= pair[0].last).map(|pair| &pair[0]);
    let mut chosen = Vec::from_iter(chosen.into_iter().flatten().chain(before_step_back.take(STEPS_BACK)).cloned());
    chosen.dedup();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_that_is_quickly_refilled_has_a_witness() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let span = |(first, last, time)| Span { partition: 0, first, last, first_at: at(time), last_at: at(time) };
        // After a long silence, the offsets from 21 are read, lost, and read again.
        let spans = [(1, 10, 100), (11, 20, 150), (21, 30, 151), (21, 25, 152), (26, 40, 153)].map(span);
        let chosen = witnesses(spans.to_vec(), &Partition { number: 0, origin: 1, first: 1, next: 41 });
        assert!(chosen.contains(&spans[2]));
    }
}
