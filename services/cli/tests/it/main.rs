//! The `hooklatch` binary against real servers. A test named `case_N` shows row N of the design's cases.

mod commands;
mod core;
mod effects;
mod operate;
mod production;
mod providers;
mod recovery;
mod rig;
mod streams;
mod upgrade;
mod workflows;
