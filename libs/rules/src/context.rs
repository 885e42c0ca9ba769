use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use json::Json;
use minijinja::{Value, context, value::Object};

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

/// Request headers, found by their names in any letter case.
#[derive(Debug)]
struct Headers(BTreeMap<String, Value>);

impl Object for Headers {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.0.get(&name.as_str()?.to_lowercase()).cloned()
    }
}

impl Context {
    /// The variables for identifying events: `headers`, and the whole JSON as both `request` and `body`.
    pub fn of_request<'h>(document: Json, headers: impl Iterator<Item = (&'h str, &'h str)>) -> Self {
        let headers =
            Value::from_object(Headers(headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect()));
        let text: Arc<str> = document.raw().into();
        let variables = |nulls| {
            let whole = Span::whole(text.clone(), nulls).value();
            context! { body => whole.clone(), request => whole, headers => headers.clone() }
        };
        Self { values: variables(Nulls::Kept), texts: variables(Nulls::Undefined) }
    }

    /// The members of a JSON object as variables.
    pub fn of_values(variables: &serde_json::Value) -> Self {
        let text: Arc<str> = variables.to_string().into();
        Self {
            values: Span::whole(text.clone(), Nulls::Kept).value(),
            texts: Span::whole(text, Nulls::Undefined).value(),
        }
    }

    /// The same variables, with one event of the request as `body`.
    pub fn with_body(&self, event: Json) -> Self {
        let text: Arc<str> = event.raw().into();
        let variables = |rest: &Value, nulls| {
            let keep = |name| rest.get_attr(name).unwrap_or_default();
            context! { body => Span::whole(text.clone(), nulls).value(), request => keep("request"), headers => keep("headers") }
        };
        Self { values: variables(&self.values, Nulls::Kept), texts: variables(&self.texts, Nulls::Undefined) }
    }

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
