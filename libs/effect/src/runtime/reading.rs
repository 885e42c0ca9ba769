//! How far the ledger has read the stream, for actions that an event on it might cancel.

use jiff::{SignedDuration, Timestamp};

/// After a longer wait, so much may have come meanwhile that the stream is read up to the present again.
const STALE_AFTER: SignedDuration = SignedDuration::from_secs(30);

/// It follows the present, not the consumer's place. A consumer that works off days of backlog passes the end of a delay long
/// before it comes to a payment that was made after that.
#[derive(Default)]
pub(super) struct Reading {
    /// The ledger has read every message that was stored before this time, which was recent when it got there.
    pub until: Timestamp,
    goal: Timestamp,
}

impl Reading {
    /// `reached` is when the oldest message that is still unread was stored.
    pub fn note(&mut self, reached: Timestamp, now: Timestamp) {
        if reached >= now || now.duration_since(self.goal) > STALE_AFTER {
            self.goal = now;
        }
        if reached >= self.goal {
            (self.until, self.goal) = (self.goal, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_is_read_to_its_end_and_steady_traffic_is_no_backlog() {
        let (mut reading, at) = (Reading::default(), |second| Timestamp::from_second(second).unwrap());
        let steps = [(100, 1000), (500, 1010), (1001, 1100), (1101, 1102), (1103, 1104), (1105, 1105)];
        let until = steps.map(|(reached, now)| {
            reading.note(at(reached), at(now));
            reading.until.as_second()
        });
        assert_eq!(until, [0, 0, 0, 1100, 1102, 1105]);
    }
}
