//! The checker. It knows what was answered 200 and what each destination has, and nothing of how hooklatch works.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::traffic::{Delivery, Kind, Route};

/// Something that a destination has: an object's ID, and a value.
pub type Arrival = (String, String);

/// For each object that a destination must have once, the values that would be right. There are two where an event
/// was also sent changed, since either version may be the first to be claimed.
type Expected = HashMap<String, HashSet<String>>;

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

/// What each destination should have, by its name.
pub fn expectations(log: &[Delivery]) -> BTreeMap<&'static str, Expected> {
    let (mut newest, mut versions) = (HashMap::<&str, u64>::new(), HashMap::<&str, HashSet<u64>>::new());
    for delivery in log {
        let position = newest.entry(&delivery.object).or_default();
        *position = delivery.position.max(*position);
        versions.entry(&delivery.event).or_default().insert(delivery.value);
    }
    let mut expected = BTreeMap::<_, Expected>::new();
    let mut expect = |name, id: &str, value: String| {
        expected.entry(name).or_default().entry(id.to_owned()).or_default().insert(value);
    };
    for Delivery { event, kind, object, position, value, .. } in log {
        expect("inbox", event, String::new());
        if versions[event.as_str()].len() > 1 {
            expect("quarantine", event, String::new());
        }
        let (destinations, status): (&[_], _) = match kind {
            _ if *position < newest[object.as_str()] => continue,
            Kind::Other => continue,
            Kind::Order | Kind::Invoice(Route::None) => (&["credits"], ""),
            Kind::Invoice(Route::Mail) => (&["credits", "mail"], ""),
            Kind::Invoice(Route::Keyed) => (&["credits", "keyed"], ""),
            Kind::Invoice(Route::Plain) => (&["credits", "plain"], ""),
            Kind::Customer => (&["contacts"], ""),
            Kind::Subscription => (&["access"], "active "),
            Kind::Cancellation => (&["access"], "ended "),
        };
        destinations.iter().for_each(|name| expect(*name, object, format!("{status}{value}")));
    }
    expected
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

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(
        log: &[(Kind, &str, u64)],
        name: &str,
        arrivals: &[(&str, &str)],
        unknown: &[&str],
    ) -> Vec<(Harm, String)> {
        let delivery = |&(kind, object, value): &(Kind, &str, u64)| {
            let (event, object) = (format!("evt_{value}"), object.to_owned());
            Delivery { event, kind, object, position: value, value, generation: 0 }
        };
        let expected = expectations(&Vec::from_iter(log.iter().map(delivery)));
        let arrivals = Vec::from_iter(arrivals.iter().map(|(object, value)| (object.to_string(), value.to_string())));
        judge(&expected[name], &arrivals, &unknown.iter().copied().collect(), &HashSet::from(["dead"]))
            .findings
            .into_iter()
            .collect()
    }

    #[test]
    fn being_unknown_excuses_a_missing_mail_but_not_a_second() {
        let log = [("a", 1), ("b", 2), ("c", 3), ("d", 4)].map(|(id, value)| (Kind::Invoice(Route::Mail), id, value));
        let found = findings(&log, "mail", &[("c", "3"), ("c", "3"), ("d", "4"), ("e", "5")], &["b", "c"]);
        assert_eq!(found, [(Harm::Lost, "a".into()), (Harm::Doubled, "c".into()), (Harm::Wrong, "e".into())]);
    }

    #[test]
    fn what_is_called_dead_must_not_have_arrived() {
        let log = [(Kind::Invoice(Route::Mail), "dead", 1)];
        assert_eq!(findings(&log, "mail", &[("dead", "1")], &[]), [(Harm::Wrong, "dead".into())]);
    }

    #[test]
    fn state_must_be_the_newest_event_not_the_last_delivered() {
        let log = [(Kind::Cancellation, "a", 2), (Kind::Subscription, "a", 1)];
        assert_eq!(findings(&log, "access", &[("a", "ended 2")], &[]), []);
        assert_eq!(findings(&log, "access", &[("a", "active 1")], &[]), [(Harm::Wrong, "a".into())]);
    }
}
