//! The names and expressions that go into keys. Changing one by accident would run past work again, so `migrate`
//! compares them with those on record, and refuses until the file says what is meant.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Environment,
    Source,
    Effect,
    Rule,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    /// The name in keys.
    pub key: String,
    /// The name in the file.
    pub name: String,
    pub version: u32,
    /// What else its keys depend on, such as a source's `tenant`. A rule has its `once_per` for each event type.
    pub facts: BTreeMap<String, String>,
}

impl Entry {
    /// In a rule's facts, it stands between `once_per` and `item_key`.
    pub const EACH: &str = " and each ";
}

/// A configuration's names, and those that it lists as retired.
#[derive(Clone, Default)]
pub struct Names {
    pub entries: Vec<Entry>,
    pub retired: Vec<(Kind, String)>,
}

impl Names {
    /// Why these names must not follow `history`, the entries of each earlier migration, oldest first.
    pub fn refusals(&self, history: &[&[Entry]]) -> Vec<String> {
        // Going back to a configuration that was in force is a rollback, and its keys are those that it had.
        if history.iter().any(|entries| *entries == self.entries) {
            return Vec::new();
        }
        let gone = history.last().into_iter().copied().flatten().filter_map(|old| self.gone(old));
        // Against every migration, or a change made in two steps would pass.
        let changed = history.iter().copied().flatten().filter_map(|old| self.changed(old));
        let mut refusals: Vec<_> = gone.chain(changed).collect();
        refusals.sort();
        refusals.dedup();
        refusals
    }

    fn gone(&self, old: &Entry) -> Option<String> {
        let Entry { kind, key, name, .. } = old;
        let is_present = self.entries.iter().any(|new| (&new.kind, &new.key) == (kind, key));
        let is_retired =
            self.retired.iter().any(|(retired, listed)| retired == kind && (listed == key || listed == name));
        let word = kind.word();
        (!is_present && !is_retired).then(|| match kind {
            Kind::Environment => format!(
                "this ledger belongs to the environment \"{name}\". If it was renamed, add `environment_was = \"{key}\"`. \
                 For another environment, use another database or `database.prefix`."
            ),
            _ => format!(
                "the {word} \"{name}\" is gone. If it was renamed, add `was = \"{key}\"` to it, which keeps its keys. \
                 If it was removed, add `retired_{word}s = [\"{name}\"]`{}.",
                if *kind == Kind::Rule { " to its effect" } else { " at the top of the file" }
            ),
        })
    }

    fn changed(&self, old: &Entry) -> Option<String> {
        let new =
            self.entries.iter().find(|new| (new.kind, &new.key, new.version) == (old.kind, &old.key, old.version))?;
        let differs = |(fact, before): &(&String, &String)| new.facts.get(*fact).is_some_and(|after| after != *before);
        // A rule's types may change along with its expression, which leaves no fact to compare directly.
        let is_absent = |entry: &Entry, value: &String| !entry.facts.values().any(|other| other == value);
        let replaced = |(_, before): &(&String, &String)| {
            old.kind == Kind::Rule && is_absent(new, before) && new.facts.values().any(|after| is_absent(old, after))
        };
        let (fact, before) = old.facts.iter().find(differs).or_else(|| old.facts.iter().find(replaced))?;

        let (word, name) = (old.kind.word(), &new.name);
        Some(match (old.kind, fact.as_str()) {
            (Kind::Rule, _) => format!(
                "the rule \"{name}\" has another `once_per` than before ({before}), so what it has done could be done \
                 again. Change it back, or add `version = {}` to start afresh.",
                old.version + 1
            ),
            (_, "tenant") => format!(
                "the source \"{name}\" had the tenant \"{before}\". To keep its keys, add `tenant_was = \"{before}\"`. \
                 To start afresh, give the source a new name and retire this one."
            ),
            _ => format!(
                "the {word} \"{name}\" has another `{fact}` than before ({before}). Change it back, or give the {word} \
                 a new name and retire this one."
            ),
        })
    }
}

impl Kind {
    fn word(self) -> &'static str {
        match self {
            Self::Environment => "environment",
            Self::Source => "source",
            Self::Effect => "effect",
            Self::Rule => "rule",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(name: &str, key: &str, version: u32, facts: &[(&str, &str)]) -> Entry {
        let facts = facts.iter().map(|(fact, value)| (fact.to_string(), value.to_string())).collect();
        Entry { kind: Kind::Rule, key: key.into(), name: name.into(), version, facts }
    }

    fn refusals(history: &[&[Entry]], entry: Entry) -> String {
        Names { entries: vec![entry], retired: Vec::new() }.refusals(history).join("\n")
    }

    #[test]
    fn a_second_rename_needs_the_first_name() {
        let history: &[&[Entry]] = &[&[rule("a", "a", 1, &[])], &[rule("b", "a", 1, &[])]];
        assert!(refusals(history, rule("c", "b", 1, &[])).contains("`was = \"a\"`"));
        assert_eq!(refusals(history, rule("c", "a", 1, &[])), "");
    }

    #[test]
    fn another_once_per_needs_a_new_version() {
        let history: &[&[Entry]] = &[&[rule("a", "a", 1, &[("paid", "x")])]];
        assert!(refusals(history, rule("a", "a", 1, &[("paid", "y")])).contains("version = 2"));
        assert!(refusals(history, rule("a", "a", 1, &[("settled", "y")])).contains("version = 2"));
        assert_eq!(refusals(history, rule("a", "a", 2, &[("paid", "y")])), "");
        assert_eq!(refusals(history, rule("a", "a", 1, &[("paid", "x"), ("settled", "y")])), "");
        assert_eq!(refusals(history, rule("a", "a", 1, &[("settled", "x")])), "");
    }

    #[test]
    fn a_change_in_two_steps_is_seen_and_a_rollback_passes() {
        let (first, second) = (rule("a", "a", 1, &[("paid", "x")]), rule("b", "b", 1, &[]));
        let history: &[&[Entry]] = &[std::slice::from_ref(&first), &[second]];
        assert!(refusals(history, rule("a", "a", 1, &[("paid", "y")])).contains("once_per"));
        assert_eq!(refusals(history, first.clone()), "");
    }
}
