//! Reads keys into a struct. Serde stops at its first error, so the key at fault is taken out and serde is asked again,
//! until every fault is known. The struct's schema says which keys there are, and what to write in them.

use std::{marker::PhantomData, num::NonZeroU32};

use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use toml::{Table, Value};

use crate::{Fault, Hidden, Secret, Section, Setting};

/// One field of a struct, as its schema describes it.
pub struct Field {
    pub name: String,
    pub is_required: bool,
    pub is_text: bool,
    /// The end of a sentence that starts with "write".
    expected: String,
    example: Option<String>,
}

pub fn fields<T: JsonSchema>() -> Vec<Field> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    let field = |(name, field): (&String, &Json)| Field {
        name: name.clone(),
        is_required: schema["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into())),
        is_text: has_type(field, "string"),
        expected: expected(field),
        example: field["examples"].get(0).map(Json::to_string),
    };
    schema["properties"].as_object().into_iter().flatten().map(field).collect()
}

fn has_type(schema: &Json, name: &str) -> bool {
    schema["type"] == name || schema["type"].as_array().is_some_and(|types| types.contains(&name.into()))
}

fn expected(schema: &Json) -> String {
    let words = schema["enum"].as_array().map(|words| Vec::from_iter(words.iter().filter_map(Json::as_str)).join(", "));
    match (schema["x-write"].as_str(), words) {
        (Some(expected), _) => expected.to_owned(),
        (_, Some(words)) => format!("one of: {words}"),
        _ if schema["format"] == "uri" => "a URL, such as \"https://example.com/path\"".into(),
        _ if has_type(schema, "boolean") => bool::expected(),
        _ if has_type(schema, "string") => String::expected(),
        _ if has_type(schema, "integer") && schema["minimum"] == 1 => NonZeroU32::expected(),
        _ if has_type(schema, "integer") || has_type(schema, "number") => "a number, without quotes".into(),
        _ if has_type(schema, "array") => format!("a list in [ ], each entry {}", expected(&schema["items"])),
        _ => "a value of another kind".into(),
    }
}

/// Settings of which some are still to be read from the environment or from files.
pub struct Deferred<T> {
    values: Table,
    secrets: Vec<(Field, Secret)>,
    result: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Deferred<T> {
    pub fn resolve(&self) -> Result<T, Fault> {
        let mut values = self.values.clone();
        for (field, secret) in &self.secrets {
            values.insert(field.name.clone(), secret.resolve()?.expose().into());
        }
        parse(values).map_err(|key| {
            let found = self.secrets.iter().find(|(field, _)| Some(&field.name) == key.as_ref());
            let (field, secret) = found.or(self.secrets.first()).expect("all else was checked when the file was read");
            secret.unusable(format_args!("write {}", field.expected))
        })
    }
}

/// The error is the key at fault, if it is about one. Serde's own message is dropped, as it can quote a secret.
fn parse<T: DeserializeOwned>(values: Table) -> Result<T, Option<String>> {
    serde_path_to_error::deserialize(Value::Table(values)).map_err(|error| match error.path().iter().next() {
        Some(serde_path_to_error::Segment::Map { key }) => Some(key.clone()),
        _ => None,
    })
}

impl Section<'_> {
    /// Reads the keys that are fields of `T`. A key at fault gets its default, if it has one, so that reading can go on.
    pub fn read<T: DeserializeOwned + JsonSchema>(&self) -> Option<T> {
        self.check::<T>(&fields::<T>()).1
    }

    /// The same, where any text may be given as a secret.
    pub fn read_deferred<T: DeserializeOwned + JsonSchema>(&self) -> Option<Deferred<T>> {
        let is_secret = |field: &Field| field.is_text && self.value(&field.name).is_some_and(Value::is_table);
        let (secret, plain): (Vec<_>, Vec<_>) = fields::<T>().into_iter().partition(is_secret);
        let (values, settings) = self.check::<T>(&plain);
        let read = |field: Field| self.secret(&field.name, Hidden::parse).map(|secret| (field, secret));
        let secrets: Vec<_> = Vec::from_iter(secret.into_iter().map(read)).into_iter().collect::<Option<_>>()?;
        let is_whole = settings.is_some() || !(secrets.is_empty() || self.has_faults());
        is_whole.then_some(Deferred { values, secrets, result: PhantomData })
    }

    /// Gives the values that are not at fault, and the struct if those are enough for it.
    fn check<T: DeserializeOwned>(&self, fields: &[Field]) -> (Table, Option<T>) {
        let mut values = Table::new();
        for Field { name, is_required, expected, example, .. } in fields {
            match (self.value(name), example) {
                (Some(value @ Value::String(_)), _) => match String::from_toml(value) {
                    Some(text) => _ = values.insert(name.clone(), text.into()),
                    None => self.unusable(name, value, expected),
                },
                (Some(value), _) => _ = values.insert(name.clone(), value.clone()),
                (None, _) if !is_required => {}
                (None, Some(example)) => {
                    self.fault(name, "is missing", format_args!("add a line such as `{name} = {example}`"))
                }
                (None, None) => self.fault(name, "is missing", format_args!("add `{name}`, as {expected}")),
            }
        }
        loop {
            let key = match parse(values.clone()) {
                Ok(settings) => return (values, Some(settings)),
                Err(key) => key,
            };
            let field = fields.iter().find(|field| Some(&field.name) == key.as_ref());
            match field.and_then(|field| Some((field, values.remove(&field.name)?))) {
                Some((field, value)) => self.unusable(&field.name, &value, &field.expected),
                None => return (values, None),
            }
        }
    }
}
