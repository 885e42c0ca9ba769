//! Making the input of an action that has waited. The planner does no I/O, so it asks for one fetch at a time.

use std::sync::Arc;

use envelope::Envelope;
use json::Json;
use machine::{Origin, Preparation};

use super::{MAX_ITEMS, Planner, is_from, is_named, without_panic};
use crate::{Effect, Event, PlanError, Rule, workflow::ITEM};

/// The JSON of what has been awaited and fetched, by name.
pub(crate) type Known = Vec<(String, Arc<str>)>;

pub(crate) enum Next {
    /// `source` is the source's name in keys.
    Fetch {
        name: String,
        source: String,
        path: String,
    },
    Ready(Preparation),
}

pub(super) fn resume<E: Effect>(
    planner: &Planner<E>,
    envelope: &Arc<Envelope>,
    action: &Origin,
    known: &Known,
) -> Next {
    let next = without_panic(|| {
        let payload = envelope.payload().map_err(|error| rules::Error(error.to_string()))?;
        let body = Json::reopen(&payload).map_err(|error| rules::Error(error.to_string()))?;
        let is_its = |rule: &&Rule<_>| {
            is_named(rule, &action.rule.name)
                && is_from(envelope, &rule.source)
                && rule.matcher.wants(&envelope.event_type)
        };
        // Several rules can share a name.
        let mut next = Err(rules::Error("its rule no longer takes this event".into()));
        for rule in planner.rules.iter().filter(is_its) {
            next = Ok(with_rule(planner, rule, (Event::new(envelope, &rule.source, body), envelope), action, known)?);
            if !matches!(next, Ok(Next::Ready(Preparation::Unwanted))) {
                break;
            }
        }
        next
    });
    next.unwrap_or_else(|reason| {
        let (event, revision) = (envelope.clone(), action.rule.revision.clone());
        Next::Ready(Preparation::Planned { event, revision, work: Err(reason.into()) })
    })
}

fn with_rule<E: Effect>(
    planner: &Planner<E>,
    rule: &Rule<E::Rule>,
    (mut event, envelope): (Event, &Arc<Envelope>),
    action: &Origin,
    known: &Known,
) -> Result<Next, PlanError> {
    if let Some((list, item_key)) = &rule.steps.for_each {
        let is_its = |event: &Event| item_key.identifier(event.context()).is_ok_and(|item| item == action.item);
        let item = list.elements(event.context(), MAX_ITEMS)?.iter().map(|item| event.with(ITEM, item)).find(is_its);
        event = item.ok_or_else(|| rules::Error("`for_each` no longer gives its item".into()))?;
    }
    let event = known.iter().fold(event, |event, (name, json)| event.with(name, json));
    let mut left = rule.steps.fetches.iter().filter(|fetch| known.iter().all(|(name, _)| *name != fetch.name));
    // `when` is judged as soon as it can be, which spares the fetches after that.
    if !left.clone().any(|fetch| rule.matcher.uses(&fetch.name)) && !rule.matcher.accepts(|| event.context())? {
        return Ok(Next::Ready(Preparation::Unwanted));
    }
    if let Some(fetch) = left.next() {
        let (name, source) = (fetch.name.clone(), fetch.source.scope.source.clone());
        return Ok(Next::Fetch { name, source, path: fetch.path.render(event.context())? });
    }
    let mut actions = E::plan(&rule.own, &event)?;
    let Some(only) = actions.pop() else { return Ok(Next::Ready(Preparation::Unwanted)) };
    if !actions.is_empty() || only.once_per.is_some() {
        let reason = "with `wait_for` or `fetch`, an effect must plan one action and leave its key to the rule";
        return Err(rules::Error(reason.into()));
    }
    let work = Ok(Box::new(planner.work(rule, &event, only)?.0));
    Ok(Next::Ready(Preparation::Planned { event: envelope.clone(), revision: rule.revision.clone(), work }))
}
