//! The keys that a rule has in every effect.

use std::{collections::HashSet, num::NonZeroU32, sync::Arc, time::Duration};

use config::{Name, Named, Section};
use envelope::KeyBuilder;
use ledger::names::{Entry, Kind};
use machine::Followed;
use providers::Source;
use rules::{Expression, Matcher};

use crate::{Effect, Setup, workflow::Steps};

pub(crate) const ONCE_PER_EXAMPLE: &str = "body.data.object.id";

/// A rule, with `Own` as the effect's own part of it.
pub struct Rule<Own> {
    pub(crate) name: Named,
    pub(crate) version: u32,
    pub(crate) source: Arc<Source>,
    pub(crate) matcher: Matcher,
    pub(crate) once_per: Option<Expression>,
    /// Whether it, or a rule that shares its name, happens once per something other than the event's ID. All of its keys
    /// are then stored alike, so that two events with one key meet in the index even when they are claimed at once.
    pub(crate) has_business_keys: bool,
    pub(crate) order: Order,
    pub(crate) not_before: Option<Expression>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) steps: Steps,
    pub(crate) followed: Followed,
    /// A hash of the rule's text.
    pub(crate) revision: String,
    pub(crate) own: Own,
}

#[derive(Default)]
pub(crate) struct Order {
    pub resource: Option<Expression>,
    pub position: Option<Expression>,
    pub terminal: Option<Matcher>,
    pub restoring: Option<Matcher>,
}

impl<Own> Rule<Own> {
    /// `settings` is the text of whatever `own` was read from, so that a change to it is noticed.
    pub fn built_in(name: &str, source: Arc<Source>, types: &[&str], own: Own, settings: &str) -> Self {
        Self {
            name: Named { name: name.to_owned(), key: name.to_owned() },
            version: 1,
            source,
            matcher: Matcher::of_types(types),
            once_per: None,
            has_business_keys: false,
            order: Order::default(),
            not_before: None,
            max_age: None,
            steps: Steps::default(),
            followed: Followed::default(),
            revision: revision(&format!("{name} {} {settings}", types.join(" "))),
            own,
        }
    }

    pub(crate) fn read<E: Effect<Rule = Own>>(section: &Section, setup: &Setup) -> Option<Self> {
        // An action's key and time are fixed when it is planned, so they cannot depend on what it then waits for.
        let (early, late) = Steps::variables(section);
        let (early, section) = (&section.with_variables(&early), &section.with_variables(&late));
        // Every key is read before any failure returns, so that all faults are listed.
        let name = section.required::<Name>("name", "\"receipt\"");
        let name = section.named(&name.map(|name| name.0).unwrap_or_default(), "was");
        let source = section
            .required::<String>("source", "\"billing\"")
            .and_then(|name| setup.sources.refer_with_facts(section, "source", &name));
        let once_per = match E::NEEDS_ONCE_PER {
            true => Expression::required(early, "once_per", ONCE_PER_EXAMPLE),
            false => Expression::optional(early, "once_per"),
        };
        let types = |key| section.optional::<Vec<String>>(key).map(|types| Matcher::of_types(&types));
        let order = Order {
            resource: Expression::optional(section, "resource"),
            position: Expression::optional(section, "position"),
            terminal: types("terminal_types"),
            restoring: types("restoring_types"),
        };
        if !E::ORDERS
            && !section.has("resource")
            && let Some(key) =
                ["position", "terminal_types", "restoring_types"].into_iter().find(|key| section.has(key))
        {
            section.fault(key, "there is nothing for it to order", "add `resource = \"event.object_id\"`");
        }
        let (matcher, own) = (Matcher::read(section), E::rule(section));
        let steps = Steps::read(early, source.as_ref(), setup, E::GIVES_ANSWERS);
        Some(Self {
            name,
            version: section.optional("version").map_or(1, NonZeroU32::get),
            once_per,
            has_business_keys: false,
            order,
            not_before: Expression::optional(early, "not_before"),
            max_age: section.optional("max_age"),
            revision: revision(&section.canonical()),
            source: source?,
            matcher: matcher?,
            steps: steps?,
            followed: Followed::default(),
            own: own?,
        })
    }

    pub(crate) fn note_business_keys(rules: &mut [Self]) {
        let has_own = |rule: &&Self| rule.once_per.as_ref().is_some_and(|key| key.normalized() != "event.id");
        let names = HashSet::<_>::from_iter(rules.iter().filter(has_own).map(|rule| rule.name.key.clone()));
        rules.iter_mut().for_each(|rule| rule.has_business_keys = names.contains(&rule.name.key));
    }

    /// Its own source, and those that it listens to.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Arc<Source>> {
        [&self.source].into_iter().chain(self.steps.listened().map(|(_, listened)| &listened.source))
    }

    /// Whether `when` can be judged only once the action has waited and fetched.
    pub(crate) fn is_judged_late(&self) -> bool {
        self.steps.late_variables().any(|name| self.matcher.uses(name))
    }

    pub(crate) fn identity(&self) -> machine::Rule {
        machine::Rule { name: self.name.name.clone(), version: self.version, revision: self.revision.clone() }
    }

    pub(crate) fn entry(&self) -> Entry {
        let once_per = self.once_per.as_ref().map_or_else(|| "event.id".to_owned(), Expression::normalized);
        let item_key = self.steps.for_each.iter().map(|(_, key)| format!("{}{}", Entry::EACH, key.normalized()));
        let once_per = item_key.fold(once_per, |once_per, item_key| once_per + &item_key);
        let fact = |glob| (format!("{} {glob}", self.source.scope.source), once_per.clone());
        let (key, name) = (self.name.key.clone(), self.name.name.clone());
        Entry { kind: Kind::Rule, key, name, version: self.version, facts: self.matcher.types().map(fact).collect() }
    }
}

fn revision(text: &str) -> String {
    KeyBuilder::new("revision").part(text).finish().simple().to_string()[..12].to_owned()
}
