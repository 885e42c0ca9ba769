use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use envelope::Key;
use ledger::{
    Ledger,
    effect::{Action, Lead, Outcome, actions},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::Span;
use uuid::Uuid;

/// One try of an action.
#[derive(Clone)]
pub struct Attempt<Input> {
    pub input: Input,
    /// The effect key. It is the same on every attempt, so it serves as the destination's idempotency key.
    pub key: Key,
    pub event_key: Key,
    /// A stable ID for the resource, if the action names one.
    pub resource: Option<Key>,
    /// The parts of the resource for which this action has the newest values. It must leave the others alone.
    pub parts: Vec<String>,
    /// The newest value of each part, if the action asked to [keep](crate::Action::keep) them.
    pub kept: BTreeMap<String, Value>,
    /// Whether an earlier attempt may have had its effect.
    pub in_doubt: bool,
    /// Counted from 1.
    pub number: u32,
    pub(crate) lease: Option<Lease>,
    /// The effect key, which `key` differs from once a person has had the action done again.
    pub(crate) action: Key,
    pub(crate) span: Span,
}

#[derive(Clone)]
pub(crate) struct Lease {
    pub ledger: Ledger,
    pub token: Uuid,
    pub sending: Arc<AtomicBool>,
}

impl<Input> Attempt<Input> {
    /// Commits "sending". From here on, a crash or a timeout leaves the action unknown rather than retried.
    /// On an error, send nothing and give that outcome.
    pub async fn point_of_no_return(&self) -> Result<(), Outcome> {
        let Some(lease) = self.lease.as_ref().filter(|lease| !lease.sending.load(SeqCst)) else { return Ok(()) };
        let mark = async {
            let mut tx = lease.ledger.begin().await?;
            let is_held = actions::mark_sending(&mut tx, self.action, lease.token).await?;
            tx.commit().await.map(|()| is_held)
        };
        match consumer::in_time(mark).await {
            Ok(true) => {
                lease.sending.store(true, SeqCst);
                Ok(())
            }
            Ok(false) => Err(Outcome::retry("the lease was lost before anything was sent")),
            Err(error) => Err(Outcome::retry(format_args!("nothing was sent: {error}"))),
        }
    }
}

/// With its input still as JSON, which is how the runtime handles every effect alike.
pub(crate) type Raw = Attempt<String>;

impl Raw {
    pub(crate) fn of(action: &Action, Lead { parts, values }: Lead, lease: Option<Lease>, span: Span) -> Self {
        let input = action.content.input.clone().unwrap_or_default();
        Self {
            input,
            key: action.attempt_key(),
            action: action.key,
            span,
            event_key: action.event_key,
            resource: action.resource,
            parts,
            kept: values,
            in_doubt: action.in_doubt,
            number: action.attempts + 1,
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
            lease: self.lease.clone(),
            action: self.action,
            span: self.span.clone(),
        })
    }
}
