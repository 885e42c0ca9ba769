//! The checker. It knows what was answered 200 and what each destination has, and nothing of how hooklatch works.

use std::collections::{BTreeMap, HashMap, HashSet};

use hooklatch_proof::Expected;

use crate::{
    faults::Interventions,
    traffic::{Delivery, Kind, Route},
};

/// What each destination should have, by its name.
pub fn expectations(log: &[Delivery], operator: &Interventions) -> BTreeMap<&'static str, Expected> {
    let (mut newest, mut versions) = (HashMap::<&str, u64>::new(), HashMap::<&str, HashSet<u64>>::new());
    for delivery in log {
        let position = newest.entry(&delivery.object).or_default();
        *position = delivery.position.max(*position);
        versions.entry(&delivery.event).or_default().insert(delivery.value);
    }
    let mut expected = BTreeMap::<_, Expected>::new();
    let mut expect = |name, id: &str, value: String| {
        if !operator.dismissed.get(name).is_some_and(|dismissed| dismissed.contains(id)) {
            expected.entry(name).or_default().entry(id.to_owned()).or_default().insert(value);
        }
    };
    let kept = log.iter().filter(|delivery| !operator.erased.contains(&delivery.object));
    for Delivery { event, kind, route, object, position, value, .. } in kept {
        expect("inbox", event, String::new());
        if versions[event.as_str()].len() > 1 {
            expect("quarantine", event, String::new());
        }
        let (transactional, status) = match kind {
            Kind::Failure => {
                let is_voided = *position < newest[object.as_str()];
                let steps = &["credits", "contacts", "keyed"][..if is_voided { 2 } else { 3 }];
                steps.iter().for_each(|step| expect(step, object, value.to_string()));
                continue;
            }
            _ if *position < newest[object.as_str()] => continue,
            Kind::Other | Kind::Void => continue,
            Kind::Order | Kind::Invoice => ("credits", ""),
            Kind::Customer => ("contacts", ""),
            Kind::Subscription => ("access", "active "),
            Kind::Cancellation => ("access", "ended "),
        };
        let remote = match route {
            Route::None => {
                expect(transactional, object, format!("{status}{value}"));
                continue;
            }
            Route::Imported => continue,
            Route::Mail => "mail",
            Route::Keyed => "keyed",
            Route::Plain => "plain",
            Route::Ordered => "ordered",
            Route::HubSpot => "hubspot",
            Route::Salesforce => "salesforce",
        };
        expect(remote, object, value.to_string());
    }
    expected
}

#[cfg(test)]
mod tests {
    use hooklatch_proof::{Harm, judge};

    use super::*;

    fn findings(
        log: &[(Kind, &str, u64)],
        name: &str,
        arrivals: &[(&str, &str)],
        unknown: &[&str],
    ) -> Vec<(Harm, String)> {
        let delivery = |&(kind, object, value): &(Kind, &str, u64)| {
            let (event, object) = (format!("evt_{value}"), object.to_owned());
            let route = if name == "mail" { Route::Mail } else { Route::None };
            Delivery { event, kind, route, object, position: value, value, generation: 0 }
        };
        let operator = Interventions {
            dismissed: [("mail", ["dismissed".into()].into())].into(),
            erased: ["erased".into()].into(),
        };
        let expected = expectations(&Vec::from_iter(log.iter().map(delivery)), &operator);
        let arrivals = Vec::from_iter(arrivals.iter().map(|(object, value)| (object.to_string(), value.to_string())));
        judge(&expected[name], &arrivals, &unknown.iter().copied().collect(), &HashSet::from(["dead"]))
            .findings
            .into_iter()
            .collect()
    }

    #[test]
    fn being_unknown_excuses_a_missing_mail_but_not_a_second() {
        let log = [("a", 1), ("b", 2), ("c", 3), ("d", 4)].map(|(id, value)| (Kind::Invoice, id, value));
        let found = findings(&log, "mail", &[("c", "3"), ("c", "3"), ("d", "4"), ("e", "5")], &["b", "c"]);
        assert_eq!(found, [(Harm::Lost, "a".into()), (Harm::Doubled, "c".into()), (Harm::Wrong, "e".into())]);
    }

    #[test]
    fn what_is_called_dead_must_not_have_arrived() {
        let log = [(Kind::Invoice, "dead", 1)];
        assert_eq!(findings(&log, "mail", &[("dead", "1")], &[]), [(Harm::Wrong, "dead".into())]);
    }

    #[test]
    fn what_was_dismissed_or_erased_must_not_be_there() {
        let log = [(Kind::Invoice, "a", 1), (Kind::Invoice, "dismissed", 2), (Kind::Invoice, "erased", 3)];
        assert_eq!(findings(&log, "mail", &[("a", "1")], &[]), []);
        let found = findings(&log, "mail", &[("a", "1"), ("dismissed", "2"), ("erased", "3")], &[]);
        assert_eq!(found, [(Harm::Wrong, "dismissed".into()), (Harm::Wrong, "erased".into())]);
    }

    #[test]
    fn state_must_be_the_newest_event_not_the_last_delivered() {
        let log = [(Kind::Cancellation, "a", 2), (Kind::Subscription, "a", 1)];
        assert_eq!(findings(&log, "access", &[("a", "ended 2")], &[]), []);
        assert_eq!(findings(&log, "access", &[("a", "active 1")], &[]), [(Harm::Wrong, "a".into())]);
    }
}
