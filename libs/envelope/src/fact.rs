//! A fact is an event that an effect makes of its own work. Other rules take it as they take any event.

use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Cause, Envelope, EventKey, Key, KeyBuilder, Origin, Reach, Scope, SubjectKey, nanoseconds, timestamp};

/// What a fact inherits from the event that caused it. It has no content. Ledgers store it as JSON, so rename nothing in it,
/// and give a new field a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    event_key: Option<EventKey>,
    environment: String,
    tenant: String,
    provider: String,
    account: String,
    subject: Option<SubjectKey>,
    schema: String,
    traceparent: String,
    /// The cause only loaded a state, so nothing that follows may write to a person.
    is_quiet: bool,
    began_at: Option<Timestamp>,
    /// In seconds.
    late_by: u64,
}

impl Lineage {
    pub fn of(event: &Envelope) -> Self {
        Self {
            event_key: event.key(),
            environment: event.environment.clone(),
            tenant: event.tenant.clone(),
            provider: event.provider.clone(),
            account: event.account.clone(),
            subject: event.subject(),
            schema: event.schema.clone(),
            traceparent: event.traceparent.clone(),
            // `Keyed` guards against an event that may come again under another ID. A fact never does.
            is_quiet: event.reach() == Reach::State,
            began_at: Some(event.began_at()),
            late_by: event.inherited_age().as_secs() + event.late_by().as_secs(),
        }
    }

    /// For a change that no event has caused, such as one of the configuration. Nothing that follows writes to a person.
    pub fn without_event(scope: &Scope) -> Self {
        let Scope { environment, tenant, provider, .. } = scope.clone();
        Self { environment, tenant, provider, is_quiet: true, ..Self::default() }
    }

    /// For what happens later by the clock alone. It is news, even if the cause only loaded a state.
    pub fn by_time(self) -> Self {
        Self { traceparent: String::new(), is_quiet: false, began_at: None, late_by: 0, ..self }
    }

    /// Names the person whom the fact is about, by the provider's ID.
    pub fn about(self, person: &str) -> Self {
        let Self { environment, tenant, provider, .. } = self.clone();
        let scope = Scope { environment, tenant, provider, source: String::new() };
        Self { subject: Some(scope.subject_key(person)), ..self }
    }

    pub fn event_key(&self) -> Option<EventKey> {
        self.event_key
    }

    /// The tenant's name in keys.
    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// The fact, as yet without its source and delivery. Two with one `id` are the same fact, whatever their bodies say.
    pub fn fact(self, id: Key, (event_type, object_id): (String, String), body: Bytes, at: Timestamp) -> Envelope {
        let bytes = |key: &Key| Bytes::copy_from_slice(key.as_bytes());
        let key = bytes(&KeyBuilder::new("fact").part(id).finish());
        let began_at = nanoseconds(self.began_at.unwrap_or(at)).unwrap_or_default();
        Envelope {
            fingerprint: key.clone(),
            event_key: key,
            event_id: format!("fct_{}", id.simple()),
            environment: self.environment,
            tenant: self.tenant,
            provider: self.provider,
            account: self.account,
            subject_key: self.subject.as_deref().map(bytes).unwrap_or_default(),
            schema: self.schema,
            traceparent: self.traceparent,
            reach: if self.is_quiet { Reach::State } else { Reach::All } as i32,
            origin: Origin::Fact as i32,
            occurred_at: nanoseconds(at),
            cause: Some(Cause {
                event_key: self.event_key.as_deref().map(bytes).unwrap_or_default(),
                began_at,
                late_by: self.late_by,
            }),
            event_type,
            object_id,
            body,
            ..Envelope::default()
        }
    }
}

impl Envelope {
    /// When the event occurred, or else was received. For a fact, that is said of the first event of its chain, so the answer
    /// does not depend on how quick the effects were.
    pub fn began_at(&self) -> Timestamp {
        let own = || self.occurred().unwrap_or(self.received());
        self.cause.as_ref().map_or_else(own, |cause| timestamp(cause.began_at))
    }

    /// How old a fact is at its birth. An old event must not get past `max_age` by way of another effect, while a delay that a rule
    /// asked for makes nothing old.
    pub fn inherited_age(&self) -> Duration {
        Duration::from_secs(self.cause.as_ref().map_or(0, |cause| cause.late_by))
    }

    fn late_by(&self) -> Duration {
        let taken_at = self.replayed_at().unwrap_or(self.received());
        taken_at.duration_since(self.occurred().unwrap_or(self.received())).try_into().unwrap_or_default()
    }

    /// When the replay began that has brought it, if one has.
    pub fn replayed_at(&self) -> Option<Timestamp> {
        self.replay.as_ref()?.began_at()
    }

    /// The `id` that this fact was made with.
    pub fn fact_id(&self) -> Option<Key> {
        self.event_id.strip_prefix("fct_")?.parse().ok()
    }

    /// The event whose action made this fact.
    pub fn cause_key(&self) -> Option<EventKey> {
        Key::from_slice(&self.cause.as_ref()?.event_key).ok().map(EventKey::from)
    }
}
