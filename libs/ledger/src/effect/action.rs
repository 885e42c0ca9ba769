//! An action, and every change of state that an attempt can bring.

use std::time::Duration;

use envelope::{Key, KeyBuilder};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Claim, Guarantee, Heads, Outcome};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, sqlx::Type)]
#[serde(rename_all = "lowercase")]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum State {
    #[default]
    Pending,
    Running,
    Done,
    Stale,
    Unknown,
    Held,
    Dead,
    Dismissed,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Done => "done",
            Self::Stale => "stale",
            Self::Unknown => "unknown",
            Self::Held => "held",
            Self::Dead => "dead",
            Self::Dismissed => "dismissed",
        }
    }

    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Stale | Self::Dismissed)
    }

    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Unknown | Self::Held | Self::Dead)
    }
}

#[derive(Clone, Default)]
pub struct Action {
    pub key: Key,
    pub event_key: Key,
    pub rule: String,
    pub rule_version: u32,
    pub revision: String,
    pub resource: Option<Key>,
    pub created_at: Timestamp,
    pub has_business_key: bool,
    pub is_replayed: bool,
    pub redone: u32,
    pub owner: Option<String>,
    pub content: Content,

    pub state: State,
    pub reason: Option<String>,
    pub due_at: Option<Timestamp>,
    pub attempts: u32,
    pub first_attempt_at: Option<Timestamp>,
    pub attempt_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub lease: Option<Uuid>,
    pub sending: bool,
    pub in_doubt: bool,
    pub destination_id: Option<String>,
    pub change: Option<Value>,

    /// In a replay: the key of the dead letter that its rule makes of its event when planning fails.
    pub failure_key: Option<Key>,
    /// The lease that the stored row must still have for this copy to be written.
    pub fence: Option<Uuid>,
    /// The stored row's state, if there is a row.
    pub was: Option<State>,
    /// An attempt that has ended, and needs a row of its own.
    pub ended: Option<Attempt>,
    /// The first attempt, if it needs a row only now.
    pub earlier: Option<Attempt>,
}

#[derive(Clone, Default)]
pub struct Content {
    /// The effect's input as JSON. A dead letter from planning has none.
    pub input: Option<String>,
    pub claim: Option<Claim>,
    /// If no attempt has been made by then, a person decides.
    pub hold_after: Option<Timestamp>,
    pub trace: Option<Trace>,
}

/// What an attempt's span needs, however much later it is made.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Trace {
    pub traceparent: String,
    pub source: String,
    pub event_id: String,
    pub event_type: String,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
    pub outcome: &'static str,
    pub detail: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Policy {
    pub guarantee: Guarantee,
    /// How long after the first attempt a failing action is given up.
    pub retry_for: Duration,
}

/// How the reason begins when a replay has dismissed an action. A person's begins with a name and a colon.
/// `effect_prune.sql` has it too.
pub(crate) const WITHDRAWN: &str = "withdrawn by";

impl Action {
    /// Closes an action that the rules no longer ask for. Unlike a person's dismissal, a later event or replay can undo
    /// this.
    pub fn withdraw(&mut self, replay: Uuid, now: Timestamp) {
        // One that was to be done again has been done before, so its key stays taken.
        let how = if self.redone == 0 { WITHDRAWN } else { "its redo was cancelled by" };
        let reason = format!("{how} the replay {replay}, which planned its event again without it");
        self.stop(State::Dismissed, Some(reason), now);
    }

    pub fn is_withdrawn(&self) -> bool {
        self.state == State::Dismissed && self.reason.as_ref().is_some_and(|reason| reason.starts_with(WITHDRAWN))
    }

    /// The idempotency key for the destination, which must not take a deliberate repeat for an accident.
    pub fn attempt_key(&self) -> Key {
        if self.redone == 0 {
            self.key
        } else {
            KeyBuilder::new("redone").part(self.key).part(self.redone.to_be_bytes()).finish()
        }
    }

    /// What has happened to it since it was read, as a word to count.
    pub fn result(&self) -> Option<&'static str> {
        match self.state {
            State::Pending => self.ended.as_ref().map(|_| "retry"),
            State::Running => None,
            state => (self.was != Some(state)).then(|| state.word()),
        }
    }

    /// Takes the place of the stored action with its key, and carries its history on.
    pub fn succeed(&mut self, old: &Self, is_redo: bool) {
        (self.attempts, self.owner, self.redone) = (old.attempts, old.owner.clone(), old.redone + u32::from(is_redo));
        // A person has released it, or asks for it now.
        if is_redo || (old.content.input.is_some() && old.content.hold_after.is_none()) {
            self.content.hold_after = None;
        }
        // A first attempt that succeeded lives only in the row that is going.
        if let (1, State::Done, Some(started_at), Some(finished_at)) =
            (old.attempts, old.state, old.first_attempt_at, old.finished_at)
        {
            self.earlier =
                Some(Attempt { started_at, finished_at, outcome: "done", detail: old.destination_id.clone() });
        }
    }

    /// Leaves the queue for `state`.
    pub fn stop(&mut self, state: State, reason: Option<String>, now: Timestamp) {
        (self.state, self.reason, self.due_at) = (state, reason, None);
        self.finished_at = state.is_finished().then_some(now);
    }

    pub fn wait(&mut self, reason: Option<String>, until: Timestamp) {
        (self.state, self.reason, self.due_at, self.finished_at) = (State::Pending, reason, Some(until), None);
    }

    /// Queues it at a person's word, with its time for retries starting over. Only a deliberate repeat sets doubt aside.
    pub fn requeue(&mut self, is_redo: bool, now: Timestamp) {
        self.in_doubt &= !is_redo;
        // The window in which the destination remembers the key still runs from the first attempt.
        self.first_attempt_at = self.first_attempt_at.filter(|_| self.in_doubt);
        (self.content.hold_after, self.attempt_at) = (None, None);
        self.wait(None, now);
    }

    /// Makes the action win its tie, and queues it.
    pub fn prevail(&mut self, heads: &mut Heads, now: Timestamp) {
        if let Some(claim) = &mut self.content.claim {
            claim.is_settled = true;
            heads.settle(self.key, claim);
        }
        self.wait(None, now);
    }

    /// Stops the action if it is too late to attempt it.
    pub fn expire(&mut self, policy: Policy, now: Timestamp) {
        if self.in_doubt && !self.may_repeat(policy, now) {
            let reason = "an attempt may have arrived, and the destination no longer remembers its key";
            self.stop(State::Unknown, Some(reason.into()), now);
        } else if self.first_attempt_at.is_none() && self.content.hold_after.is_some_and(|limit| now > limit) {
            self.stop(State::Held, Some("the event is older than `max_age`".into()), now);
        }
    }

    pub fn start(&mut self, policy: Policy, lease: Uuid, until: Timestamp, now: Timestamp) {
        (self.state, self.lease, self.due_at, self.attempt_at) = (State::Running, Some(lease), Some(until), Some(now));
        // Doubt costs a repeatable effect so little that it is not worth a second write to narrow it.
        self.sending = matches!(policy.guarantee, Guarantee::Repeatable { .. });
    }

    /// What can be said of an attempt that gave no answer.
    pub fn silence(sending: bool, cause: &str) -> Outcome {
        match sending {
            true => Outcome::Unknown(format!("{cause} after sending had begun")),
            false => Outcome::retry(format_args!("{cause} before anything was sent")),
        }
    }

    /// Ends the attempt that began at `attempt_at`. `backoff` is the wait before another.
    pub fn settle(&mut self, outcome: Outcome, policy: Policy, backoff: Duration, now: Timestamp) {
        let started_at = self.attempt_at.take().unwrap_or(now);
        (self.lease, self.sending) = (None, false);
        if let Outcome::Pause { reason, .. } = outcome {
            // To the back of the queue, so that probes take different actions in turn.
            return self.wait(Some(format!("paused: {reason}")), now);
        }

        self.attempts += 1;
        self.was = Some(State::Running);
        let give_up_at = *self.first_attempt_at.get_or_insert(started_at) + policy.retry_for;
        if self.attempts > 1 || !matches!(outcome, Outcome::Done(_)) {
            let detail = outcome.detail().map(str::to_owned);
            self.ended = Some(Attempt { started_at, finished_at: now, outcome: outcome.word(), detail });
        }
        self.in_doubt |= matches!(outcome, Outcome::Unknown(_));

        match outcome {
            Outcome::Done(done) => {
                self.destination_id = done.id;
                self.change = done.change.map(|(before, after)| json!({ "before": before, "after": after }));
                self.in_doubt = false;
                self.stop(State::Done, done.note, now);
            }
            Outcome::Unknown(reason) if !self.may_repeat(policy, now) => self.stop(State::Unknown, Some(reason), now),
            Outcome::Rejected(reason) => self.give_up(reason, now),
            Outcome::Retry { reason, .. } | Outcome::Unknown(reason) if now >= give_up_at => {
                self.give_up(format!("gave up after {} attempts: {reason}", self.attempts), now);
            }
            Outcome::Retry { reason, after } => self.wait(Some(reason), now + backoff.max(after.unwrap_or_default())),
            Outcome::Unknown(reason) | Outcome::Pause { reason, .. } => self.wait(Some(reason), now + backoff),
        }
    }

    /// Doubt is sticky: "dead" would tell a person that nothing happened.
    fn give_up(&mut self, reason: String, now: Timestamp) {
        match self.in_doubt {
            true => {
                self.stop(State::Unknown, Some(format!("an earlier attempt may have arrived; then: {reason}")), now)
            }
            false => self.stop(State::Dead, Some(reason), now),
        }
    }

    fn may_repeat(&self, policy: Policy, now: Timestamp) -> bool {
        let Guarantee::Repeatable { window } = policy.guarantee else { return false };
        window.zip(self.first_attempt_at).is_none_or(|(window, first)| now < first + window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const KEYED: Guarantee = Guarantee::KEYED;

    /// Runs attempts at the given hours, as far as the action allows.
    fn run(guarantee: Guarantee, attempts: &[(u32, Outcome)]) -> Action {
        let (policy, mut action) = (Policy { guarantee, retry_for: 72 * HOUR }, Action::default());
        for (hour, outcome) in attempts {
            let now = Timestamp::UNIX_EPOCH + *hour * HOUR;
            if action.state == State::Pending {
                action.expire(policy, now);
            }
            if action.state == State::Pending {
                action.start(policy, Uuid::max(), now, now);
                action.settle(outcome.clone(), policy, HOUR, now);
            }
        }
        action
    }

    fn ends(guarantee: Guarantee, attempts: &[(u32, Outcome)]) -> (State, u32) {
        let action = run(guarantee, attempts);
        (action.state, action.attempts)
    }

    fn unknown() -> Outcome {
        Outcome::Unknown("timed out".into())
    }

    #[test]
    fn doubt_is_repeated_only_where_that_is_safe() {
        let attempts = [(0, unknown()), (1, Outcome::done())];
        assert_eq!(ends(Guarantee::Unrepeatable, &attempts), (State::Unknown, 1));
        assert_eq!(ends(Guarantee::UnrepeatableOnceMarked, &attempts), (State::Unknown, 1));
        assert_eq!(ends(KEYED, &attempts), (State::Done, 2));
        assert_eq!(ends(KEYED, &[(0, unknown()), (24, Outcome::done())]), (State::Unknown, 1));
    }

    #[test]
    fn doubt_is_sticky() {
        let rejected = || Outcome::Rejected("no".into());
        assert_eq!(ends(KEYED, &[(0, Outcome::retry("busy")), (1, rejected())]), (State::Dead, 2));
        assert_eq!(ends(KEYED, &[(0, unknown()), (1, Outcome::retry("busy")), (2, rejected())]), (State::Unknown, 3));
    }

    #[test]
    fn retries_end_but_a_pause_spends_nothing() {
        assert_eq!(ends(KEYED, &[(0, Outcome::retry("busy")), (72, Outcome::retry("busy"))]), (State::Dead, 2));
        assert_eq!(ends(KEYED, &[(0, Outcome::pause("down")), (500, Outcome::retry("busy"))]), (State::Pending, 1));
    }

    #[test]
    fn only_a_first_success_needs_no_attempt_row() {
        assert!(run(KEYED, &[(0, Outcome::done())]).ended.is_none());
        assert_eq!(run(KEYED, &[(0, Outcome::retry("busy")), (1, Outcome::done())]).ended.unwrap().outcome, "done");
    }

    #[test]
    fn a_redo_that_is_withdrawn_does_not_free_its_key() {
        let is_freed = |redone| {
            let mut action = Action { redone, ..Action::default() };
            action.withdraw(Uuid::max(), Timestamp::UNIX_EPOCH);
            action.is_withdrawn()
        };
        assert!(is_freed(0) && !is_freed(1));
    }

    #[test]
    fn the_destination_can_lengthen_a_wait() {
        let action = run(KEYED, &[(0, Outcome::Retry { reason: "busy".into(), after: Some(5 * HOUR) })]);
        assert_eq!(action.due_at, Some(Timestamp::UNIX_EPOCH + 5 * HOUR));
    }
}
