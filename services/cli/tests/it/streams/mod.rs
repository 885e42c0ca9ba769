//! The stream itself, on every broker.

mod conformance;
mod failures;
mod losses;
mod managed;
mod offsets;
mod permissions;
mod rebalance;
mod security;
mod set_up;
