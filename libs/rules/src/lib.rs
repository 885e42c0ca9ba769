//! What a rule can say about an event: whether it matches, and the values and text made from it. Nothing here does I/O.

mod context;
mod engine;
mod filters;
mod matcher;
mod payload;

pub use context::{Context, Facts};
pub use engine::{Error, Expression, Lookup, Template};
pub use filters::parse_time;
pub use matcher::Matcher;
pub use minijinja::{Value, value::ValueKind};

/// A value as JSON. An integer past 64 bits becomes a string, so that it keeps every digit.
pub fn to_json(value: &Value) -> Result<serde_json::Value, Error> {
    let members = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => members().map(|element| to_json(&element)).collect(),
        ValueKind::Map => {
            members().map(|name| Ok((name.to_string(), to_json(&value.get_item(&name).unwrap_or_default())?))).collect()
        }
        ValueKind::Number => Ok(serde_json::to_value(value).unwrap_or_else(|_| value.to_string().into())),
        _ => serde_json::to_value(value).map_err(|error| Error(error.to_string())),
    }
}
