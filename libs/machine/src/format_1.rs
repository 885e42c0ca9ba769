//! Turns the unfinished actions and the resources of a ledger in format 1 into today's. Finished actions need no more
//! than a copy, which the ledger makes.

use std::collections::{BTreeMap, HashSet};

use envelope::{EffectKey, Key, LeaseId, ResourceKey};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Action, Guarantee, Origin, Position, Reason, Resource, Role, Slice, Stage, Status, Tally, Terms, Text,
    action::Task,
    order::Tiebreak,
    policy::Doubt,
    resource::{Applied, QuietPeriod},
    state::{Running, State},
};

/// Format 1 did not record where a running attempt went, so it cannot be shown to be safe to repeat.
const UNRECORDED: Terms = Terms { guarantee: Guarantee::Unrepeatable, destination: Key::max() };

#[derive(Deserialize)]
pub struct Unfinished {
    origin: Origin,
    tally: Tally,
    state: Status,
    reason: Option<String>,
    due_at: Option<Timestamp>,
    attempt_at: Option<Timestamp>,
    lease: Option<LeaseId>,
    sending: bool,
    in_doubt: bool,
    has_input: bool,
    hold_after: Option<Timestamp>,
    size: u32,
    claim: Option<Claim>,
}

#[derive(Deserialize)]
struct Claim {
    event_id: String,
    position: i64,
    stage: Stage,
    role: Role,
    parts: BTreeMap<String, u64>,
    #[serde(default)]
    values: BTreeMap<String, Value>,
    #[serde(default)]
    is_settled: bool,
}

/// For each part of a resource, format 1 kept the newest state that was wanted, whether or not it was ever applied.
#[derive(Deserialize)]
pub struct Heads {
    #[serde(default)]
    parts: BTreeMap<String, Applied>,
    unsure_until: Option<Timestamp>,
    unsure_of: Option<EffectKey>,
}

impl Heads {
    pub fn actions(&self) -> impl Iterator<Item = EffectKey> {
        self.parts.values().map(|head| head.action)
    }

    /// `unapplied` has those of its actions that are unfinished or dismissed.
    fn convert(mut self, unapplied: &HashSet<EffectKey>) -> Resource {
        for head in self.parts.values_mut().filter(|head| unapplied.contains(&head.action)) {
            // What was applied before is no longer known, only that it was not newer. The bound keeps older events from
            // overwriting it, as they could not before, and stands in the way of nothing else. A kept value stays, as
            // it is the only one there is.
            head.position = if head.terminal { head.overruled.unwrap_or(head.position) } else { head.position };
            head.stage = if head.terminal { Stage::Created } else { head.stage };
            (head.terminal, head.overruled, head.is_read, head.is_bound) = (false, None, false, true);
        }
        let quiet_period = self.unsure_until.map(|until| QuietPeriod { until, of: self.unsure_of });
        Resource { applied: self.parts, quiet_period, ..Resource::default() }
    }
}

impl Unfinished {
    pub fn key(&self) -> EffectKey {
        self.origin.key
    }

    pub fn origin_mut(&mut self) -> &mut Origin {
        &mut self.origin
    }

    fn convert(self, received_at: Timestamp, heads: Option<&Heads>, now: Timestamp) -> Action {
        let since = self.tally.first_attempt_at.or(self.attempt_at).unwrap_or(self.origin.created_at);
        let known_doubt = Doubt { since, terms: None };
        let (doubt, due_at) = (self.in_doubt.then_some(known_doubt), self.due_at.unwrap_or(now));
        let reason = Reason::Uncoded { detail: Text::from(self.reason.as_deref().unwrap_or_default()) };
        let is_too_old = self.tally.first_attempt_at.is_none() && self.hold_after.is_some_and(|limit| limit < now);
        let state = match (self.state, self.lease) {
            (Status::Running, Some(lease)) => State::Running(Running {
                lease,
                started_at: self.attempt_at.unwrap_or(now),
                lease_ends_at: due_at,
                terms: UNRECORDED,
                is_sending: self.sending,
                parts: Vec::new(),
                doubt,
                cancelled: None,
            }),
            (Status::Unknown, _) => {
                State::Unknown { reason, doubt: known_doubt, lookups_since: self.attempt_at, look_up_at: self.due_at }
            }
            (Status::Held, _) if doubt.is_none() && (is_too_old || self.claim.is_none()) => State::TooOld,
            (Status::Held, _) => State::Tied { reason, read_at: Some(now), due_at: now, doubt },
            (Status::Dead, _) if self.has_input => State::Dead(reason),
            (Status::Dead, _) => State::Unplanned(reason),
            _ => State::pending(due_at, self.reason.is_some().then_some(reason), doubt),
        };

        let key = self.origin.key;
        let is_read = heads.is_some_and(|heads| heads.parts.values().any(|head| head.action == key && head.is_read));
        let position = self.claim.map(|Claim { event_id, position, stage, role, parts, values, is_settled }| {
            let tiebreak = match (is_settled, is_read) {
                (true, true) => Tiebreak::Read,
                (true, false) => Tiebreak::Chosen,
                (false, true) => Tiebreak::Unread,
                (false, false) => Tiebreak::None,
            };
            Position { event_id, number: position, stage, role, parts, values, tiebreak }
        });
        let task = Some(Task {
            received_at,
            position,
            hold_after: self.hold_after,
            lane: Default::default(),
            size: self.size,
            lost_leases: 0,
            gate: None,
            trigger: None,
            ready_at: None,
            followed: Default::default(),
        });
        Action { origin: self.origin, tally: self.tally, state, task }
    }
}

/// Gives a slice in which all of these are changed, for the ledger to store. Each action comes with when its event was
/// received, and a resource with all of its unfinished actions.
pub fn convert(
    resources: Vec<(ResourceKey, Heads)>,
    actions: Vec<(Unfinished, Timestamp)>,
    unapplied: &HashSet<EffectKey>,
    now: Timestamp,
) -> Slice {
    let (mut slice, resources) = (Slice::default(), BTreeMap::from_iter(resources));
    for (action, received_at) in actions {
        slice.changes.actions.insert(action.key());
        slice.changes.subjects.extend(action.origin.event.subject.zip(action.origin.resource));
        let heads = action.origin.resource.and_then(|key| resources.get(&key));
        slice.add(action.convert(received_at, heads, now));
    }
    for (key, heads) in resources {
        slice.resources.insert(key, heads.convert(unapplied));
        slice.edit_resource(key);
    }
    slice.put_in_order(now);
    slice
}
