//! An effect's ledger. `action` and `order` decide, without I/O; the other modules store.

mod action;
pub mod actions;
mod late;
mod order;
mod outcome;
pub mod pauses;
pub mod receipts;
pub mod replay;
pub mod resources;

pub(crate) use action::WITHDRAWN;
pub use action::{Action, Attempt, Content, Policy, State, Trace};
pub use order::{Claim, Heads, Lead, Role, Stage, Standing};
pub use outcome::{Done, Guarantee, Outcome};
