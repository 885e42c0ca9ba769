use std::sync::Arc;

use jiff::Timestamp;
use json::Json;
use minijinja::{Value, context};

use crate::payload::{Nulls, Span};

/// What rules know as `event`. An empty string is an absent value.
#[derive(Default)]
pub struct Facts<'a> {
    pub id: &'a str,
    pub event_type: &'a str,
    pub source: &'a str,
    pub tenant: &'a str,
    pub account: &'a str,
    pub object_id: &'a str,
    pub occurred_at: Option<Timestamp>,
}

/// The variables of one event.
pub struct Context {
    pub(crate) values: Value,
    /// The same with nulls undefined, for making text and keys.
    pub(crate) texts: Value,
}

impl Context {
    pub fn new(body: Json, facts: &Facts) -> Self {
        let occurred_at = facts.occurred_at.map(|time| time.to_string()).unwrap_or_default();
        let facts = [
            ("id", facts.id),
            ("type", facts.event_type),
            ("source", facts.source),
            ("tenant", facts.tenant),
            ("account", facts.account),
            ("object_id", facts.object_id),
            ("occurred_at", &occurred_at),
        ]
        .map(|(name, text)| (name, Value::from((!text.is_empty()).then_some(text))));
        let present = Value::from_pairs(facts.iter().filter(|(_, value)| !value.is_none()).cloned());

        let body: Arc<str> = body.raw().into();
        Self {
            values: context! { body => Span::whole(body.clone(), Nulls::Kept).value(), event => Value::from_pairs(facts) },
            texts: context! { body => Span::whole(body, Nulls::Undefined).value(), event => present },
        }
    }
}
