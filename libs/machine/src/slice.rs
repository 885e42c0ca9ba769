//! The part of a ledger that some commands need, and what they have changed in it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use envelope::{EffectKey, EventKey, Key, LeaseId, ReplayId, ResourceKey, SignalKey, SubjectKey};
use jiff::Timestamp;

use crate::{
    Action, Attempt, Content, Fact, Guard, Listeners, Mark, Note, Position, Receipt, Refusal, Replayed, Resource,
    Status, Text, Verdict,
    order::{Contest, Standing, Tiebreak},
    reason::Reason,
    state::{Pending, State},
};

/// What has to be in a slice for some commands.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// Only whether these events have a receipt.
    pub claims: Vec<EventKey>,
    /// These events' receipts, and the actions that those list.
    pub receipts: Vec<EventKey>,
    /// These actions. For an unfinished one, also its resource.
    pub actions: Vec<EffectKey>,
    /// The same, for keys that hardly ever exist unless their event has a receipt, as they are made from its ID.
    pub unlikely_actions: Vec<EffectKey>,
    /// These resources, each with all of its unfinished actions.
    pub resources: Vec<ResourceKey>,
    /// The newest event of each of these signals.
    pub signals: Vec<SignalKey>,
    /// For those of them that are being given, also the unfinished actions that listen.
    pub given: Vec<SignalKey>,
    /// Whether and when these subjects were erased.
    pub subjects: Vec<SubjectKey>,
    /// Which of the events these replays have planned already, and their verdicts on the actions.
    pub replays: Vec<ReplayId>,
    /// For each event, and for each action that is known to be an event's, that event's ID. The ledger finds keys by it.
    pub event_ids: HashMap<Key, Arc<str>>,
}

/// The ledger fills the public fields, and adds the actions with [`Slice::add`].
#[derive(Clone, Default)]
pub struct Slice {
    /// Whether the effect may make no attempt.
    pub is_paused: bool,
    /// The ledger may have been restored, and has yet to be compared with the stream.
    pub is_unverified: bool,
    /// A restore has lost all record of the attempts from before this time.
    pub blind_until: Option<Timestamp>,
    pub claimed: HashSet<EventKey>,
    pub receipts: HashMap<EventKey, Receipt>,
    /// Keys that are taken, though no action has them: they were imported, or their history has expired.
    pub spent: HashSet<EffectKey>,
    pub resources: HashMap<ResourceKey, Resource>,
    pub signals: HashMap<SignalKey, Listeners>,
    pub tombstones: HashMap<SubjectKey, Timestamp>,
    /// Those whom the effect has yet to erase at its destination. That would also remove what they have done since.
    pub being_erased: HashSet<SubjectKey>,
    pub replayed: HashSet<(ReplayId, EventKey)>,
    /// The verdict that counts most, of those that a replay has given an action.
    pub verdicts: HashMap<(ReplayId, EffectKey), Verdict>,

    pub(crate) actions: HashMap<EffectKey, Action>,
    unfinished: HashMap<ResourceKey, BTreeSet<EffectKey>>,
    /// Resources in which something has changed since their actions were last judged.
    unjudged: BTreeSet<ResourceKey>,
    pub(crate) changes: Changes,
}

/// What is to be stored. The slice has the new values of the actions, receipts and resources that this names.
#[derive(Clone, Default)]
pub struct Changes {
    pub actions: BTreeSet<EffectKey>,
    /// For each action that has a new plan.
    pub contents: HashMap<EffectKey, Content>,
    pub receipts: BTreeSet<EventKey>,
    pub resources: BTreeSet<ResourceKey>,
    /// Which resources have something about which subjects, so that erasure finds them when the events are gone.
    pub subjects: BTreeSet<(SubjectKey, ResourceKey)>,
    pub spent: BTreeSet<EffectKey>,
    /// For each signal that has a newer event.
    pub signals: BTreeMap<SignalKey, Note>,
    pub listeners: BTreeSet<(SignalKey, EffectKey)>,
    pub facts: Vec<Fact>,
    pub attempts: Vec<Attempt>,
    /// What workers reported after they had lost their leases. It is only evidence.
    pub late_reports: Vec<(EffectKey, LeaseId, Text)>,
    pub replayed: Vec<Replayed>,
    pub moves: Vec<Move>,
    pub marks: Vec<Mark>,
}

/// A change of an action's status. A new action comes from none.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub action: EffectKey,
    pub from: Option<Status>,
    pub to: Status,
}

impl Changes {
    /// What is worth counting: each attempt that will be followed by another, and each end of an action's waiting.
    pub fn results(&self) -> impl Iterator<Item = (EffectKey, &'static str)> {
        let retries =
            self.attempts.iter().filter(|attempt| attempt.is_retried).map(|attempt| (attempt.action, "retry"));
        let stops = self.moves.iter().filter(|change| !matches!(change.to, Status::Pending | Status::Running));
        retries.chain(stops.map(|change| (change.action, change.to.word())))
    }
}

impl Slice {
    pub fn add(&mut self, action: Action) {
        let key = action.key();
        if let Some(resource) = self.actions.get(&key).and_then(|old| old.origin.resource) {
            self.unfinished.entry(resource).or_default().remove(&key);
        }
        if let Some(resource) = action.origin.resource.filter(|_| action.task.is_some()) {
            self.unfinished.entry(resource).or_default().insert(key);
        }
        self.actions.insert(key, action);
    }

    pub fn action(&self, key: EffectKey) -> Option<&Action> {
        self.actions.get(&key)
    }

    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    /// For a caller that publishes the marks itself, so that they need not be stored.
    pub fn take_marks(&mut self) -> Vec<Mark> {
        std::mem::take(&mut self.changes.marks)
    }

    pub(crate) fn mark(&mut self, key: EffectKey) {
        self.edit(key).tally.marks += 1;
        self.changes.marks.push(Mark::of(&self.actions[&key]));
    }

    /// Adds to `needs` what the slice has turned out to lack, and gives whether there was any.
    pub fn find_more_needs(&self, needs: &mut Needs) -> bool {
        let before = needs.actions.len() + needs.resources.len();
        if !self.receipts.is_empty() {
            let asked = HashSet::<_>::from_iter(needs.actions.iter().copied());
            for receipt in self.receipts.values() {
                for key in receipt.actions.iter().filter(|key| !asked.contains(key)) {
                    needs.actions.push(*key);
                    needs.event_ids.insert(**key, receipt.event.id.as_str().into());
                }
            }
        }
        let listeners = self.signals.values().flat_map(|signal| &signal.actions);
        if listeners.clone().next().is_some() {
            let asked = HashSet::<_>::from_iter(needs.actions.iter().copied());
            needs.actions.extend(listeners.filter(|key| !asked.contains(key)));
        }
        needs.resources.extend(self.unfinished.keys().filter(|key| !self.resources.contains_key(key)));
        needs.actions.len() + needs.resources.len() > before
    }

    /// The actions that the commands so far have changed, and that can be attempted now.
    pub fn due(&self, now: Timestamp) -> Vec<EffectKey> {
        let is_due =
            |action: &&Action| action.status() == Status::Pending && action.due_at().is_some_and(|at| at <= now);
        let mut due = Vec::from_iter(self.changes.actions.iter().map(|key| &self.actions[key]).filter(is_due));
        due.sort_by_key(|action| action.origin.created_at);
        due.into_iter().map(Action::key).collect()
    }

    pub(crate) fn find(&self, key: EffectKey) -> Result<&Action, Refusal> {
        self.actions.get(&key).ok_or(Refusal::NoSuchAction)
    }

    /// For a change that leaves its state as it is.
    pub(crate) fn edit(&mut self, key: EffectKey) -> &mut Action {
        self.changes.actions.insert(key);
        self.actions.get_mut(&key).expect("a command finds its action before it changes it")
    }

    pub(crate) fn edit_resource(&mut self, key: ResourceKey) -> &mut Resource {
        self.changes.resources.insert(key);
        self.unjudged.insert(key);
        self.resources.get_mut(&key).expect("the slice has the resource of each unfinished or planned action")
    }

    /// Puts a newly planned action in, in the place of any with its key.
    pub(crate) fn admit(&mut self, mut action: Action, content: Content) {
        self.changes.facts.extend(Fact::of(&mut action));
        let (key, to, old) = (action.key(), action.status(), self.actions.get(&action.key()));
        let from = old.map(Action::status);
        self.unjudged.extend(old.filter(|old| old.task.is_some()).and_then(|old| old.origin.resource));
        if let Some(resource_key) = action.origin.resource {
            let (resource, subject) = (self.edit_resource(resource_key), action.origin.event.subject);
            resource.version += 1;
            if std::mem::replace(&mut resource.subject, subject) != subject {
                self.changes.subjects.extend(subject.map(|subject| (subject, resource_key)));
            }
        }
        self.changes.moves.extend((from != Some(to)).then_some(Move { action: key, from, to }));
        self.changes.actions.insert(key);
        self.changes.contents.insert(key, content);
        self.add(action);
    }

    /// The one place in which an action changes its state.
    pub(crate) fn enter(&mut self, key: EffectKey, state: State) {
        let action = self.edit(key);
        let (from, to, was_in_doubt) = (action.status(), state.status(), action.is_in_doubt());
        let resource = action.origin.resource.filter(|_| action.task.is_some());
        action.state = state;

        // Attempts that certainly did nothing would not change a person's mind, so they must not void their decision.
        let is_waiting = |status| matches!(status, Status::Pending | Status::Running);
        if (from != to && !(is_waiting(from) && is_waiting(to))) || action.is_in_doubt() != was_in_doubt {
            action.tally.version += 1;
        }
        let fact = if from == to { None } else { Fact::of(action) };
        if to.is_finished() {
            action.task = None;
            action.origin.event.subject = action.origin.event.subject.filter(|_| action.has_text());
            if let Some(resource) = resource {
                self.unfinished.entry(resource).or_default().remove(&key);
            }
        }
        self.changes.facts.extend(fact);
        self.unjudged.extend(resource);
        self.changes.moves.extend((from != to).then_some(Move { action: key, from: Some(from), to }));
    }

    /// Finishes an action without an attempt. If it is to count as done, its resource is now at its state.
    pub(crate) fn finish(&mut self, key: EffectKey, status: Status, reason: Reason, now: Timestamp) {
        let leaves_a_trace = match status {
            Status::Withdrawn => Guard::Withdrawal.is_off(),
            Status::Dismissed => Guard::Dismissal.is_off(),
            _ => true,
        };
        if leaves_a_trace {
            let parts = self.contest(key).filter(|_| status != Status::Stale);
            let parts = parts.map(|contest| contest.open_parts(&self.actions[&key]));
            self.apply(key, &parts.unwrap_or_default());
        }
        self.enter(key, self.actions[&key].ended(status, reason, now));
    }

    /// Notes on the action's resource that these parts have its state, and that its other parts were beaten.
    pub(crate) fn apply(&mut self, key: EffectKey, parts: &[String]) {
        let Some(contest) = self.contest(key) else { return };
        let restored = Vec::from_iter(parts.iter().map(|part| contest.restored(part)));
        let action = &self.actions[&key];
        let Some((resource_key, position)) = action.origin.resource.zip(action.position()) else { return };
        let resource = self.resources.entry(resource_key).or_default();
        for (part, restored) in parts.iter().zip(restored) {
            resource.apply(action, position, part, restored);
        }
        resource.remember(position);
        self.edit_resource(resource_key);
    }

    /// Makes the action win against the others of its resource that have the same position.
    pub(crate) fn break_tie(&mut self, key: EffectKey, how: Tiebreak) {
        let action = &self.actions[&key];
        let Some((resource, winner)) = action.origin.resource.zip(action.position()) else { return };
        let is_level = |other: &&Action| other.position().is_some_and(|position| position.is_level_with(winner));
        for other in Vec::from_iter(self.unfinished_of(resource).filter(is_level).map(Action::key)) {
            if let Some(position) = self.edit(other).position_mut() {
                position.tiebreak = if other == key { how } else { Tiebreak::Lost };
            }
        }
        self.edit_resource(resource).version += 1;
    }

    /// The contest that the action is part of, if it is unfinished and has a resource.
    pub(crate) fn contest(&self, key: EffectKey) -> Option<Contest<'_>> {
        let action = &self.actions[&key];
        let resource = action.origin.resource.filter(|_| action.position().is_some())?;
        Some(Contest::new(&self.resources[&resource], self.unfinished_of(resource)))
    }

    fn unfinished_of(&self, resource: ResourceKey) -> impl Iterator<Item = &Action> + Clone {
        self.unfinished.get(&resource).into_iter().flatten().map(|key| &self.actions[key])
    }

    /// Gives each action of a changed resource the state that its standing calls for. After this, a pending action
    /// that is not behind another may run.
    pub(crate) fn put_in_order(&mut self, now: Timestamp) {
        while let Some(resource) = self.unjudged.pop_first() {
            let contest = Contest::new(&self.resources[&resource], self.unfinished_of(resource));
            let running = self.unfinished_of(resource).find(|action| action.status() == Status::Running);
            let judge = |action: &Action| Some((action.key(), judge(action, contest.standing(action), running, now)?));
            // Each change has the resource judged again, until nothing changes.
            for (key, state) in Vec::from_iter(self.unfinished_of(resource).filter_map(judge)) {
                if state.status() == Status::Stale {
                    self.apply(key, &[]);
                }
                self.enter(key, state);
            }
        }
    }
}

/// The state that the action has to change to, if any.
fn judge(action: &Action, standing: Standing, running: Option<&Action>, now: Timestamp) -> Option<State> {
    // A terminal state can overwrite a newer one. Until it is known whether it has, what was applied beats nothing.
    let standing = match standing {
        Standing::Stale(_) if running.and_then(Action::position).is_some_and(Position::is_terminal) => {
            Standing::Leads(Vec::new())
        }
        standing => standing,
    };
    let waiting = match &action.state {
        State::Pending(pending) => pending.clone(),
        State::Tied { due_at, doubt, .. } => Pending { due_at: *due_at, reason: None, doubt: *doubt, behind: None },
        State::TooOld | State::Overdue { .. } | State::Dead(_) => {
            return if let Standing::Stale(reason) = standing {
                Some(action.ended(Status::Stale, reason, now))
            } else {
                None
            };
        }
        // Whether it happened is an open question, whatever has happened to its resource since.
        State::Running(_) | State::Unknown { .. } => return None,
        State::Unplanned(_) | State::Finished(_) => return None,
    };
    let state = match standing {
        Standing::Stale(reason) => action.ended(Status::Stale, reason, now),
        Standing::Tied(reason) if action.state.reason().map(Reason::root) == Some(&reason) => return None,
        Standing::Tied(reason) => {
            State::Tied { reason, read_at: Some(now), due_at: waiting.due_at, doubt: waiting.doubt }
        }
        // The reason goes on naming the first newer event. Otherwise each new event would rewrite all the older actions.
        Standing::Outranked(_) if matches!(waiting.behind, Some(Reason::Outranked { .. })) => return None,
        Standing::Outranked(reason) => State::Pending(Pending { behind: Some(reason), ..waiting }),
        Standing::Leads(_) => {
            let behind = running.map(|running| Reason::ResourceBusy { event: Text::from(&running.origin.event.id) });
            State::Pending(Pending { behind, ..waiting })
        }
    };
    (state != action.state).then_some(state)
}
