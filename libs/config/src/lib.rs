//! Loads the configuration file. Each crate reads its own settings from a [`Section`]: plain ones as a struct, with
//! [`Section::read`], and secrets, expressions and templates key by key.
//!
//! Reading never stops at a fault: it is recorded, the reader gets `None` and goes on, and
//! [`Document::finish`] lists them all, along with every key that nobody asked for. No message repeats a value
//! that could be a secret.

mod document;
mod fault;
mod name;
mod secret;
mod section;
mod setting;
mod typed;

pub use document::Document;
pub use fault::{Fault, Faults};
pub use name::{Name, Named};
pub use secret::{Hidden, Identity, Secret};
pub use section::Section;
pub use setting::{Id, Listen, Period, Rate, Setting, Size};
pub use typed::{Deferred, Field, fields};
