//! Which action a resource should end at, whatever order they come in.
//!
//! A resource has parts: a CRM record's fields, or one unnamed part for the whole. Each part has a head, the best
//! claim seen so far. An action runs for the parts that it heads, and is stale if it heads none.

use std::collections::BTreeMap;

use envelope::Key;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Orders events that have one position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Created,
    Updated,
    Deleted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Ordinary,
    /// Wins whatever its position, until a newer restoring event.
    Terminal,
    Restoring,
}

/// An action's place in its resource's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub event_id: String,
    pub position: i64,
    pub stage: Stage,
    pub role: Role,
    /// A hash of the state that the action gives each part.
    pub parts: BTreeMap<String, u64>,
    /// The parts' values, for a destination that must be sent all of them each time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, Value>,
    /// It was read from the provider or chosen by a person, so it is never tied again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_settled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heads {
    #[serde(default)]
    parts: BTreeMap<String, Head>,
    /// Counts settled ties, so that settling one always changes the heads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    settled: Option<u32>,
    /// Until when a write that gave no answer might still land.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsure_until: Option<Timestamp>,
    /// Whose write that is, where the resource's other actions must wait for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsure_of: Option<Key>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Head {
    action: Key,
    event_id: String,
    position: i64,
    stage: Stage,
    state: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    value: Vec<Value>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    terminal: bool,
    /// The highest position of a restoring event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restored: Option<i64>,
    /// The highest position among the claims that lost to a terminal one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    overruled: Option<i64>,
    /// Its action won a tie with what the provider said, which may not be its event's own state.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_read: bool,
}

/// What an action is to write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lead {
    pub parts: Vec<String>,
    /// The newest value of every part that keeps one.
    pub values: BTreeMap<String, Value>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Standing {
    Leads(Lead),
    Stale(String),
    /// Nothing in the events says which state is the later.
    Tied(String),
}

impl Heads {
    /// Takes a new action's claim into account.
    pub fn advance(&mut self, action: Key, claim: &Claim) {
        for part in claim.parts.keys() {
            let head = self.parts.entry(part.clone()).or_insert_with(|| Head::new(action, claim, part));
            // A replay has planned this very action again, or another event has taken over its key. An older one might
            // undo a state that came between the two, so it needs settling.
            if head.action == action
                && (head.event_id == claim.event_id || claim.rank() >= head.rank() || claim.is_settled)
            {
                let Head { restored, overruled, is_read, .. } = *head;
                let is_read = is_read && head.event_id == claim.event_id;
                *head = Head { restored, overruled, is_read, ..Head::new(action, claim, part) };
            }
            if claim.role == Role::Restoring {
                head.restored = head.restored.max(Some(claim.position));
            }
            if head.yields_to(claim) {
                let displaced = (claim.role == Role::Terminal && !head.terminal).then_some(head.position);
                let overruled = head.overruled.max(displaced);
                *head = Head { restored: head.restored, overruled, ..Head::new(action, claim, part) };
            } else if head.terminal && claim.role != Role::Terminal {
                head.overruled = head.overruled.max(Some(claim.position));
            }
        }
    }

    /// Makes a claim win its ties. It does not win against a newer one.
    pub(super) fn settle(&mut self, action: Key, claim: &Claim) {
        self.settled = Some(self.settled.unwrap_or_default() + 1);
        self.advance(action, claim);
        let is_tied =
            |part: &String, head: &Head| claim.parts.get(part).is_some_and(|state| head.tie(claim, *state).is_some());
        let wins = self.parts.iter().any(|(part, head)| is_tied(part, head));
        for (part, head) in &mut self.parts {
            // The winner also takes the parts on which both agree, as the loser may never write them.
            let is_level = claim.parts.contains_key(part) && !head.terminal && head.rank() == claim.rank();
            if is_tied(part, head) || (wins && is_level) {
                let position = head.overruled.filter(|_| head.terminal).unwrap_or(claim.position);
                *head = Head { position, restored: head.restored, ..Head::new(action, claim, part) };
            }
        }
    }

    /// Notes that the action leads with what was read from the provider.
    pub fn mark_read(&mut self, action: Key) {
        self.parts.values_mut().filter(|head| head.action == action).for_each(|head| head.is_read = true);
    }

    pub(crate) fn forget_values(&mut self) {
        self.parts.values_mut().for_each(|head| head.value.clear());
    }

    pub fn standing(&self, action: Key, claim: &Claim) -> Standing {
        let (mut leads, mut stale) = (Vec::new(), String::new());
        for (part, state) in &claim.parts {
            let is_own = |head: &Head| head.action == action && head.event_id == claim.event_id;
            if !claim.is_settled && self.parts.get(part).is_some_and(|head| is_own(head) && head.is_read) {
                return Standing::Tied("it won a tie with the provider's state, and has been planned again".into());
            }
            let Some(head) = self.parts.get(part).filter(|head| !is_own(head)) else {
                leads.push(part.clone());
                continue;
            };
            if let Some(reason) = head.tie(claim, *state).filter(|_| !claim.is_settled) {
                return Standing::Tied(reason);
            }
            let other = &head.event_id;
            if head.action == action {
                return Standing::Tied(format!("it has the key of a withdrawn action of the newer event {other}"));
            }
            stale = match head.terminal {
                true => format!("the event {other} brought a terminal state"),
                _ if head.rank() == claim.rank() && head.state == *state => {
                    format!("the event {other} brought the same state")
                }
                _ => format!("the event {other} is newer"),
            };
        }
        let values = self.parts.iter().filter_map(|(part, head)| Some((part.clone(), head.value.first()?.clone())));
        if leads.is_empty() {
            Standing::Stale(stale)
        } else {
            Standing::Leads(Lead { parts: leads, values: values.collect() })
        }
    }
}

impl Claim {
    fn rank(&self) -> (i64, Stage) {
        (self.position, self.stage)
    }
}

impl Head {
    fn new(action: Key, claim: &Claim, part: &str) -> Self {
        let Claim { position, stage, role, .. } = *claim;
        let (event_id, state) = (claim.event_id.clone(), claim.parts[part]);
        // A list of one, since a null in an `Option` would be read back as none.
        let value = Vec::from_iter(claim.values.get(part).cloned());
        Self {
            action,
            event_id,
            position,
            stage,
            state,
            value,
            terminal: role == Role::Terminal,
            restored: None,
            overruled: None,
            is_read: false,
        }
    }

    fn rank(&self) -> (i64, Stage) {
        (self.position, self.stage)
    }

    /// Why it cannot be told whether this or the claim is the later.
    fn tie(&self, claim: &Claim, state: u64) -> Option<String> {
        let other = &self.event_id;
        if self.terminal {
            let undoes = claim.role == Role::Restoring && claim.position > self.position;
            return undoes
                .then(|| format!("it undoes the event {other}, but a newer event was set aside before it came"));
        }
        // No version number is as large as a time in nanoseconds, so it would lose to that for ever.
        if claim.role != Role::Terminal && self.position > 10_i64.pow(17) && claim.position < 10_i64.pow(15) {
            return Some(format!(
                "its position is a number, but that of the event {other} is a time; was `position` changed?"
            ));
        }
        let is_level = claim.role != Role::Terminal && self.rank() == claim.rank();
        (is_level && self.state != state).then(|| match *other == claim.event_id {
            true => "another rule has the same `resource` for this event; give each its own, such as ['search', event.object_id]".into(),
            false => format!("the event {other} has the same position and another state"),
        })
    }

    fn yields_to(&self, claim: &Claim) -> bool {
        let is_undone = |position| self.restored > Some(position);
        match (self.terminal, claim.role == Role::Terminal) {
            (_, true) if is_undone(claim.position) => false,
            (false, true) => true,
            (true, false) => is_undone(self.position) && Some(claim.position) >= self.overruled,
            _ => claim.rank() > self.rank(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{Role::*, Stage::*, *};

    fn claim(position: i64, stage: Stage, role: Role, parts: &[(&str, u64)]) -> Claim {
        let parts = parts.iter().map(|(part, state)| (part.to_string(), *state)).collect();
        Claim {
            event_id: format!("evt_{position}"),
            position,
            stage,
            role,
            parts,
            values: BTreeMap::new(),
            is_settled: false,
        }
    }

    fn whole(position: i64, role: Role) -> Claim {
        claim(position, Updated, role, &[("", position as u64)])
    }

    /// The standing of each claim once all have come, in this order.
    fn standings(claims: &[Claim]) -> Vec<Standing> {
        let (mut heads, keyed) = (Heads::default(), (0..).map(Key::from_u128).zip(claims));
        keyed.clone().for_each(|(key, claim)| heads.advance(key, claim));
        keyed.map(|(key, claim)| heads.standing(key, claim)).collect()
    }

    fn leader(claims: &[Claim]) -> i64 {
        claims[standings(claims).iter().position(|standing| matches!(standing, Standing::Leads(_))).unwrap()].position
    }

    #[test]
    fn lifecycle_settles_a_tie_and_otherwise_it_is_held() {
        let (created, updated) = (claim(1, Created, Ordinary, &[("", 1)]), claim(1, Updated, Ordinary, &[("", 2)]));
        assert!(matches!(standings(&[updated.clone(), created])[..], [Standing::Leads(_), Standing::Stale(_)]));
        assert!(matches!(standings(&[updated.clone(), updated.clone()])[1], Standing::Stale(_)));

        let rival = claim(1, Updated, Ordinary, &[("", 3)]);
        assert!(matches!(standings(&[updated.clone(), rival.clone()])[1], Standing::Tied(_)));
        assert!(matches!(standings(&[updated, rival, whole(2, Ordinary)])[1], Standing::Stale(_)));
    }

    #[test]
    fn an_older_event_still_writes_the_parts_that_a_newer_one_left_alone() {
        let newer = claim(2, Updated, Ordinary, &[("email", 1)]);
        let older = claim(1, Updated, Ordinary, &[("email", 2), ("name", 3)]);
        assert_eq!(
            standings(&[newer, older])[1],
            Standing::Leads(Lead { parts: vec!["name".into()], ..Lead::default() })
        );
    }

    #[test]
    fn the_winner_of_a_tie_also_writes_the_parts_on_which_both_agree() {
        let [loser, winner] = [1, 2].map(|email| claim(1, Updated, Ordinary, &[("email", email), ("name", 3)]));
        let mut heads = Heads::default();
        heads.advance(Key::nil(), &loser);
        heads.settle(Key::max(), &winner);
        let both = Lead { parts: vec!["email".into(), "name".into()], ..Lead::default() };
        assert_eq!(heads.standing(Key::max(), &winner), Standing::Leads(both));
    }

    #[test]
    fn an_older_event_that_takes_over_a_key_is_held_until_it_is_settled() {
        let mut heads = Heads::default();
        [10, 3].into_iter().for_each(|position| heads.advance(Key::max(), &whole(position, Ordinary)));
        assert!(matches!(heads.standing(Key::max(), &whole(3, Ordinary)), Standing::Tied(_)));

        let released = Claim { is_settled: true, ..whole(3, Ordinary) };
        heads.settle(Key::max(), &released);
        assert!(matches!(heads.standing(Key::max(), &released), Standing::Leads(_)));
    }

    #[test]
    fn only_a_newer_restoring_event_undoes_a_terminal_state() {
        assert_eq!(leader(&[whole(5, Terminal), whole(9, Ordinary), whole(3, Restoring)]), 5);
        assert_eq!(leader(&[whole(5, Terminal), whole(7, Restoring), whole(9, Ordinary)]), 9);
        assert_eq!(leader(&[whole(7, Restoring), whole(5, Terminal)]), 7);

        let late = [whole(5, Terminal), whole(9, Ordinary), whole(7, Restoring)];
        assert!(matches!(standings(&late)[2], Standing::Tied(_)));
        assert_eq!(leader(&[&late[..], &[whole(10, Ordinary)]].concat()), 10);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn every_order_ends_at_the_same_event_or_says_that_it_cannot_tell(
            claims in prop::collection::vec(prop::sample::select(&[Ordinary, Ordinary, Terminal, Restoring]), 1..7)
                .prop_map(|roles| (0..).zip(roles).map(|(position, role)| whole(position, role)).collect::<Vec<_>>())
                .prop_shuffle()
        ) {
            let last = |wanted: &[Role]| claims.iter().filter(|claim| wanted.contains(&claim.role)).map(|claim| claim.position).max();
            let expected = if last(&[Terminal]) > last(&[Restoring]) { last(&[Terminal]) } else { last(&[Ordinary, Restoring]) };
            let is_held = standings(&claims).iter().any(|standing| matches!(standing, Standing::Tied(_)));
            prop_assert!(Some(leader(&claims)) == expected || (is_held && last(&[Restoring]) > last(&[Terminal])));
        }
    }
}
