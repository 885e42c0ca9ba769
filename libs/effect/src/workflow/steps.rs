//! The keys of a rule that make it a step of a workflow.

use std::{sync::Arc, time::Duration};

use config::Section;
use providers::Source;
use rules::{Context, Escape, Expression, Matcher, Template};
use serde_json::{Map, Value, json};

use super::Sharing;
use crate::{Setup, rule::ONCE_PER_EXAMPLE};

/// The variable of `for_each`.
pub(crate) const ITEM: &str = "item";

const USUAL_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(crate) struct Steps {
    /// The list, and the key of each of its items.
    pub for_each: Option<(Expression, Expression)>,
    pub delay: Option<Duration>,
    pub waits: Vec<Wait>,
    pub cancels: Vec<Listened>,
    /// In the order of the file. Each can use the answers to those before it.
    pub fetches: Vec<Fetch>,
    pub results: Option<Arc<Results>>,
}

/// Events that give a signal.
pub(crate) struct Listened {
    pub source: Arc<Source>,
    pub matcher: Matcher,
    /// Of such an event.
    pub key: Expression,
    pub sharing: Sharing,
}

pub(crate) struct Wait {
    pub name: String,
    /// Of the rule's own event.
    pub key: Expression,
    pub time: Duration,
    pub theirs: Listened,
}

pub(crate) struct Fetch {
    pub name: String,
    pub source: Arc<Source>,
    pub path: Template,
}

/// A rule's `result.*`.
pub(crate) struct Results(Vec<(String, Expression)>);

impl Results {
    /// A value that the answer lacks is null: the action has happened, whatever its answer looks like.
    pub fn of(&self, response: &Value) -> Map<String, Value> {
        let context = Context::of_values(&json!({ "response": response }));
        let value = |expression: &Expression| expression.json(&context).ok().flatten().unwrap_or_default();
        self.0.iter().map(|(name, expression)| (name.clone(), value(expression))).collect()
    }
}

impl Steps {
    /// The variables that a rule has when it is planned, and those that it has once it has waited and fetched.
    pub fn variables(rule: &Section) -> (Vec<String>, Vec<String>) {
        let early = Vec::from_iter(rule.has("for_each").then(|| ITEM.to_owned()));
        let mut late = early.clone();
        for table in ["wait_for", "fetch"].map(|key| rule.section(key)) {
            for name in table.keys() {
                let is_word = name.starts_with(|first: char| first.is_ascii_alphabetic())
                    && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
                if !is_word || ["body", "event", ITEM].contains(&name) || late.iter().any(|other| other == name) {
                    table.fault(name, "this name cannot be a variable", "use a new word of letters, digits and `_`");
                }
                late.push(name.to_owned());
            }
        }
        (early, late)
    }

    /// `rule` has the variables of planning, and `own` is its source.
    pub fn read(rule: &Section, own: Option<&Arc<Source>>, setup: &Setup, gives_answers: bool) -> Option<Self> {
        let source = |table: &Section| match table.optional::<String>("source") {
            Some(name) => setup.sources.refer_with_facts(table, "source", &name),
            None => own.cloned(),
        };
        let listened = |table: &Section, key| {
            let theirs = table.with_variables(&[]);
            let (source, matcher) = (source(table), Matcher::read(&theirs));
            let key = Expression::required(&theirs, key, ONCE_PER_EXAMPLE)?;
            Some(Listened {
                sharing: setup.outline.sharing(own?, source.as_ref()?),
                source: source?,
                matcher: matcher?,
                key,
            })
        };

        // Every key is read before any failure returns, so that all faults are listed.
        let (table, mut known) = (rule.section("wait_for"), rule.variables().to_vec());
        let wait = |name: &str| {
            let table = table.section(name);
            let (key, time) = (Expression::required(&table, "key", "body.customer"), table.optional("for"));
            let theirs = listened(&table, "their_key");
            Some(Wait { name: name.to_owned(), key: key?, time: time.unwrap_or(USUAL_WAIT), theirs: theirs? })
        };
        let waits = Vec::from_iter(table.keys().map(wait));
        known.extend(table.keys().map(str::to_owned));

        let table = rule.section("fetch");
        let fetch = |name: &str| {
            let table = table.section(name).with_variables(&known);
            known.push(name.to_owned());
            Fetch::read(name, &table, source(&table))
        };
        let fetches = Vec::from_iter(table.keys().map(fetch));
        let cancels = Vec::from_iter(rule.list("cancel_on").iter().map(|table| listened(table, "key")));
        let (for_each, delay, results) = (for_each(rule), rule.optional("delay"), results(rule, gives_answers));

        let mut cancels: Vec<_> = cancels.into_iter().collect::<Option<_>>()?;
        // An action listens for one signal, whichever of them gives it.
        let least = cancels.iter().map(|listened| listened.sharing).min().unwrap_or(Sharing::Nothing);
        cancels.iter_mut().for_each(|listened| listened.sharing = least);
        let (waits, fetches) = (waits.into_iter().collect::<Option<_>>()?, fetches.into_iter().collect::<Option<_>>()?);
        Some(Self { for_each, delay, waits, cancels, fetches, results })
    }

    /// The variables that are there only once the action has waited and fetched.
    pub fn late_variables(&self) -> impl Iterator<Item = &str> {
        let awaited = self.waits.iter().map(|wait| wait.name.as_str());
        awaited.chain(self.fetches.iter().map(|fetch| fetch.name.as_str()))
    }

    /// Whether the action's input is made later than the action.
    pub fn is_deferred(&self) -> bool {
        self.late_variables().next().is_some()
    }

    pub fn has_gate(&self) -> bool {
        self.is_deferred() || !self.cancels.is_empty()
    }

    /// Each kind of event that gives a signal, with the name under which it is awaited if it is.
    pub fn listened(&self) -> impl Iterator<Item = (Option<&str>, &Listened)> {
        let awaited = self.waits.iter().map(|wait| (Some(wait.name.as_str()), &wait.theirs));
        awaited.chain(self.cancels.iter().map(|listened| (None, listened)))
    }
}

impl Fetch {
    fn read(name: &str, table: &Section, source: Option<Arc<Source>>) -> Option<Self> {
        if !table.has("path") {
            table.required::<String>("path", "\"/v1/customers/{{ body.customer }}\"");
        }
        let (path, source) = (Template::optional(table, "path", Escape::Path), source?);
        if !source.api.as_ref().is_some_and(|api| api.feed.can_fetch()) {
            let fix = "name a Stripe, Paddle, Shopify, GitHub or polling source that has the keys `api.*`";
            table.fault("source", format_args!("{} has no API to fetch from", source.name), fix);
        }
        Some(Self { name: name.to_owned(), source, path: path? })
    }
}

fn for_each(rule: &Section) -> Option<(Expression, Expression)> {
    if !rule.has("for_each") {
        if rule.has("item_key") {
            rule.fault("item_key", "there is no list for it", "add `for_each = \"body.line_items\"`");
        }
        return None;
    }
    let key = Expression::required(rule, "item_key", "item.id");
    if key.as_ref().is_some_and(|key| !key.uses(ITEM)) {
        rule.fault("item_key", "it is the same for every item", "start from `item`, as in \"item.id\"");
    }
    Expression::optional(&rule.with_variables(&[]), "for_each").zip(key)
}

fn results(rule: &Section, gives_answers: bool) -> Option<Arc<Results>> {
    let table = rule.section("result");
    let result = |name: &str| Some((name.to_owned(), Expression::over(&table, name, &["response"])?));
    let results = Vec::from_iter(table.keys().filter_map(result));
    if !results.is_empty() && !gives_answers {
        rule.fault(
            "result",
            "this kind of effect gets no answer to take values from",
            "use `result.id`, which it sets itself",
        );
    }
    (!results.is_empty()).then(|| Arc::new(Results(results)))
}
