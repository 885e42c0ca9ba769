//! The keys by which an action and the events that it waits for, or is cancelled by, find each other.

use envelope::{Envelope, KeyBuilder, SignalKey};
use machine::{Conditions, Signal};

use super::{Planner, is_from};
use crate::{
    Effect, Event, PlanError, Rule,
    workflow::{Listened, Sharing},
};

/// An awaited event is kept whole, and each action that is prepared with it holds it in memory.
const MAX_AWAITED: usize = 1 << 20;

/// A rule, the name of one of its `wait_for` or nothing for a `cancel_on`, and the events that this takes.
type Listener<'a, Own> = (&'a Rule<Own>, Option<&'a str>, &'a Listened);

impl<E: Effect> Planner<E> {
    pub(super) fn listeners(&self, event: &Envelope) -> Vec<Listener<'_, E::Rule>> {
        let all = self.rules.iter().flat_map(|rule| rule.steps.listened().map(move |(name, its)| (rule, name, its)));
        all.filter(|(.., its)| is_from(event, &its.source) && its.matcher.wants(&event.event_type)).collect()
    }

    pub(super) fn signal(&self, listener: Listener<E::Rule>, event: &Event) -> Result<Option<Signal>, PlanError> {
        let (rule, name, listened) = listener;
        let table = name.map_or_else(|| "cancel_on".to_owned(), |name| format!("wait_for.{name}"));
        let failure = |error: PlanError| rules::Error(format!("in `{table}`, {error}"));
        if !listened.matcher.accepts(|| event.context()).map_err(failure)? {
            return Ok(None);
        }
        if name.is_some() && event.body.raw().len() > MAX_AWAITED {
            return Err(failure(rules::Error("an event that is waited for may have 1 MiB at most".into())));
        }
        let key = self.signal_key(listener, event, &listened.key.identifier(event.context()).map_err(failure)?);
        Ok(Some(Signal { key, rule: rule.name.name.clone(), body: name.map(|_| event.body.raw().into()) }))
    }

    pub(super) fn conditions(
        &self,
        rule: &Rule<E::Rule>,
        event: &Event,
        once_per: &str,
    ) -> Result<Option<Conditions>, PlanError> {
        if !rule.steps.has_gate() {
            return Ok(None);
        }
        let mut awaited = Vec::new();
        for wait in &rule.steps.waits {
            let (listener, value) = ((rule, Some(&*wait.name), &wait.theirs), wait.key.identifier(event.context())?);
            awaited.push((wait.name.clone(), self.signal_key(listener, event, &value), wait.time));
        }
        let cancelled_by = rule.steps.cancels.first().map(|its| self.signal_key((rule, None, its), event, once_per));
        Ok(Some(Conditions { awaited, fetches: !rule.steps.fetches.is_empty(), cancelled_by }))
    }

    /// Ledgers store these, so how they are made must never change.
    fn signal_key(&self, (rule, name, listened): Listener<E::Rule>, event: &Event, value: &str) -> SignalKey {
        let tenant = if listened.sharing >= Sharing::Tenant { event.tenant } else { "" };
        let account = event.account.filter(|_| listened.sharing == Sharing::TenantAndAccount).unwrap_or_default();
        let key = KeyBuilder::new("signal").part(&self.effect).part(&rule.name.key).part(name.unwrap_or_default());
        key.part(tenant).part(account).part(value).finish().into()
    }
}
