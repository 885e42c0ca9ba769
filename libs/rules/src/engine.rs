use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, LazyLock},
};

use config::Section;
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value, value::ValueKind};
use serde::{Serialize, Serializer, ser::SerializeSeq};

use crate::{Context, filters, payload, source};

/// The variables of a rule, and those of a source's `identity`.
const OF_EVENT: &[&str] = &["body", "event"];
const OF_REQUEST: &[&str] = &["body", "headers", "request"];

/// What a rule's expressions and templates in this table may use.
pub(crate) fn of_rule<'a>(section: &'a Section) -> Vec<&'a str> {
    OF_EVENT.iter().copied().chain(section.variables().iter().map(String::as_str)).collect()
}

static EXPRESSIONS: LazyLock<Environment<'static>> = LazyLock::new(environment);

pub(crate) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    // A test of a missing field is false; any other use of it is an error.
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    // This makes an error name the field that was missing.
    environment.set_debug(true);
    environment.set_fuel(Some(1_000_000));
    environment.add_test("none", |value: &Value| value.is_none() || value.is_undefined());
    environment.add_filter("money", filters::money);
    environment.add_filter("comparable", source::comparable);
    environment.add_filter("date", filters::date);
    environment
}

/// Why a rule could not be applied to an event. It can quote the payload, so it goes to the ledger, never to a log.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub(crate) fn failure(what: &str, error: &minijinja::Error) -> Error {
    let detail = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.kind() {
        ErrorKind::UndefinedError => Error(format!("{what}: a value is missing or null ({detail})")),
        _ => Error(format!("{what}: {detail}")),
    }
}

pub enum Lookup {
    Body(Vec<String>),
    Header(String),
}

/// A MiniJinja expression, such as `body.data.object.id`.
#[derive(Clone)]
pub struct Expression {
    /// The key and the expression, for messages.
    what: String,
    source: String,
    variables: HashSet<String>,
    compiled: Arc<minijinja::Expression<'static, 'static>>,
}

impl Expression {
    pub fn optional(section: &Section, key: &str) -> Option<Self> {
        Self::compile(section, key, section.optional(key)?, &of_rule(section))
    }

    /// An optional expression for [`Context::of_request`].
    pub fn over_request(section: &Section, key: &str) -> Option<Self> {
        Self::over(section, key, OF_REQUEST)
    }

    /// An optional expression for a [`Context::of_values`] that has these variables.
    pub fn over(section: &Section, key: &str, variables: &[&str]) -> Option<Self> {
        Self::compile(section, key, section.optional(key)?, variables)
    }

    /// The expressions of a list, which may be absent or empty.
    pub fn list(section: &Section, key: &str) -> Option<Vec<Self>> {
        let sources = if section.is_empty_list(key) {
            Vec::new()
        } else {
            section.optional::<Vec<String>>(key).unwrap_or_default()
        };
        let compile = |(index, source)| Self::compile(section, &format!("{key}[{index}]"), source, &of_rule(section));
        Vec::from_iter(sources.into_iter().enumerate().map(compile)).into_iter().collect()
    }

    pub fn required(section: &Section, key: &str, example: &str) -> Option<Self> {
        Self::compile(section, key, section.required(key, &format!("{example:?}"))?, &of_rule(section))
    }

    fn compile(section: &Section, key: &str, source: String, variables: &[&str]) -> Option<Self> {
        let what = format!("`{key}` ({source})");
        let fix = "write an expression such as \"body.data.object.id\", without {{ }}";
        let fault = |(problem, fix)| section.fault(key, problem, fix);
        let compiled =
            EXPRESSIONS.compile_expression_owned(source::prepare(&EXPRESSIONS, &source, true).map_err(fault).ok()?);
        let compiled = compiled.map_err(|error| section.fault(key, failure("not an expression", &error), fix)).ok()?;
        source::check_variables(&EXPRESSIONS, compiled.undeclared_variables(true), variables).map_err(fault).ok()?;
        if ["once_per", "event_id", "item_key"].contains(&key) && compiled.undeclared_variables(false).is_empty() {
            section.fault(
                key,
                "it is the same for every event, so only the first would count",
                "remove the inner quotes",
            );
        }
        Some(Self { what, source, variables: compiled.undeclared_variables(false), compiled: Arc::new(compiled) })
    }

    pub fn uses(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// The JSON of each element of the list that the expression gives.
    pub fn elements(&self, context: &Context, most: usize) -> Result<Vec<Arc<str>>, Error> {
        let list = self.value(context)?;
        if !matches!(list.kind(), ValueKind::Seq | ValueKind::Iterable) {
            return Err(Error(format!("{} is missing, or is not a list", self.what)));
        }
        let json = |element| serde_json::to_string(&AsJson(element)).unwrap_or_else(|_| "null".into()).into();
        let elements = payload::raw_elements(&list, most + 1)
            .unwrap_or_else(|| list.try_iter().into_iter().flatten().take(most + 1).map(json).collect());
        match elements.len() > most {
            true => Err(Error(format!("{} has more than {most} items", self.what))),
            false => Ok(elements),
        }
    }

    /// The expression without its spacing, to tell whether it was changed.
    pub fn normalized(&self) -> String {
        let mut in_quotes = false;
        let keep = |character: &char| {
            in_quotes ^= matches!(character, '\'' | '"');
            in_quotes || !character.is_whitespace()
        };
        self.source.chars().filter(keep).collect()
    }

    /// The field or header that the expression starts with, if it is a plain path or a list of them.
    pub fn first_lookup(&self) -> Option<Lookup> {
        let source = self.normalized();
        let path = source.trim_start_matches('[').split(',').next()?.split(['.', '[', ']', '\'', '"']);
        let mut path = path.filter(|name| !name.is_empty()).map(str::to_owned);
        match path.next()?.as_str() {
            "body" => Some(Lookup::Body(path.collect())),
            "headers" => path.next().map(Lookup::Header),
            _ => None,
        }
    }

    /// Where the list that the expression picks stands in the body's text.
    pub fn list_in_body(&self, context: &Context) -> Result<Range<usize>, Error> {
        payload::list_range(&self.value(context)?)
            .ok_or_else(|| Error(format!("{} is not a list in the body", self.what)))
    }

    /// The value, which is undefined if the event lacks the last field of a path.
    pub fn value(&self, context: &Context) -> Result<Value, Error> {
        self.compiled.eval(context.values.clone()).map_err(|error| failure(&self.what, &error))
    }

    /// A version number, or a time in RFC 3339 as nanoseconds.
    pub fn position(&self, context: &Context) -> Result<i64, Error> {
        let text = self.identifier(context)?;
        let time = || text.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok();
        text.parse()
            .ok()
            .or_else(time)
            .ok_or_else(|| Error(format!("{} is not a whole number or an RFC 3339 time", self.what)))
    }

    /// A time in Unix seconds or RFC 3339.
    pub fn time(&self, context: &Context) -> Result<jiff::Timestamp, Error> {
        let time = filters::parse_time(&self.identifier(context)?);
        time.ok_or_else(|| Error(format!("{} is not a time in Unix seconds or RFC 3339", self.what)))
    }

    /// The value as JSON, or nothing if the event lacks the last field of a path.
    pub fn json(&self, context: &Context) -> Result<Option<serde_json::Value>, Error> {
        let value = self.value(context)?;
        (!value.is_undefined())
            .then(|| serde_json::to_value(AsJson(value)))
            .transpose()
            .map_err(|error| Error(format!("{}: {error}", self.what)))
    }

    /// The same where the event must have the field. It may be null.
    pub fn required_json(&self, context: &Context) -> Result<serde_json::Value, Error> {
        self.json(context)?.ok_or_else(|| Error(format!("{} is missing", self.what)))
    }

    /// The same as text, which a large value needs far less memory for.
    pub fn required_json_text(&self, context: &Context) -> Result<Box<serde_json::value::RawValue>, Error> {
        let value = Some(self.value(context)?).filter(|value| !value.is_undefined());
        let value = value.ok_or_else(|| Error(format!("{} is missing", self.what)))?;
        serde_json::value::to_raw_value(&AsJson(value)).map_err(|error| Error(format!("{}: {error}", self.what)))
    }

    pub fn is_true(&self, context: &Context) -> Result<bool, Error> {
        self.value(context).map(|value| value.is_true())
    }

    /// The value as part of a key. Missing, null or empty is an error: such events must never share a key.
    pub fn identifier(&self, context: &Context) -> Result<String, Error> {
        let value = self.compiled.eval(context.texts.clone()).map_err(|error| failure(&self.what, &error))?;
        identifier(&value).map_err(|problem| Error(format!("{} {problem}", self.what)))
    }
}

fn identifier(value: &Value) -> Result<String, &'static str> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => Err("is missing or null"),
        ValueKind::String | ValueKind::Seq if value.len() == Some(0) => Err("is empty"),
        ValueKind::String | ValueKind::Number => Ok(value.to_string()),
        ValueKind::Seq => {
            let parts = value.try_iter().into_iter().flatten().map(|part| identifier(&part));
            let parts: Vec<_> =
                parts.collect::<Result<_, _>>().map_err(|_| "has a part that is missing, null or empty")?;
            Ok(join_identifier(&parts))
        }
        _ => Err("is not a string, a number or a list of them"),
    }
}

/// The identifier of a list. Escaped, so that ["a:b", "c"] and ["a", "b:c"] differ.
pub fn join_identifier(parts: &[String]) -> String {
    Vec::from_iter(parts.iter().map(|part| part.replace('\\', "\\\\").replace(':', "\\:"))).join(":")
}

/// A value as JSON. An integer past 64 bits becomes a string, so that it keeps every digit.
struct AsJson(Value);

impl Serialize for AsJson {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let Self(value) = self;
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                let (mut list, mut result) = (json.serialize_seq(None)?, Ok(()));
                payload::for_each_element(value, |element| {
                    if result.is_ok() {
                        result = list.serialize_element(&Self(element));
                    }
                });
                result.and_then(|()| list.end())
            }
            ValueKind::Map => {
                let member = |name: Value| (name.to_string(), Self(payload::member(value, &name)));
                json.collect_map(value.try_iter().into_iter().flatten().map(member))
            }
            ValueKind::Number => {
                serde_json::to_value(value).unwrap_or_else(|_| value.to_string().into()).serialize(json)
            }
            _ => value.serialize(json),
        }
    }
}
