use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use envelope::{EffectKey, EventKey, LeaseId, Lineage, ResourceKey};
use machine::{Action, Command, Leased, Outcome};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use telemetry::trace::Traced;
use tracing::Span;

use crate::{runtime::Runtime, workflow::Results};

/// One try of an action.
#[derive(Clone)]
pub struct Attempt<Input> {
    pub input: Input,
    /// The effect key. It is the same on every attempt, so it serves as the destination's idempotency key.
    pub key: EffectKey,
    pub event_key: EventKey,
    /// A stable ID for the resource, if the action names one.
    pub resource: Option<ResourceKey>,
    /// The parts of the resource for which this action has the newest values. It must leave the others alone.
    pub parts: Vec<String>,
    /// The newest value of each part, if the action asked to [keep](crate::Action::keep) them.
    pub kept: BTreeMap<String, Value>,
    /// Whether an earlier attempt may have had its effect.
    pub in_doubt: bool,
    /// Counted from 1.
    pub number: u32,
    /// What a fact inherits from the action's event. It is there only while a rule follows the effect's own facts.
    pub lineage: Option<Lineage>,
    pub(crate) results: Option<Arc<Results>>,
    pub(crate) lease: Option<Lease>,
    /// The effect key, which `key` differs from once a person has had the action done again.
    pub(crate) action: EffectKey,
    pub(crate) span: Span,
}

#[derive(Clone)]
pub(crate) struct Lease {
    pub runtime: Arc<Runtime>,
    pub id: LeaseId,
    pub sending: Arc<AtomicBool>,
}

impl<Input> Attempt<Input> {
    /// Commits "sending". From here on, a crash or a timeout leaves the action unknown rather than retried.
    /// On an error, send nothing and give that outcome.
    pub async fn point_of_no_return(&self) -> Result<(), Outcome> {
        mark_sending(std::slice::from_ref(self)).await
    }

    /// The same for attempts that are sent together, in one transaction.
    pub async fn point_of_no_return_for(attempts: &[Self]) -> Result<(), Outcome> {
        mark_sending(attempts).await
    }

    /// The attempt's W3C trace context, if tracing is on. [`http::send`](crate::http::send) adds it by itself.
    pub fn traceparent(&self) -> Option<String> {
        Some(self.span.traceparent()).filter(|context| !context.is_empty())
    }

    /// What the rule's `result.*` takes from the destination's answer, for [`Done::result`](crate::Done::result).
    pub fn result(&self, response: &Value) -> Option<Box<Map<String, Value>>> {
        self.results.as_ref().map(|results| Box::new(results.of(response)))
    }
}

/// Commits "sending" for those of the attempts that have not yet done so.
pub(crate) async fn mark_sending<Input>(attempts: &[Attempt<Input>]) -> Result<(), Outcome> {
    let leases = attempts.iter().filter_map(|attempt| Some((attempt.action, attempt.lease.as_ref()?)));
    let leases = Vec::from_iter(leases.filter(|(_, lease)| !lease.sending.load(SeqCst)));
    let Some((_, Lease { runtime, .. })) = leases.first() else { return Ok(()) };
    let commands = ledger::column(&leases, |(key, lease)| Command::MarkSending(*key, lease.id));
    let answers = consumer::in_time(runtime.transact(commands)).await;
    let answers = answers.map_err(|error| Outcome::retry(format_args!("nothing was sent: {error}")))?;
    leases.iter().zip(&answers).for_each(|((_, lease), answer)| lease.sending.store(answer.is_ok(), SeqCst));
    match answers.into_iter().find_map(Result::err) {
        None => Ok(()),
        Some(refusal) => Err(Outcome::retry(format_args!("nothing was sent: {refusal}"))),
    }
}

/// With its input still as JSON, which is how the runtime handles every effect alike.
pub(crate) type Raw = Attempt<Arc<str>>;

impl Raw {
    /// `action` has just been leased.
    pub(crate) fn of(action: &Action, leased: Leased, input: Arc<str>, lease: Option<Lease>, span: Span) -> Self {
        Self {
            input,
            key: action.attempt_key(),
            action: action.key(),
            span,
            event_key: action.origin().event.key,
            resource: action.origin().resource,
            parts: leased.parts,
            kept: leased.kept,
            in_doubt: action.is_in_doubt(),
            number: action.tally().attempts + 1,
            lineage: None,
            results: None,
            lease,
        }
    }

    pub(crate) fn decode<Input: DeserializeOwned>(&self) -> Result<Attempt<Input>, Outcome> {
        let unreadable =
            |error| Outcome::Rejected(format!("this version of the effect cannot read the action: {error}"));
        let Self { key, event_key, resource, number, in_doubt, .. } = *self;
        let input = serde_json::from_str(&self.input).map_err(unreadable)?;
        Ok(Attempt {
            input,
            key,
            event_key,
            resource,
            parts: self.parts.clone(),
            kept: self.kept.clone(),
            in_doubt,
            number,
            lineage: self.lineage.clone(),
            results: self.results.clone(),
            lease: self.lease.clone(),
            action: self.action,
            span: self.span.clone(),
        })
    }
}
