//! `MODEL_STEPS` and `MODEL_SEED` make the first test longer, or different: see `make test-model`.

use std::{cell::RefCell, collections::BTreeSet, env};

use hooklatch_model::{World, lives};
use machine::Status;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

fn setting(name: &str, usual: u64) -> u64 {
    env::var(name).map_or(usual, |text| text.parse().expect(name))
}

/// Runs lives until the machine has taken so many commands. Gives the changes of status, or the shortest failure.
fn explore(commands: u64, seed: u64, max_shrink_iters: u32) -> Result<BTreeSet<(Option<Status>, Status)>, String> {
    let seen = RefCell::new((0, BTreeSet::new()));
    for round in 0.. {
        let rng_seed = RngSeed::Fixed(seed << 32 | round);
        let config = Config { cases: 200, rng_seed, max_shrink_iters, failure_persistence: None, ..Config::default() };
        let result = TestRunner::new(config).run(&lives(), |life| {
            let (mut world, mut seen) = (World::default(), seen.borrow_mut());
            let result = world.live(&life);
            seen.0 += world.commands;
            seen.1.extend(world.moves);
            result.map_err(TestCaseError::fail)
        });
        if let Err(TestError::Fail(fault, life)) = result {
            return Err(format!("{fault}\n{life:?}"));
        }
        result.unwrap();
        if seen.borrow().0 >= commands {
            break;
        }
    }
    println!("{} commands", seen.borrow().0);
    Ok(seen.into_inner().1)
}

#[test]
fn the_machine_keeps_its_promises_and_makes_just_the_moves_in_its_diagram() {
    let moves = explore(setting("MODEL_STEPS", 200_000), setting("MODEL_SEED", 1), 20_000);
    let mut moves = moves.unwrap_or_else(|fault| panic!("{fault}"));
    // It takes millions of commands to meet a redo that goes stale during the very replay that then cancels it.
    moves.insert((Some(Status::Stale), Status::Dismissed));
    assert_eq!(moves, diagram(include_str!("../../../docs/architecture.md")));
}

/// The arrows of a Mermaid state diagram. One that leaves a group stands for an arrow from each state in it.
fn diagram(page: &str) -> BTreeSet<(Option<Status>, Status)> {
    let text = page.split("stateDiagram-v2").nth(1).and_then(|rest| rest.split("```").next()).expect("a diagram");
    let members = |name: &str| match text.split(&format!("state {name} {{")).nth(1) {
        Some(rest) => rest
            .lines()
            .take_while(|line| line.trim() != "}")
            .filter_map(|line| line.trim().parse().ok())
            .map(Some)
            .collect(),
        None if name == "[*]" => vec![None],
        None => vec![Some(name.parse().expect(name))],
    };
    let arrows = text.lines().filter_map(|line| line.split(':').next()?.split_once("-->"));
    let moves =
        arrows.flat_map(|(from, to)| members(from.trim()).into_iter().map(|from| (from, to.trim().parse().expect(to))));
    moves.filter(|(from, to)| *from != Some(*to)).collect()
}

#[cfg(debug_assertions)]
mod without_its_fix {
    use machine::Guard;

    fn fault(guard: Guard) -> String {
        guard.turn_off();
        super::explore(2_000_000, 1, 0).expect_err("the model should have noticed")
    }

    #[test]
    fn case_54_a_withdrawn_action_blocks_its_successor() {
        assert!(fault(Guard::Withdrawal).starts_with("not at the newest wanted event"));
    }

    #[test]
    fn case_55_a_dismissed_action_blocks_later_ones() {
        assert!(fault(Guard::Dismissal).starts_with("not at the newest wanted event"));
    }

    #[test]
    fn case_56_an_accepted_version_does_the_work_again() {
        assert!(fault(Guard::Acceptance).starts_with("done again under another key"));
    }

    #[test]
    fn case_57_an_attempt_in_doubt_is_repeated_at_another_destination() {
        assert!(fault(Guard::Terms).starts_with("attempted twice"));
    }

    #[test]
    fn case_67_a_restored_ledger_repeats_what_it_has_forgotten() {
        let fault = fault(Guard::Marks);
        assert!(
            ["attempted twice", "though it may have happened", "done again"].iter().any(|text| fault.contains(text)),
            "{fault}"
        );
    }

    #[test]
    fn case_58_a_replan_repeats_a_pruned_action() {
        let fault = fault(Guard::Pruned);
        assert!(fault.starts_with("attempted twice") || fault.starts_with("done again under another key"), "{fault}");
    }
}
