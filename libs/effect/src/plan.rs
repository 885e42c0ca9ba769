//! What [`Effect::plan`](crate::Effect::plan) takes and gives.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc};

use envelope::{Envelope, KeyBuilder};
use jiff::Timestamp;
use json::Json;
use providers::Source;
use rules::{Context, Facts};
use serde::{Serialize, de::DeserializeOwned};

/// Why an event cannot be planned. It becomes a dead letter with this reason.
pub type PlanError = rules::Error;

#[derive(Clone)]
pub struct Event<'a> {
    pub id: &'a str,
    pub event_type: &'a str,
    pub provider: &'a str,
    /// The tenant's name in keys, which a rename does not change.
    pub tenant: &'a str,
    pub account: Option<&'a str>,
    pub occurred_at: Option<Timestamp>,
    pub body: Json<'a>,
    item: Option<Arc<str>>,
    pub(crate) envelope: &'a Envelope,
    pub(crate) source: &'a Source,
    context: OnceCell<Context>,
}

impl<'a> Event<'a> {
    pub(crate) fn new(envelope: &'a Envelope, source: &'a Source, body: Json<'a>) -> Self {
        Self {
            id: envelope.unique_id(),
            event_type: &envelope.event_type,
            provider: if source.is_facts() { &envelope.provider } else { &source.scope.provider },
            tenant: if source.is_facts() { &envelope.tenant } else { &source.scope.tenant },
            account: Some(envelope.account.as_str()).filter(|account| !account.is_empty()),
            occurred_at: envelope.occurred(),
            body,
            item: None,
            envelope,
            source,
            context: OnceCell::new(),
        }
    }

    /// What expressions and templates are evaluated in.
    pub fn context(&self) -> &Context {
        self.context.get_or_init(|| {
            let facts = Facts {
                id: self.id,
                event_type: self.event_type,
                source: &self.source.name,
                tenant: self.source.tenant_of(self.envelope),
                account: &self.envelope.account,
                object_id: &self.envelope.object_id,
                occurred_at: self.occurred_at,
            };
            Context::new(self.body, &facts)
        })
    }

    pub fn object_id(&self) -> Option<&str> {
        Some(self.envelope.object_id.as_str()).filter(|id| !id.is_empty())
    }

    /// Its source's name in the file.
    pub fn source(&self) -> &str {
        &self.source.name
    }

    /// The item that is being planned, if the rule has `for_each`.
    pub fn item(&self) -> Option<Json<'_>> {
        self.item.as_deref().map(Json::from_raw)
    }

    /// The same event with one more variable.
    pub(crate) fn with(&self, name: &str, json: &Arc<str>) -> Self {
        let item = if name == crate::workflow::ITEM { Some(json.clone()) } else { self.item.clone() };
        Self { context: self.context().with(name, json).into(), item, ..self.clone() }
    }

    /// The body as a type of the effect's own.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, PlanError> {
        serde_json::from_str(self.body.raw())
            .map_err(|error| rules::Error(format!("the event has another shape: {error}")))
    }
}

/// One piece of business work.
pub struct Action<Input> {
    pub(crate) input: Input,
    pub(crate) item: String,
    pub(crate) lane: Option<String>,
    pub(crate) once_per: Option<String>,
    pub(crate) resource: Option<String>,
    pub(crate) parts: BTreeMap<String, u64>,
    pub(crate) values: BTreeMap<String, serde_json::Value>,
    pub(crate) is_shared: bool,
    pub(crate) terminal: bool,
}

impl<Input> Action<Input> {
    pub fn new(input: Input) -> Self {
        Self {
            input,
            item: String::new(),
            lane: None,
            once_per: None,
            resource: None,
            parts: BTreeMap::new(),
            values: BTreeMap::new(),
            is_shared: false,
            terminal: false,
        }
    }

    /// Tells apart several actions of one rule for one event. It goes into the effect key.
    pub fn item(self, item: impl Into<String>) -> Self {
        Self { item: item.into(), ..self }
    }

    /// Tells apart actions that can fail independently, beyond their tenant, account and rule. Each lane pauses alone.
    pub fn lane(self, lane: impl Into<String>) -> Self {
        Self { lane: Some(lane.into()), ..self }
    }

    /// The business key, in place of the rule's `once_per`.
    pub fn once_per(self, value: impl Into<String>) -> Self {
        Self { once_per: Some(value.into()), ..self }
    }

    /// Makes the action the state of something: it runs only if no newer event has been seen for that.
    pub fn resource(self, resource: impl Into<String>) -> Self {
        Self { resource: Some(resource.into()), ..self }
    }

    /// Says that the resource is the same one for every tenant and account, such as a record in the one CRM.
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// Has the ledger keep a part's newest value for later attempts. It then holds that value, not only a hash.
    pub fn keep(mut self, part: impl Into<String>, value: serde_json::Value) -> Self {
        self.values.insert(part.into(), value);
        self
    }

    /// Orders one part of the resource, such as a field, on its own. See [`Attempt::parts`](crate::Attempt::parts).
    pub fn part(mut self, name: impl Into<String>, state: &impl Serialize) -> Self {
        self.parts.insert(name.into(), state_hash(&serde_json::json!(state).to_string()));
        self
    }

    /// Marks a state that wins whatever its position, such as "canceled".
    pub fn terminal(self, terminal: bool) -> Self {
        Self { terminal, ..self }
    }
}

/// 53 bits, so that any tool reads it back from JSON exactly.
pub(crate) fn state_hash(state: &str) -> u64 {
    KeyBuilder::new("state").part(state).finish().as_u64_pair().0 >> 11
}
