//! Compares what a destination has with what it should have. It knows nothing of how hooklatch works.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use comfy_table::{Table, presets::ASCII_MARKDOWN};

/// Something that a destination has: an object's ID, and a value.
pub type Arrival = (String, String);

/// For each object that a destination must have once, the values that would be right. There are two where an event
/// was also sent changed, since either version may be the first to be claimed.
pub type Expected = HashMap<String, HashSet<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    Lost,
    Doubled,
    Wrong,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub expected: usize,
    /// Listed as unknown by hooklatch, and of those, how many did not arrive.
    pub unknown: usize,
    pub unknown_and_absent: usize,
    pub findings: BTreeSet<(Harm, String)>,
}

impl Verdict {
    /// Calling every outcome unknown must not pass, so that may excuse only a tenth, and one round of calls.
    pub fn is_good(&self) -> bool {
        self.findings.is_empty() && self.unknown_and_absent <= self.expected / 10 + 16
    }
}

/// `unknown` are the objects for which hooklatch says that it cannot know. They may be absent, but never doubled.
/// Of the `dead` it says that nothing happened.
pub fn judge(expected: &Expected, arrivals: &[Arrival], unknown: &HashSet<&str>, dead: &HashSet<&str>) -> Verdict {
    let (mut seen, mut findings) = (HashSet::new(), BTreeSet::new());
    for (object, value) in arrivals {
        if !seen.insert(object.as_str()) {
            findings.insert((Harm::Doubled, object.clone()));
        }
        if dead.contains(object.as_str()) || !expected.get(object).is_some_and(|values| values.contains(value)) {
            findings.insert((Harm::Wrong, object.clone()));
        }
    }
    let absent = expected.keys().filter(|object| !seen.contains(object.as_str()));
    let (excused, lost): (Vec<_>, Vec<_>) = absent.partition(|object| unknown.contains(object.as_str()));
    findings.extend(lost.into_iter().map(|object| (Harm::Lost, object.clone())));
    Verdict { expected: expected.len(), unknown: unknown.len(), unknown_and_absent: excused.len(), findings }
}

/// A row for each destination.
pub fn verdict_table(verdicts: &BTreeMap<&str, Verdict>) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header([
        "Destination",
        "Expected",
        "Lost",
        "Doubled",
        "Wrong",
        "Unknown",
        "Of those absent",
        "For example",
    ]);
    for (name, verdict) in verdicts {
        let count = |harm| verdict.findings.iter().filter(|(found, _)| *found == harm).count();
        let [lost, doubled, wrong] = [Harm::Lost, Harm::Doubled, Harm::Wrong].map(count);
        let numbers = [verdict.expected, lost, doubled, wrong, verdict.unknown, verdict.unknown_and_absent];
        let example = verdict.findings.first().map(|(_, object)| object.clone());
        table.add_row([name.to_string()].into_iter().chain(numbers.map(|number| number.to_string())).chain(example));
    }
    table
}
