//! The ledgers. PostgreSQL, not the stream, is the authority on what has been done.
//!
//! A consumer commits its claim and only then acknowledges. A crash before the commit leaves nothing, and the batch
//! comes again. A crash after it brings the batch again too, and the ledger finds that it has the keys.
//!
//! A ledger has three kinds of table. **Keys** say what has been claimed, and where its record is. **Work** is what is
//! unfinished. **History** is what has happened, in partitions that are dropped whole.
//!
//! A transaction reads in one statement and writes in one. It inserts new keys without `on conflict`: if a rival has
//! inserted one meanwhile, it fails as a whole, and is made again. To keep clear of deadlocks, it takes rows in the order
//! of their keys.

mod connection;
pub mod effect;
pub mod erasures;
mod error;
pub mod inbox;
pub mod journal;
pub mod manifest;
pub mod marks;
pub mod names;
pub mod restores;
pub mod retention;
mod schema;
pub mod search;
mod settings;
pub mod slot;
mod statement;
pub mod upgrade;
mod values;

pub use connection::{Ledger, Transaction};
pub use effect::transact;
pub use error::{Error, describe, retry_races, sqlstate};
pub use retention::Retention;
pub use schema::{Schema, Step, patiently};
pub use settings::Settings;
pub use statement::Statement;
pub use values::{Time, clean, clean_json};

/// One column of a batch, to bind as an array.
pub fn column<'a, Row, T>(rows: &'a [Row], value: impl FnMut(&'a Row) -> T) -> Vec<T> {
    rows.iter().map(value).collect()
}
