//! An action: one piece of business work. Other crates can read one, but only the machine can change it.

use envelope::{DecisionId, EffectKey, EventKey, KeyBuilder, ResourceKey, SubjectKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Effect, Ending, Followed, Lane, Position, Reason, Status, Text,
    gate::{Gate, Trigger},
    state::State,
};

/// Ledgers store an unfinished one as JSON. Rename nothing in it, and give a new field a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Action {
    pub(crate) origin: Origin,
    pub(crate) tally: Tally,
    pub(crate) state: State,
    /// Gone once the action is finished.
    pub(crate) task: Option<Task>,
}

/// Where an action came from. Only a new plan changes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub key: EffectKey,
    pub event: Cause,
    pub rule: Rule,
    /// Tells apart several actions of one rule for one event.
    pub item: String,
    pub resource: Option<ResourceKey>,
    /// Whether its key is made from more than the event's ID, and so is kept when its history expires.
    pub has_business_key: bool,
    /// A replay planned it, so it waits while live actions are due.
    pub is_replayed: bool,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub key: EventKey,
    pub source: String,
    /// The provider's ID of the event.
    pub id: String,
    /// Whom the event is about. A finished action keeps this only while it has something to erase.
    pub subject: Option<SubjectKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    pub version: u32,
    /// A hash of the rule's text.
    pub revision: String,
}

/// What an action carries through all of its states and plans.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Rises with each change that could make a person decide otherwise. A decision names the version that they saw.
    pub version: u32,
    pub attempts: u32,
    pub first_attempt_at: Option<Timestamp>,
    /// How often it was done again after it had finished. Each time has an idempotency key of its own.
    pub redone: u32,
    /// Whether a person has ever asked for a redo.
    pub has_redo: bool,
    pub owner: Option<Text>,
    pub last_decision: Option<DecisionId>,
    /// How many [marks](crate::Mark) it has had.
    #[serde(default)]
    pub marks: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Task {
    /// When ingress received its event.
    pub received_at: Timestamp,
    pub position: Option<Position>,
    /// If no attempt has been made by then, a person decides.
    pub hold_after: Option<Timestamp>,
    #[serde(default)]
    pub lane: Lane,
    /// The bytes of its input.
    #[serde(default)]
    pub size: u32,
    /// How often a worker has died or stalled in the middle of its attempt.
    #[serde(default)]
    pub lost_leases: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Box<Gate>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trigger: Option<Box<Trigger>>,
    /// When its delay ends or its gate has opened, if it had either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Followed::is_nothing")]
    pub followed: Followed,
}

/// A finished action as the history stores it.
pub struct Finished {
    pub origin: Origin,
    pub tally: Tally,
    pub ending: Ending,
}

impl From<Finished> for Action {
    fn from(Finished { origin, tally, ending }: Finished) -> Self {
        Self { origin, tally, state: State::Finished(ending), task: None }
    }
}

impl Action {
    pub fn key(&self) -> EffectKey {
        self.origin.key
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    pub fn status(&self) -> Status {
        self.state.status()
    }

    pub fn reason(&self) -> Option<&Reason> {
        self.closed_gate().map(|gate| &gate.reason).or(self.state.reason())
    }

    pub fn due_at(&self) -> Option<Timestamp> {
        self.state.due_at().filter(|_| self.closed_gate().is_none())
    }

    /// When the effect next has to look at its gate, if it is pending behind one.
    pub fn prepare_at(&self) -> Option<Timestamp> {
        self.closed_gate().map(Gate::prepare_at)
    }

    /// Whether preparing it takes a call to a provider.
    pub fn fetches(&self) -> bool {
        self.gate().is_some_and(|gate| gate.fetches)
    }

    /// Whether its success is to be a fact.
    pub fn is_followed(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.followed.done)
    }

    pub fn is_cancellable(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.trigger.is_some())
    }

    /// Whether it is pending because an attempt or a fetch has failed.
    pub fn is_failing(&self) -> bool {
        let has_failed_fetch = self.closed_gate().is_some_and(|gate| gate.failures.is_some());
        has_failed_fetch || (self.status() == Status::Pending && self.tally.attempts > 0 && self.due_at().is_some())
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let State::Finished(ending) = &self.state { Some(ending) } else { None }
    }

    /// When its event was received, if the action is not finished.
    pub fn received_at(&self) -> Option<Timestamp> {
        self.task.as_ref().map(|task| task.received_at)
    }

    pub fn lane(&self) -> Lane {
        self.task.as_ref().map(|task| task.lane).unwrap_or_default()
    }

    /// The bytes of its input, if it is not finished.
    pub fn size(&self) -> u32 {
        self.task.as_ref().map_or(0, |task| task.size)
    }

    /// Whether an attempt that is over may have had its effect.
    pub fn is_in_doubt(&self) -> bool {
        self.state.doubt().is_some() || self.ending().is_some_and(|ending| ending.in_doubt)
    }

    /// When the running attempt began.
    pub fn attempt_at(&self) -> Option<Timestamp> {
        if let State::Running(running) = &self.state { Some(running.started_at) } else { None }
    }

    /// Whether the running attempt may have reached the destination.
    pub fn is_sending(&self) -> bool {
        matches!(&self.state, State::Running(running) if running.is_sending)
    }

    /// Whether its key has to outlast its history. An action that was withdrawn never happened, so its key is free.
    pub fn keeps_its_key(&self) -> bool {
        self.origin.has_business_key && self.status() != Status::Withdrawn
    }

    /// The idempotency key for the destination, which must not take a deliberate repeat for an accident.
    pub fn attempt_key(&self) -> EffectKey {
        match self.tally.redone {
            0 => self.key(),
            redone => KeyBuilder::new("redone").part(*self.key()).part(redone.to_be_bytes()).finish().into(),
        }
    }

    pub(crate) fn gate(&self) -> Option<&Gate> {
        self.task.as_ref()?.gate.as_deref()
    }

    fn closed_gate(&self) -> Option<&Gate> {
        self.gate().filter(|_| self.status() == Status::Pending)
    }

    pub(crate) fn position(&self) -> Option<&Position> {
        self.task.as_ref()?.position.as_ref()
    }

    pub(crate) fn position_mut(&mut self) -> Option<&mut Position> {
        self.task.as_mut()?.position.as_mut()
    }

    /// From when it counts as backlog, if that is not from its creation.
    pub fn ready_at(&self) -> Option<Timestamp> {
        self.gate().map(|gate| gate.opens_at).or(self.task.as_ref()?.ready_at)
    }

    pub(crate) fn is_too_old(&self, now: Timestamp) -> bool {
        let limit = self.task.as_ref().and_then(|task| task.hold_after);
        self.tally.first_attempt_at.is_none() && limit.is_some_and(|limit| now > limit)
    }

    /// The state in which the action has ended as `status` without a success of its own.
    pub(crate) fn ended(&self, status: Status, reason: Reason, now: Timestamp) -> State {
        let (in_doubt, reason) = (self.is_in_doubt() && reason != Reason::Found, Some(reason));
        State::Finished(Ending { status, at: now, reason, in_doubt, effect: Effect::default() })
    }

    /// Whether the ledger may have text about it that came from its event or its destination.
    pub(crate) fn has_text(&self) -> bool {
        let Some(ending) = self.ending() else { return true };
        let has_attempt_rows = self.tally.attempts > u32::from(ending.status == Status::Done && !ending.in_doubt);
        has_attempt_rows || ending.effect != Effect::default() || ending.reason.as_ref().is_some_and(Reason::may_quote)
    }
}
