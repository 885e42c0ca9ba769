//! A short run of every check, on the same inputs each time.

use hooklatch_fuzz::{TARGETS, Target};
use rand::{prelude::*, rngs::Xoshiro256PlusPlus};

const ROUNDS: usize = 2000;

/// Pieces that mean something to one of the parsers, with `|` between them.
const PIECES: &str =
    "\"|\\|\\ud800|\\u0000|[|]|{|}|[]|,|:| |\n|-|1e999|99999999999999999999|null|é|\u{feff}|%|%ff|+|&|=|;|.|\0";

/// Replaces a few bytes with one of the pieces, a random byte, a part of `other`, or nothing.
fn change(input: &mut Vec<u8>, other: &[u8], random: &mut impl Rng) {
    let start = random.random_range(0..=input.len());
    let end = input.len().min(start + random.random_range(0..3));
    let new = match random.random_range(0..4) {
        0 => PIECES.split('|').choose(random).unwrap().into(),
        1 => vec![random.random()],
        2 => other.iter().copied().skip(random.random_range(0..=other.len())).take(24).collect(),
        _ => Vec::new(),
    };
    input.splice(start..end, new);
}

#[test]
fn every_check_passes_on_its_seeds_and_on_seeded_changes_to_them() {
    for Target { name, check, seeds } in &TARGETS {
        let (seeds, mut random) = (seeds(), Xoshiro256PlusPlus::seed_from_u64(1));
        let changed = (0..ROUNDS).map(|_| {
            let mut input = seeds.choose(&mut random).unwrap().clone();
            for _ in 0..random.random_range(1..4) {
                change(&mut input, seeds.choose(&mut random).unwrap(), &mut random);
            }
            input
        });
        for input in seeds.iter().cloned().chain(changed) {
            let passed = std::panic::catch_unwind(|| check(&input)).is_ok();
            assert!(passed, "the {name} check fails on b\"{}\"", input.escape_ascii());
        }
    }
}
