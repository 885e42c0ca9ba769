//! What the crash campaign and the benchmark share: a provider's side of a delivery, and hooklatch as a user runs it.

mod broker;
mod installation;
mod processes;
mod provider;
mod verdict;

pub use broker::{Broker, BrokerKind};
pub use installation::Installation;
pub use processes::children;
pub use provider::{Connection, SECRET};
pub use verdict::{Arrival, Expected, Harm, Verdict, judge, verdict_table};

/// A number that looks random, and is the same whenever it is made from `number`. This is SplitMix64's last step.
pub fn scramble(number: u64) -> u64 {
    let mixed = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

/// Unix seconds.
pub fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
