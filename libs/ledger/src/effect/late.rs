//! An attempt that ended in doubt may still land, after a newer action of its resource, and leave the older state.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Attempt, Guarantee, Heads, State};

impl Action {
    /// For an attempt that has just ended.
    pub fn allow_for_late_landing(
        &mut self,
        heads: &mut Heads,
        guarantee: Guarantee,
        settle_time: Duration,
        now: Timestamp,
    ) {
        if self.ended.as_ref().is_some_and(|attempt| attempt.outcome == "unknown") {
            heads.unsure_until = heads.unsure_until.max(Some(now + settle_time));
            // Any other newer action could not be made twice, so it has to wait.
            heads.unsure_of = (guarantee != Guarantee::UPSERT).then(|| self.attempt_key());
        }
        match guarantee {
            Guarantee::UPSERT => self.write_again(heads, now),
            // The destination now knows the key, so a late copy does nothing.
            Guarantee::Repeatable { .. }
                if self.state == State::Done && heads.unsure_of == Some(self.attempt_key()) =>
            {
                (heads.unsure_of, heads.unsure_until) = (None, None);
            }
            _ => {}
        }
    }

    /// Whatever is written while an earlier upsert may still land is written once more at the end of that time.
    fn write_again(&mut self, heads: &Heads, now: Timestamp) {
        let started_at = self.ended.as_ref().map(|attempt| attempt.started_at).or(self.first_attempt_at);
        if let (State::Done, Some(started_at), Some(until)) = (self.state, started_at, heads.unsure_until)
            && started_at < until
        {
            self.ended =
                Some(Attempt { started_at, finished_at: now, outcome: "done", detail: self.destination_id.clone() });
            // It has had its effect, so it must not end as dead or be withdrawn, whatever comes of the second write.
            self.in_doubt = true;
            self.wait(
                Some("written; it will be written again, as an earlier write that gave no answer may land late".into()),
                until,
            );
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
}

#[cfg(test)]
mod tests {
    use envelope::Key;

    use super::*;
    use crate::effect::{Outcome, Policy};

    const MINUTE: Duration = Duration::from_secs(60);

    fn at(minute: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + minute * MINUTE
    }

    /// An attempt that times out, and then one with each outcome, a minute apart.
    fn after_doubt(guarantee: Guarantee, outcomes: &[Outcome]) -> (Action, Heads) {
        let (mut action, mut heads) = (Action::default(), Heads::default());
        for (minute, outcome) in (0..).zip([&[Outcome::Unknown("timed out".into())], outcomes].concat()) {
            action.settle(outcome, Policy { guarantee, retry_for: 60 * MINUTE }, MINUTE, at(minute));
            action.allow_for_late_landing(&mut heads, guarantee, 5 * MINUTE, at(minute));
        }
        (action, heads)
    }

    fn newer_waits(guarantee: Guarantee, outcomes: &[Outcome], minute: u32) -> bool {
        Action { key: Key::max(), ..Action::default() }.wait_out_doubt(&after_doubt(guarantee, outcomes).1, at(minute))
    }

    #[test]
    fn doubt_holds_other_actions_back_until_it_is_old_or_the_destination_knows_its_key() {
        assert!(newer_waits(Guarantee::KEYED, &[], 4) && !newer_waits(Guarantee::KEYED, &[], 5));
        assert!(!newer_waits(Guarantee::KEYED, &[Outcome::done()], 2));
        assert!(newer_waits(Guarantee::Unrepeatable, &[Outcome::done()], 2), "a redo does not stop the first copy");
        assert!(!newer_waits(Guarantee::UPSERT, &[], 1));

        let (mut action, heads) = after_doubt(Guarantee::KEYED, &[]);
        assert!(!action.wait_out_doubt(&heads, at(1)), "its own key may be sent again");
    }

    #[test]
    fn an_upsert_that_was_written_does_not_end_dead_when_it_is_written_again() {
        assert_eq!(after_doubt(Guarantee::UPSERT, &[Outcome::done()]).0.due_at, Some(at(5)));
        let outcomes = [Outcome::done(), Outcome::Rejected("no".into())];
        assert_eq!(after_doubt(Guarantee::UPSERT, &outcomes).0.state, State::Unknown);
    }
}
