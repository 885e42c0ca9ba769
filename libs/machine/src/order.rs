//! Which of a resource's actions should run, whatever order their events came in.
//!
//! Each part of a resource is judged alone. An action competes with what was applied to that part, and with the other
//! unfinished actions. Losing to an unfinished action only makes it wait, because that one may yet be dismissed or
//! withdrawn. Losing to what was applied is for good.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeMap, HashMap, HashSet},
};

use envelope::EffectKey;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Action, Guard, Reason, Resource, Status, Text, resource::Applied};

/// Orders events that have one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Created,
    Updated,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Ordinary,
    /// Wins whatever its position, until a newer restoring event.
    Terminal,
    Restoring,
}

/// An action's place in its resource's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub(crate) event_id: String,
    /// The provider's version, or the event's time in nanoseconds.
    pub(crate) number: i64,
    pub(crate) stage: Stage,
    pub(crate) role: Role,
    /// A hash of the state that the action gives each part.
    pub(crate) parts: BTreeMap<String, u64>,
    /// The parts' values, for a destination that must be sent all of them each time.
    pub(crate) values: BTreeMap<String, Value>,
    pub(crate) tiebreak: Tiebreak,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tiebreak {
    None,
    /// Another action with this position has won.
    Lost,
    /// A person released it.
    Chosen,
    /// It has the state that the provider gave when asked.
    Read,
    /// It had that state, but a new plan has put its event's own state back.
    Unread,
}

impl Position {
    pub fn new(
        event_id: &str,
        (number, stage, role): (i64, Stage, Role),
        parts: BTreeMap<String, u64>,
        values: BTreeMap<String, Value>,
    ) -> Self {
        // The ledger cannot store a NUL in text.
        let event_id = event_id.replace('\0', "\u{fffd}");
        Self { event_id, number, stage, role, parts, values, tiebreak: Tiebreak::None }
    }

    pub(crate) fn is_level_with(&self, other: &Self) -> bool {
        (self.number, self.stage) == (other.number, other.stage)
            && self.parts.keys().any(|part| other.parts.contains_key(part))
    }

    pub(crate) fn is_terminal(&self) -> bool {
        self.role == Role::Terminal
    }

    fn has_won(&self) -> bool {
        matches!(self.tiebreak, Tiebreak::Chosen | Tiebreak::Read)
    }

    fn rank(&self, restored: Option<i64>) -> Rank {
        Rank::new(self.is_terminal(), self.number, self.stage, restored)
    }
}

/// The greater of two ranks is the state that a part should end at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(Class, i64, Stage);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// Terminal, but a newer event has restored the resource.
    Undone,
    Ordinary,
    Terminal,
}

impl Rank {
    fn new(is_terminal: bool, position: i64, stage: Stage, restored: Option<i64>) -> Self {
        let class = match (is_terminal, restored > Some(position)) {
            (false, _) => Class::Ordinary,
            (true, false) => Class::Terminal,
            (true, true) => Class::Undone,
        };
        Self(class, position, stage)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Standing {
    /// It is to write these parts.
    Leads(Vec<String>),
    Outranked(Reason),
    Tied(Reason),
    Stale(Reason),
}

/// How an action compares with what was applied to one part.
enum Match {
    Wins,
    Ties(Reason),
    Loses(Reason),
}

type Entrant<'a> = (&'a Action, &'a Position);

/// A resource with its unfinished actions.
pub(crate) struct Contest<'a> {
    resource: &'a Resource,
    parts: HashMap<&'a str, Part<'a>>,
}

#[derive(Default)]
struct Part<'a> {
    /// The highest position of a restoring event, applied or wanted.
    restored: Option<i64>,
    /// The strongest action that has not lost to what was applied, and the strongest such action that is in doubt.
    best: Option<Entrant<'a>>,
    best_in_doubt: Option<Entrant<'a>>,
}

impl<'a> Contest<'a> {
    pub fn new(resource: &'a Resource, unfinished: impl Iterator<Item = &'a Action> + Clone) -> Self {
        let entries = unfinished.filter_map(|action| Some((action, action.position()?)));
        let entries = entries.flat_map(|entrant| entrant.1.parts.keys().map(move |name| (name.as_str(), entrant)));
        let mut parts = HashMap::<_, Part>::new();
        for (name, (_, position)) in entries.clone() {
            let applied = resource.applied.get(name).and_then(|applied| applied.restored);
            let part = parts.entry(name).or_default();
            part.restored =
                part.restored.max(applied).max((position.role == Role::Restoring).then_some(position.number));
        }
        for (name, entrant) in entries {
            let part = parts.entry(name).or_default();
            let restored = part.restored;
            if matches!(play(resource.applied.get(name), entrant, name, restored), Match::Loses(_)) {
                continue;
            }
            let in_doubt = entrant.0.is_in_doubt().then_some(&mut part.best_in_doubt);
            for best in [&mut part.best].into_iter().chain(in_doubt) {
                if best.is_none_or(|best| strength(entrant, restored) > strength(best, restored)) {
                    *best = Some(entrant);
                }
            }
        }
        Self { resource, parts }
    }

    pub fn restored(&self, part: &str) -> Option<i64> {
        self.parts.get(part)?.restored
    }

    /// The parts on which the action has not lost to what was applied.
    pub fn open_parts(&self, action: &Action) -> Vec<String> {
        let Some(position) = action.position() else { return Vec::new() };
        let is_open = |name: &&String| {
            let result = play(self.resource.applied.get(*name), (action, position), name, self.restored(name));
            !matches!(result, Match::Loses(_))
        };
        position.parts.keys().filter(is_open).cloned().collect()
    }

    /// The newest value of each part that keeps one, once `action` has written `parts`.
    pub fn values(&self, action: &Action, parts: &[String]) -> BTreeMap<String, Value> {
        let applied = self.resource.applied.iter().filter_map(|(name, applied)| Some((name, applied.value.first()?)));
        // A write in doubt may be at the destination, and must not be undone by a write of other parts.
        let in_doubt = self.parts.iter().filter_map(|(name, part)| part.best_in_doubt?.1.values.get_key_value(*name));
        let own = parts.iter().filter_map(|name| action.position()?.values.get_key_value(name));
        applied.chain(in_doubt).chain(own).map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Whether the rival is only waiting for the action, directly or through others. A terminal state that is undone in some
    /// parts and not in others is both newer and older, and such actions must not wait for one another in a circle.
    fn blocks(&self, action: &Action, rival: Entrant<'a>) -> bool {
        let (mut next, mut seen) = (vec![rival], HashSet::new());
        while let Some((waiting, position)) = next.pop() {
            if waiting.key() == action.key() {
                return true;
            }
            if waiting.status() != Status::Pending || !seen.insert(waiting.key()) {
                continue;
            }
            let parts = position.parts.keys().map(|name| &self.parts[&**name]);
            let leads = parts.clone().any(|part| part.best.is_some_and(|best| best.0.key() == waiting.key()));
            for part in parts {
                let ahead = part.best_in_doubt.into_iter().chain(part.best.filter(|_| !leads));
                let own = strength((waiting, position), part.restored);
                next.extend(ahead.filter(|other| strength(*other, part.restored) > own));
            }
        }
        false
    }

    pub fn standing(&self, action: &Action) -> Standing {
        let Some(position) = action.position() else { return Standing::Leads(Vec::new()) };
        if Guard::Position.is_off() {
            return Standing::Leads(position.parts.keys().cloned().collect());
        }
        let (mut writes, mut is_needed, mut outranked, mut stale) = (Vec::new(), false, None, None);
        for name in position.parts.keys() {
            let (applied, part, entrant) = (self.resource.applied.get(name), &self.parts[&**name], (action, position));
            let is_stronger = |rival: &Entrant| strength(*rival, part.restored) > strength(entrant, part.restored);
            match (play(applied, entrant, name, part.restored), part.best.filter(is_stronger)) {
                (Match::Loses(reason), _) => {
                    // A terminal state that only an unfinished restoring event has undone could still be wanted.
                    let for_good = play(applied, entrant, name, applied.and_then(|applied| applied.restored));
                    match part.best.filter(|_| !matches!(for_good, Match::Loses(_))) {
                        Some(rival) => outranked = Some(rival),
                        None => stale = Some(reason),
                    }
                }
                (result, Some(rival)) => {
                    if let Some(reason) = tie(entrant, rival, name, part.restored) {
                        return Standing::Tied(reason);
                    }
                    // The newer state may be at the destination already, so nothing older may follow it.
                    if let Some(rival) =
                        part.best_in_doubt.filter(is_stronger).filter(|rival| !self.blocks(action, *rival))
                    {
                        return Standing::Outranked(Reason::Outranked { event: Text::from(&rival.1.event_id) });
                    }
                    // If it runs for another part, it writes this one too: the rival may never be applied.
                    writes.extend(matches!(result, Match::Wins).then(|| name.clone()));
                    outranked = Some(rival);
                }
                (Match::Ties(reason), None) => return Standing::Tied(reason),
                (Match::Wins, None) => {
                    writes.push(name.clone());
                    is_needed = true;
                }
            }
        }
        match (outranked, stale) {
            (Some((_, rival)), _) if !is_needed => {
                Standing::Outranked(Reason::Outranked { event: Text::from(&rival.event_id) })
            }
            (_, Some(reason)) if !is_needed => Standing::Stale(reason),
            _ => Standing::Leads(writes),
        }
    }
}

/// Orders the unfinished actions of one part. Of those that are level, the one that came first is the strongest.
fn strength((action, position): Entrant, restored: Option<i64>) -> (Rank, bool, u32, Reverse<(Timestamp, EffectKey)>) {
    let won = !matches!(position.tiebreak, Tiebreak::None | Tiebreak::Lost);
    (position.rank(restored), won, action.origin.rule.version, Reverse((action.origin.created_at, action.key())))
}

/// Why it cannot be told whether an action's state for `part` is later than that of a stronger unfinished one.
fn tie((action, own): Entrant, (rival, theirs): Entrant, part: &str, restored: Option<i64>) -> Option<Reason> {
    let is_level = !own.is_terminal() && own.rank(restored) == theirs.rank(restored);
    let is_older_plan = own.event_id == theirs.event_id
        && action.origin.rule.name == rival.origin.rule.name
        && action.origin.rule.version < rival.origin.rule.version;
    let is_decided = is_older_plan || (own.tiebreak == Tiebreak::Lost && theirs.tiebreak != Tiebreak::Lost);
    (is_level && !is_decided && own.parts.get(part) != theirs.parts.get(part)).then(|| tied_with(own, &theirs.event_id))
}

fn tied_with(position: &Position, event_id: &str) -> Reason {
    if position.event_id == event_id { Reason::SharedResource } else { Reason::Tie { event: event_id.into() } }
}

fn play(applied: Option<&Applied>, (action, position): Entrant, part: &str, restored: Option<i64>) -> Match {
    let unless_unread =
        |was_read: bool| match position.tiebreak == Tiebreak::Unread || (was_read && !position.has_won()) {
            true => Match::Ties(Reason::ReadAgain),
            false => Match::Wins,
        };
    let unless_tied = |reason| if position.has_won() { Match::Wins } else { Match::Ties(reason) };
    let Some(applied) = applied else { return unless_unread(false) };
    let event = || Text::from(&applied.event_id);

    let (own, theirs) =
        (position.rank(restored), Rank::new(applied.terminal, applied.position, applied.stage, restored));
    let rule = &action.origin.rule;
    let is_new_version =
        applied.rule.as_ref().is_some_and(|(name, version)| *name == rule.name && *version < rule.version)
            && own == theirs
            && !Guard::Withdrawal.is_off();
    // A redo, a second write, or the same event under a higher version of its rule.
    if applied.event_id == position.event_id && (applied.action == action.key() || is_new_version) {
        return unless_unread(applied.is_read);
    }
    let undoes_doubt =
        position.role == Role::Restoring && applied.perhaps_terminated.is_some_and(|at| at < position.number);
    match (own.0, theirs.0) {
        // No version number is as large as a time in nanoseconds, so it would lose to that for ever.
        (Class::Ordinary, Class::Ordinary) if applied.position > 10_i64.pow(17) && position.number < 10_i64.pow(15) => {
            return unless_tied(Reason::PositionChanged { event: event() });
        }
        (Class::Ordinary, Class::Undone) if Some(position.number) < applied.overruled => {
            return unless_tied(Reason::NewerSetAside { event: event() });
        }
        (_, Class::Ordinary) if undoes_doubt && position.number < applied.position => {
            return unless_tied(Reason::NewerSetAside { event: event() });
        }
        _ => {}
    }
    match own.cmp(&theirs) {
        Ordering::Greater => unless_unread(false),
        Ordering::Equal if applied.is_bound || undoes_doubt => unless_unread(false),
        _ if applied.terminal => Match::Loses(Reason::Terminated { event: event() }),
        Ordering::Less => Match::Loses(Reason::Superseded { event: event() }),
        Ordering::Equal if position.tiebreak == Tiebreak::Unread => Match::Ties(Reason::ReadAgain),
        Ordering::Equal if position.parts.get(part) == Some(&applied.state) => {
            Match::Loses(Reason::SameState { event: event() })
        }
        Ordering::Equal if position.tiebreak == Tiebreak::Lost => Match::Loses(Reason::LostTie { event: event() }),
        Ordering::Equal => unless_tied(tied_with(position, &applied.event_id)),
    }
}
