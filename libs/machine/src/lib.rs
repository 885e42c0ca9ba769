//! The machine: the only code that changes an action or a resource. It has no I/O, no clock and no SQL.
//!
//! Whatever can happen to an action is a [`Command`]. [`step`] applies one command to a [`Slice`], which is the part of
//! a ledger that the command needs. `ledger::transact` locks and reads the slice, calls `step`, and stores the
//! [`Changes`]. `libs/model` checks the promises on generated sequences of commands.

mod action;
mod commands;
mod fact;
pub mod format_1;
mod gate;
mod guard;
mod lane;
mod order;
mod outcome;
mod policy;
mod reason;
mod receipt;
mod resource;
mod slice;
mod state;

use jiff::Timestamp;

pub use action::{Action, Cause, Finished, Origin, Rule, Tally};
pub use commands::{
    Answer, Command, Refusal,
    attempt::{Attempt, Leased},
    decide::{Choice, Decision},
    erase::Erased,
    plan::{Content, Offer, Plan, Work, is_erased},
    prepare::{Gathered, Preparation},
    replay::{Replay, Replayed, Ruling, Verdict},
    restore::{Forgotten, Mark},
    signal::{Listeners, Note, Signal},
    tie::Reading,
};
pub use fact::{Fact, Followed};
pub use gate::{Conditions, Heard};
pub use guard::Guard;
pub use lane::Lane;
pub use order::{Position, Role, Stage};
pub use outcome::{Done, Guarantee, Outcome};
pub use policy::{Policy, Terms};
pub use reason::{Code, Reason, Text};
pub use receipt::{Receipt, Reception};
pub use resource::Resource;
pub use slice::{Changes, Move, Needs, Slice};
pub use state::{Effect, Ending, Status};

/// Applies one command. After a refusal, the slice is as it was.
pub fn step(slice: &mut Slice, command: Command, policy: &Policy, now: Timestamp) -> Result<Answer, Refusal> {
    use commands::*;
    // Each of these relies on the ledger knowing of every attempt.
    let needs_all_attempts = matches!(
        command,
        Command::Lease(..) | Command::MarkSending(..) | Command::Expire(_) | Command::Decide(..) | Command::Gather(..)
    );
    if slice.is_unverified && needs_all_attempts {
        return Err(Refusal::Unverified);
    }
    let to_mark = restore::to_mark(slice, &command, policy);
    let named = command.action();
    let answer = match command {
        Command::Plan(offer) => plan::plan(slice, offer, policy, now),
        Command::Replay(offer, replay) => replay::replay(slice, offer, &replay, policy, now),
        Command::Gather(key, read_until) => prepare::gather(slice, key, read_until, now),
        Command::Prepare(key, version, preparation) => {
            prepare::prepare(slice, (key, version), preparation, policy, now)
        }
        Command::Lease(key, lease) => attempt::lease(slice, key, lease, policy, now),
        Command::MarkSending(key, lease) => attempt::mark_sending(slice, key, lease),
        Command::Renew(key, lease) => attempt::renew(slice, key, lease, policy, now),
        Command::Report(key, lease, outcome) => attempt::report(slice, key, lease, outcome, policy, now),
        Command::GiveBack(key, lease) => attempt::give_back(slice, key, lease, now),
        Command::Expire(key) => attempt::expire(slice, key, policy, now),
        Command::LookUp(key) => lookup::begin(slice, key, policy, now),
        Command::Found(key, found) => lookup::end(slice, key, found, now),
        Command::AskProvider(key) => tie::ask(slice, key, now),
        Command::ProviderRead(key, reading) => tie::read(slice, key, reading, policy, now),
        Command::Decide(key, choice) => decide::decide(slice, key, &choice, now),
        Command::Import(key) => import::import(slice, key, now),
        Command::Erase(key) => erase::action(slice, key, now),
        Command::EraseValues(key) => erase::values(slice, key),
        Command::Recall { mark, is_last_reading } => restore::recall(slice, &mark, is_last_reading, policy, now),
        Command::Doubt(key, forgotten) => restore::doubt(slice, key, forgotten, policy, now),
    }?;
    // An action that could not be cancelled while it was being sent may have turned out not to have happened.
    named.into_iter().for_each(|key| _ = signal::withdraw_if_cancelled(slice, key, now));
    slice.put_in_order(now);
    if let Some(key) = to_mark.filter(|_| !matches!(answer, Answer::NotLeased | Answer::TooLate)) {
        slice.mark(key);
    }
    Ok(answer)
}
