//! The model test of the machine.
//!
//! A [`Life`] is a generated cast of events, and a sequence of things that happen to one effect. The [`World`] turns each
//! into commands, runs them on a ledger in memory, and plays the destination. The reference, which shares no logic with
//! the machine, watches what the destination gets. The world also keeps a [`Step`] for each transaction, so that the
//! same life can be run on PostgreSQL.

mod life;
mod memory;
mod operator;
mod reference;
mod rest;
mod restore;
mod rules;
mod workflow;
mod world;

pub use life::{Life, lives};
pub use memory::Memory;
pub use world::{Step, World};

/// A broken promise, in words.
pub type Checked<T = ()> = Result<T, String>;

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(fault()) }
}
