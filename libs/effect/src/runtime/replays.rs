//! A replay plans events again. It adds the actions that are missing, and replaces those that were certainly not done.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use envelope::{Envelope, Key, Replay};
use jiff::Timestamp;
use ledger::{
    Error, Transaction, column,
    effect::{
        Action, State, actions,
        receipts::{self, Receipt},
        replay::{self, Verdict},
    },
};

use super::{BEFORE_HISTORY, Runtime};

fn key(event: &Envelope) -> Key {
    event.key().unwrap_or_default()
}

fn is_among(keys: &[Bytes], key: Key) -> bool {
    keys.iter().any(|listed| listed == key.as_bytes().as_slice())
}

/// The actions that the events have already: each one's key and rule, and whether it is unfinished.
type Earlier = HashMap<Key, Vec<(Key, String, bool)>>;

/// Gives the actions to go on with as new ones. The rows that they replace are gone. Before `horizon`, the ledger may
/// have forgotten what it did.
pub(super) async fn claim(
    runtime: &Runtime,
    tx: &mut Transaction,
    replay: &Replay,
    mut events: Vec<Receipt<'_>>,
    horizon: Timestamp,
) -> Result<Vec<Action>, Error> {
    let (id, now) = (Key::from_slice(&replay.id).unwrap_or_default(), Timestamp::now());
    let event_keys = column(&events, |receipt| key(receipt.event));
    let (claimed, mut earlier) = (receipts::fingerprints(tx, &event_keys).await?, Earlier::new());
    for (event, action, rule, is_unfinished) in actions::of_events(tx, &event_keys).await? {
        earlier.entry(event).or_default().push((action, rule, is_unfinished));
    }
    for receipt in &mut events {
        let is_other = claimed.get(&key(receipt.event)).is_some_and(|claimed| *claimed != receipt.event.fingerprint());
        if is_other && !replay.replaces_version {
            receipt.skip("this effect claimed another version of the event".into());
        }
        narrow(receipt, replay, earlier.get(&key(receipt.event)).map_or(&[], Vec::as_slice), horizon);
    }
    let skipped = column(&events, |receipt| (key(receipt.event), receipt.skipped.as_deref()));
    let new = replay::claim(tx, id, replay.dry_run, &skipped, now).await?;
    events.retain(|receipt| new.contains(&key(receipt.event)) && receipt.skipped.is_none());
    if !replay.dry_run {
        // An event that the effect never got, such as one in a gap, has its ordinary receipt from now on.
        receipts::claim(tx, &events, now).await?;
        if replay.replaces_version {
            receipts::replace_versions(tx, &events).await?;
        }
    }

    let (event_keys, mut seen) = (column(&events, |receipt| key(receipt.event)), HashSet::new());
    let planned =
        Vec::from_iter(events.into_iter().flat_map(|receipt| receipt.actions).filter(|action| seen.insert(action.key)));
    let keys = Vec::from_iter(planned.iter().flat_map(|action| [Some(action.key), action.failure_key]).flatten());
    let stored =
        actions::lock_many(tx, &keys, &event_keys).await?.into_iter().map(|action| (action.key, action)).collect();
    let ledger = Known { stored, spent: actions::existing(tx, &keys).await?.into_keys().collect(), earlier };

    let (mut verdicts, mut going) = (Vec::new(), Vec::new());
    for mut action in planned {
        let mut verdict = ledger.verdict(&action, replay);
        if matches!(verdict, Verdict::Added | Verdict::Replaced | Verdict::Redone) {
            ledger.stored.get(&action.key).iter().for_each(|old| action.succeed(old, verdict == Verdict::Redone));
            going.push(action.clone());
            action.expire(runtime.retries.policy, now);
            verdict = if action.state == State::Pending { verdict } else { Verdict::Blocked };
        }
        verdicts.push((action, verdict));
    }
    let mut closed = ledger.unwanted(&verdicts, replay);
    for action in &mut closed {
        action.withdraw(id, now);
        verdicts.push((action.clone(), Verdict::Closed));
    }

    replay::record(tx, id, &verdicts).await?;
    if replay.dry_run {
        return Ok(Vec::new());
    }
    actions::update(tx, &closed).await?;
    actions::remove(tx, &column(&going, |action| action.key)).await?;
    Ok(going)
}

/// Keeps to the rules of the actions that a person chose, and for an old event to those with unfinished work.
fn narrow(receipt: &mut Receipt, replay: &Replay, earlier: &[(Key, String, bool)], horizon: Timestamp) {
    let is_old = receipt.event.received() < horizon;
    let open = Vec::from_iter(earlier.iter().filter(|(key, _, is_unfinished)| match replay.only.is_empty() {
        true => *is_unfinished,
        false => is_among(&replay.only, *key),
    }));
    if is_old && open.is_empty() {
        receipt.skip(BEFORE_HISTORY.into());
    } else if is_old || !replay.only.is_empty() {
        let is_open = |action: &Action| {
            open.iter().any(|(key, rule, _)| {
                *rule == action.rule || [Some(action.key), action.failure_key].contains(&Some(*key))
            })
        };
        receipt.actions.retain(is_open);
    }
}

/// What the ledger has for the events and keys of one batch.
struct Known {
    stored: HashMap<Key, Action>,
    spent: HashSet<Key>,
    earlier: Earlier,
}

impl Known {
    fn verdict(&self, action: &Action, replay: &Replay) -> Verdict {
        let old = self.stored.get(&action.key);
        // A person who closed the rule's dead letter has spoken for whatever the rule would have done.
        let is_closed = |letter: &&Action| {
            letter.state.is_finished() && !letter.is_withdrawn() && !is_among(&replay.redo, letter.key)
        };
        let closed_letter = action.failure_key.and_then(|key| self.stored.get(&key)).filter(is_closed);
        let has_work = || {
            self.earlier
                .get(&action.event_key)
                .into_iter()
                .flatten()
                .any(|(key, rule, _)| *rule == action.rule && *key != action.key)
        };
        match old {
            None if closed_letter.is_some() => Verdict::Finished,
            // A rule that is broken today says nothing against what it planned before.
            _ if action.content.input.is_none() && old.is_none_or(Action::is_withdrawn) && has_work() => {
                Verdict::Blocked
            }
            _ => Verdict::of(action, old, self.spent.contains(&action.key), is_among(&replay.redo, action.key)),
        }
    }

    /// What was planned from these events before, was certainly not done, and no longer is planned.
    fn unwanted(self, planned: &[(Action, Verdict)], replay: &Replay) -> Vec<Action> {
        let keys = HashSet::<_>::from_iter(planned.iter().map(|(action, _)| action.key));
        let failed =
            Vec::from_iter(planned.iter().map(|(action, _)| action).filter(|action| action.content.input.is_none()));
        let is_unwanted = |old: &Action| {
            let is_idle = !old.state.is_finished() && old.state != State::Running && !old.in_doubt;
            let has_failed = failed.iter().any(|letter| (letter.event_key, &letter.rule) == (old.event_key, &old.rule));
            is_idle
                && !keys.contains(&old.key)
                && !has_failed
                && (replay.only.is_empty() || is_among(&replay.only, old.key))
        };
        self.stored.into_values().filter(is_unwanted).collect()
    }
}
