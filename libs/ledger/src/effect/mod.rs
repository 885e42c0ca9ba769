//! An effect's ledger. [`transact`] is the only code that writes its actions, receipts and resources.

pub mod crashes;
pub mod erasure;
pub mod facts;
pub mod gates;
pub mod lanes;
pub mod pauses;
pub mod queue;
mod read;
pub mod requests;
pub mod search;
mod transact;
mod write;

pub use queue::{Input, Trace};
pub(crate) use read::{Stored, list};
pub use transact::{Answers, Caution, Turn, transact, transact_with};
pub(crate) use write::write;
