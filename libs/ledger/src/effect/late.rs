//! An attempt that ended in doubt may still land, after a newer action of its resource, and leave the older state.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Heads, State, action::Attempt};

impl Action {
    /// For an upsert whose attempt has just ended. One that gave no answer may land after a later one, so for
    /// `settle_time` after it, whatever is written to the resource is written once more at the end.
    pub fn outlast_late_writes(&mut self, heads: &mut Heads, settle_time: Duration, now: Timestamp) {
        if self.ended_in_doubt() {
            heads.unsure_until = heads.unsure_until.max(Some(now + settle_time));
        }
        let started_at = self.ended.as_ref().map(|attempt| attempt.started_at).or(self.first_attempt_at);
        if let (State::Done, Some(started_at), Some(until)) = (self.state, started_at, heads.unsure_until)
            && started_at < until
        {
            self.ended =
                Some(Attempt { started_at, finished_at: now, outcome: "done", detail: self.destination_id.clone() });
            self.wait(
                Some("written; it will be written again, as an earlier write that gave no answer may land late".into()),
                until,
            );
        }
    }

    /// For any other attempt that has just ended. A newer one could not be made twice, so it will have to wait.
    pub fn hold_back_newer(&self, heads: &mut Heads, settle_time: Duration, now: Timestamp) {
        if self.ended_in_doubt() {
            (heads.unsure_of, heads.unsure_until) = (Some(self.attempt_key()), Some(now + settle_time));
        } else if self.state == State::Done && heads.unsure_of == Some(self.attempt_key()) {
            // The destination now knows the key, so a late copy does nothing.
            (heads.unsure_of, heads.unsure_until) = (None, None);
        }
    }

    /// Puts the action off while an attempt with another key may still land, and gives whether it did.
    pub fn wait_out_doubt(&mut self, heads: &Heads, now: Timestamp) -> bool {
        let is_anothers = heads.unsure_of.is_some_and(|key| key != self.attempt_key());
        let Some(until) = heads.unsure_until.filter(|until| is_anothers && now < *until) else { return false };
        let reason = "waiting for `settle_time`, as an earlier attempt for its resource may still land";
        self.wait(Some(reason.into()), until);
        true
    }

    fn ended_in_doubt(&self) -> bool {
        self.ended.as_ref().is_some_and(|attempt| attempt.outcome == "unknown")
    }
}

#[cfg(test)]
mod tests {
    use envelope::Key;

    use super::*;
    use crate::effect::{Guarantee, Outcome, Policy};

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn doubt_holds_other_actions_back_until_it_is_old_or_its_key_is_done() {
        let (start, policy) = (Timestamp::UNIX_EPOCH, Policy { guarantee: Guarantee::KEYED, retry_for: 60 * MINUTE });
        let (mut older, mut heads) = (Action::default(), Heads::default());
        let newer_waits =
            |heads: &Heads, now| Action { key: Key::max(), ..Action::default() }.wait_out_doubt(heads, now);

        older.settle(Outcome::Unknown("timed out".into()), policy, MINUTE, start);
        older.hold_back_newer(&mut heads, 5 * MINUTE, start);
        assert!(newer_waits(&heads, start + 4 * MINUTE) && !newer_waits(&heads, start + 5 * MINUTE));
        assert!(!older.wait_out_doubt(&heads, start), "its own key may be sent again");

        older.settle(Outcome::done(), policy, MINUTE, start + MINUTE);
        older.hold_back_newer(&mut heads, 5 * MINUTE, start + MINUTE);
        assert!(!newer_waits(&heads, start + MINUTE));
    }
}
