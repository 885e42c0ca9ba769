//! The program that `run.sh` starts, once for each target. `FUZZ_TARGET` names the target.

#![cfg_attr(feature = "libfuzzer", no_main)]

use std::{env, fs, process, sync::LazyLock};

use hooklatch_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("Set FUZZ_TARGET to one of: {}", Vec::from_iter(TARGETS.iter().map(|target| target.name)).join(" "));
        process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.check)(input));

/// Adds the seeds to the folder that `FUZZ_CORPUS` names, before libFuzzer reads it.
fn write_seeds() {
    let seeds = (TARGET.seeds)();
    let Ok(corpus) = env::var("FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(format!("{corpus}/seed-{index}"), seed).expect("the corpus can be written");
    }
}

/// libFuzzer brings its own `main`. This one lets the file be built and linted without it.
#[cfg(not(feature = "libfuzzer"))]
fn main() {
    eprintln!("This build has no libFuzzer. Run `make fuzz`.");
    process::exit(2)
}
