//! Workflows: rules that follow, wait for and cancel one another. `docs/workflows.md` has the keys.

mod outline;
mod steps;

pub use outline::check;
pub(crate) use outline::{Outline, Sharing, endings};
pub(crate) use steps::{ITEM, Listened, Results, Steps};
