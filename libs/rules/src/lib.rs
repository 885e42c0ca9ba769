//! What a rule can say about an event: whether it matches, and the values and text made from it. Nothing here does I/O.

mod context;
mod engine;
mod filters;
mod matcher;
mod payload;
mod source;
mod template;

pub use context::{Context, Facts};
pub use engine::{Error, Expression, Lookup, join_identifier};
pub use filters::parse_time;
pub use matcher::Matcher;
pub use minijinja::Value;
pub use template::{Escape, Template};
