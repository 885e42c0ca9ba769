//! A replay plans events again. It adds the actions that are missing, and replaces those that were certainly not done.

use std::collections::{HashMap, HashSet};

use envelope::{Envelope, Key, Replay};
use jiff::Timestamp;
use ledger::{
    Error, Transaction,
    effect::{
        Action, State, actions,
        receipts::{self, Receipt},
        replay::{self, Verdict},
    },
};

use super::Runtime;

const OTHER_VERSION: &str = "this effect claimed another version of the event";

/// Gives the actions to go on with as new ones. The rows that they replace are gone.
pub(super) async fn claim(
    runtime: &Runtime,
    tx: &mut Transaction,
    replay: &Replay,
    mut events: Vec<Receipt<'_>>,
) -> Result<Vec<Action>, Error> {
    let (id, now) = (Key::from_slice(&replay.id).unwrap_or_default(), Timestamp::now());
    let key = |event: &Envelope| event.key().unwrap_or_default();
    let claimed = receipts::fingerprints(tx, &Vec::from_iter(events.iter().map(|receipt| key(receipt.event)))).await?;
    for receipt in &mut events {
        if !replay.replaces_version
            && claimed.get(&key(receipt.event)).is_some_and(|claimed| *claimed != receipt.event.fingerprint())
        {
            receipt.skip(OTHER_VERSION.into());
        }
    }
    let skipped = Vec::from_iter(events.iter().map(|receipt| (key(receipt.event), receipt.skipped.as_deref())));
    let new = replay::claim(tx, id, replay.dry_run, &skipped, now).await?;
    events.retain(|receipt| new.contains(&key(receipt.event)) && receipt.skipped.is_none());
    if !replay.dry_run {
        // An event that the effect never got, such as one in a gap, has its ordinary receipt from now on.
        receipts::claim(tx, &events, now).await?;
        if replay.replaces_version {
            receipts::replace_versions(tx, &events).await?;
        }
    }

    let event_keys = Vec::from_iter(events.iter().map(|receipt| key(receipt.event)));
    let mut seen = HashSet::new();
    let planned =
        Vec::from_iter(events.into_iter().flat_map(|receipt| receipt.actions).filter(|action| seen.insert(action.key)));
    let keys = Vec::from_iter(planned.iter().map(|action| action.key));
    let mut stored: HashMap<_, _> =
        actions::lock_many(tx, &keys, &event_keys).await?.into_iter().map(|action| (action.key, action)).collect();
    let spent = actions::existing(tx, &keys).await?;

    let (mut verdicts, mut going) = (Vec::new(), Vec::new());
    for mut action in planned {
        let old = stored.remove(&action.key);
        let is_redo = replay.redo.iter().any(|key| key == action.key.as_bytes().as_slice());
        let mut verdict = Verdict::of(&action, old.as_ref(), spent.contains(&action.key), is_redo);
        if matches!(verdict, Verdict::Added | Verdict::Replaced | Verdict::Redone) {
            old.iter().for_each(|old| action.succeed(old, verdict == Verdict::Redone));
            going.push(action.clone());
            action.expire(runtime.retries.policy, now);
            verdict = if action.state == State::Pending { verdict } else { Verdict::Blocked };
        }
        verdicts.push((action, verdict));
    }
    // What is left was planned from these events before, and no longer is.
    let mut closed = Vec::from_iter(stored.into_values().filter(|old| old.state != State::Running && !old.in_doubt));
    for action in &mut closed {
        action.stop(State::Dismissed, Some(format!("the replay {id} planned its event again without it")), now);
        verdicts.push((action.clone(), Verdict::Closed));
    }

    replay::record(tx, id, &verdicts).await?;
    if replay.dry_run {
        return Ok(Vec::new());
    }
    actions::update(tx, &closed).await?;
    actions::remove(tx, &Vec::from_iter(going.iter().map(|action| action.key))).await?;
    Ok(going)
}
