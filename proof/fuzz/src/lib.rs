//! Checks of the parsers that hooklatch has of its own. Each takes any bytes, and panics if the parser is wrong.
//!
//! `make fuzz` gives the checks to libFuzzer. `tests/seeded.rs` runs the same checks on seeded random changes.

mod bundles;
mod documents;
mod events;
mod forms;
mod senders;
mod signatures;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    /// The inputs to start from, made from the providers' test vectors.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [Target; 5] = [
    Target { name: "json", check: documents::check, seeds: documents::seeds },
    Target { name: "bundle", check: bundles::check, seeds: bundles::seeds },
    Target { name: "signature", check: signatures::check, seeds: signatures::seeds },
    Target { name: "form", check: forms::check, seeds: forms::seeds },
    Target { name: "event", check: events::check, seeds: events::seeds },
];

/// Runs `work`, and checks that it never held more than `limit` bytes of Rust's heap.
#[track_caller]
fn within<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    let mut result = None;
    let peak = allocation_counter::measure(|| result = Some(work())).bytes_max;
    assert!(peak <= limit as u64, "the parser held {peak} bytes, and may hold {limit}");
    result.expect("the work ran")
}
