use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use jiff::Timestamp;
use json::Json;
use minijinja::{
    Value, context,
    value::{Enumerator, Object},
};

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
#[derive(Clone)]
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

    /// The same variables and one more. `json` must be valid.
    pub fn with(&self, name: &str, json: &Arc<str>) -> Self {
        let variables = |rest: &Value, nulls| {
            let value = Span::whole(json.clone(), nulls).value();
            Value::from_object(Added { name: name.to_owned(), value, rest: rest.clone() })
        };
        Self { values: variables(&self.values, Nulls::Kept), texts: variables(&self.texts, Nulls::Undefined) }
    }

    /// The same variables for a condition, and a flag that is raised once it looks for any that is not among them.
    pub(crate) fn watched(&self) -> (Self, Arc<AtomicBool>) {
        let (rest, has_missed) = (self.values.clone(), Arc::<AtomicBool>::default());
        let values = Value::from_object(Watched { rest, has_missed: has_missed.clone() });
        (Self { values, texts: self.texts.clone() }, has_missed)
    }

    pub fn new(body: Json, facts: &Facts) -> Self {
        let Facts { id, event_type, source, tenant, account, object_id, occurred_at } = *facts;
        let facts = Arc::new(([id, event_type, source, tenant, account, object_id].map(Value::from), occurred_at));
        let text: Arc<str> = body.raw().into();
        let variables = |nulls| {
            let body = Span::whole(text.clone(), nulls).value();
            Value::from_object(Variables { body, facts: facts.clone(), nulls, event: OnceLock::new() })
        };
        Self { values: variables(Nulls::Kept), texts: variables(Nulls::Undefined) }
    }
}

/// One variable in front of the others.
#[derive(Debug)]
struct Added {
    name: String,
    value: Value,
    rest: Value,
}

impl Object for Added {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        let value = if name.as_str()? == self.name { self.value.clone() } else { self.rest.get_item(name).ok()? };
        (!value.is_undefined()).then_some(value)
    }
}

#[derive(Debug)]
struct Watched {
    rest: Value,
    has_missed: Arc<AtomicBool>,
}

impl Object for Watched {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        let value = self.rest.get_item(name).ok().filter(|value| !value.is_undefined());
        self.has_missed.fetch_or(value.is_none(), Relaxed);
        value
    }
}

/// `body`, and `event`, which is put together only if a rule reads it.
struct Variables {
    body: Value,
    facts: Arc<([Value; 6], Option<Timestamp>)>,
    nulls: Nulls,
    event: OnceLock<Value>,
}

impl Variables {
    fn event(&self) -> Value {
        let (texts, occurred_at) = &*self.facts;
        let occurred_at = Value::from(occurred_at.map(|time| time.to_string()).unwrap_or_default());
        let names = ["id", "type", "source", "tenant", "account", "object_id", "occurred_at"];
        let fact = |(name, text): (&'static str, &Value)| match (text.as_str(), self.nulls) {
            (Some(""), Nulls::Undefined) => None,
            (Some(""), Nulls::Kept) => Some((name, Value::from(()))),
            _ => Some((name, text.clone())),
        };
        Value::from_pairs(names.into_iter().zip(texts.iter().chain([&occurred_at])).filter_map(fact))
    }
}

impl Object for Variables {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.get_value_by_str(name.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Value> {
        match name {
            "body" => Some(self.body.clone()),
            "event" => Some(self.event.get_or_init(|| self.event()).clone()),
            _ => None,
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Str(&["body", "event"])
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<variables>")
    }
}
