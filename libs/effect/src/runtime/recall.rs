//! An effect's part in recovering from a restore. `libs/consumer/src/recovery.rs` has the whole.

use consumer::{Findings, in_time};
use envelope::{Envelope, Origin};
use jiff::Timestamp;
use ledger::{
    Error, Ledger, Transaction, column,
    effect::{
        erasure, queue,
        requests::{self, Erasure, Request},
    },
    erasures::{self, Tombstones},
    manifest,
    marks::Mark,
    restores::{self, Recovered},
    transact,
};
use machine::{Command, Forgotten, Policy};

use super::{Runtime, transactional::Apply};
use crate::Fact;

pub(super) async fn marks(
    ledger: &Ledger,
    policy: &Policy,
    marks: &[Mark],
    is_last_reading: bool,
) -> Result<Recovered, Error> {
    let (now, mut recovered, mut commands) = (Timestamp::now(), Recovered::default(), Vec::new());
    ledger.add_partitions(now).await?;
    let mut tx = ledger.begin().await?;
    for mark in marks {
        match mark {
            Mark::Action(mark) => commands.push(Command::Recall { mark: Box::new(mark.clone()), is_last_reading }),
            Mark::Imported(key) => commands.push(Command::Import(*key)),
            // The ledger has forgotten the erasure, so all that it has of the person is from before that.
            Mark::Erased(person, at) if erasures::add(&mut tx, person.subject, *at).await? => {
                let (turn, found) = erasure::erase(tx, person.subject, &[], policy, now).await?;
                (_, tx) = turn.store().await?;
                requests::add(&mut tx, &Request::Erase(Erasure::new(person, &found)), false).await?;
                recovered.has_forgotten = true;
            }
            Mark::Decision(decision) if decision.recall(&mut tx).await? => {
                recovered.decisions += 1;
                // Rows for the effect's own tables are content, so they are not on the stream.
                recovered.lost_imports += i64::from(decision.decision == "import" && !decision.subjects.is_empty());
            }
            Mark::Start(source, at) => recovered.has_forgotten |= manifest::recall_start(&mut tx, source, *at).await?,
            Mark::Erased(..) | Mark::Decision(_) => {}
        }
    }
    let (answers, slice) = transact(tx, commands, policy, now).await?.commit().await?;
    let is_finishing =
        |change: &&machine::Move| change.to.is_finished() && change.from.is_some_and(|from| !from.is_finished());
    recovered.finished_actions = slice.changes().moves.iter().filter(is_finishing).count() as i64;
    recovered.has_forgotten |= recovered.decisions > 0 || answers.iter().any(Result::is_ok);
    Ok(recovered)
}

/// Gives the effect the facts of its own kinds among some events that a recovery reads.
pub(super) async fn own_facts(
    runtime: &Runtime,
    effect: &dyn Apply,
    tx: &mut Transaction,
    events: &[Envelope],
) -> Result<(), Error> {
    let is_own = |event: &&Envelope| {
        (&event.source, event.origin()) == (&runtime.facts_source, Origin::Fact)
            && runtime.announced.contains(&event.event_type.as_str())
    };
    let own = Vec::from_iter(events.iter().filter(is_own));
    if own.is_empty() {
        return Ok(());
    }
    let erased = Tombstones::of(tx, &Vec::from_iter(own.iter().filter_map(|fact| fact.subject()))).await?;
    let facts = Vec::from_iter(own.into_iter().filter(|fact| !erased.cover(fact)).filter_map(Fact::of));
    Ok(effect.recall(tx, &facts).await?)
}

pub(super) async fn doubt(ledger: &Ledger, policy: &Policy, findings: Findings) -> Result<i64, Error> {
    let rekeyed_at = in_time(async { manifest::versions_raised_at(&mut ledger.begin().await?).await }).await?;
    let forgotten = Forgotten { since: findings.restored_to, blind_until: findings.blind_until, rekeyed_at };
    let page = |after| async move {
        let mut tx = ledger.begin().await?;
        // Once another replica has ended the recovery, the work that waits is no longer the restored ledger's.
        if !restores::hold(&mut tx).await? {
            return Ok(None);
        }
        let keys = queue::page(&mut tx, after, forgotten.since.is_none()).await?;
        let commands = column(&keys, |key| Command::Doubt(*key, forgotten));
        transact(tx, commands, policy, Timestamp::now()).await?.commit().await?;
        Ok(keys.last().copied())
    };
    let mut after = None;
    while let Some(last) = ledger::retry_races(|| in_time(page(after))).await? {
        after = Some(last);
    }
    in_time(async { queue::forgotten(&mut ledger.begin().await?).await }).await
}
