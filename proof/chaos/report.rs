//! The result of one run, or the sum of several.

use std::{collections::BTreeMap, fmt, time::Duration};

use hooklatch_proof::{Verdict, verdict_table};

use crate::faults::Kind;

#[derive(Default)]
pub struct Report {
    /// Those that were answered 200, and the attempts that were not.
    pub deliveries: u64,
    pub refusals: u64,
    /// By kind, the faults that struck.
    pub faults: BTreeMap<String, usize>,
    /// The tries that did not strike, and were repeated.
    pub misses: usize,
    pub time: Duration,
    /// By destination.
    pub verdicts: BTreeMap<&'static str, Verdict>,
}

impl Report {
    pub fn count(&mut self, kind: Kind) {
        let name = format!("{kind:?}");
        *self.faults.entry(name.split('(').next().unwrap_or_default().to_owned()).or_default() += 1;
    }

    pub fn add(&mut self, run: Self) {
        self.deliveries += run.deliveries;
        self.refusals += run.refusals;
        self.misses += run.misses;
        self.time += run.time;
        for (kind, count) in run.faults {
            *self.faults.entry(kind).or_default() += count;
        }
        for (name, verdict) in run.verdicts {
            let sum = self.verdicts.entry(name).or_default();
            sum.expected += verdict.expected;
            sum.unknown += verdict.unknown;
            sum.unknown_and_absent += verdict.unknown_and_absent;
            sum.findings.extend(verdict.findings);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { deliveries, refusals, faults, misses, time, verdicts } = self;
        let (struck, seconds) = (faults.values().sum::<usize>(), time.as_secs());
        writeln!(out, "{deliveries} deliveries answered 200, and {refusals} attempts that were not, in {seconds} s")?;
        writeln!(out, "{struck} faults struck, after {misses} tries that missed: {faults:?}")?;
        write!(out, "{}", verdict_table(verdicts))
    }
}
