//! Locks and reads a slice.

use std::collections::{HashMap, HashSet};

use envelope::{DecisionId, EffectKey, EventKey, Key, ReplayId, ResourceKey, SignalKey, SubjectKey};
use jiff::Timestamp;
use machine::{
    Action, Cause, Effect, Ending, Finished, Heard, Listeners, Needs, Origin, Reason, Receipt, Reception, Resource,
    Rule, Slice, Status, Tally, Text, Verdict,
};
use serde::{Deserialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};

use super::search;
use crate::{Error, Statement, Time, Transaction, column, erasures::Tombstones, manifest, slot};

/// Where the ledger has the things of a slice, which is what the writer needs in order to move them.
#[derive(Default)]
pub(crate) struct Stored {
    pub keys: HashMap<Key, StoredKey>,
    /// Keys that were imported just as their event was claimed, and so are in their own slot as well as in their action's.
    pub imported_too: HashSet<Key>,
}

impl Stored {
    pub fn is_work(&self, key: EffectKey) -> bool {
        self.keys.get(&key).is_some_and(|key| !key.is_finished)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct StoredKey {
    pub slot: Key,
    /// Whether it points into the history.
    pub is_finished: bool,
}

pub(super) async fn slice(
    tx: &mut Transaction,
    mut needs: Needs,
    rules_hash: Option<Key>,
) -> Result<(Slice, Stored), Error> {
    if !needs.replays.is_empty() {
        // A replay's verdicts depend on its earlier ones, so two processes must not work on one replay at once.
        let lock = tx.query(
            "select pg_advisory_xact_lock(hashtext('{schema}'), hashtext(id::text)) from (select unnest($1) as id order by 1) ids",
        );
        lock.bind(&needs.replays).execute(&mut **tx).await?;
    }
    // Each round keeps its locks, so a second finds everything fresh, or adds what the first has shown to be needed.
    for _ in 0..8 {
        let row = statement(&needs).fetch(tx).await?;
        manifest::check(tx, &row, rules_hash).await?;
        let (slice, stored, is_fresh) = assemble(&row, &needs)?;
        let imported: Vec<EffectKey> = row.try_get("imported")?;
        needs.unlikely_actions.retain(|key| !imported.contains(key));
        needs.actions.extend(&imported);
        if slice.find_more_needs(&mut needs) || !is_fresh || !imported.is_empty() {
            continue;
        }
        let is_lost = |key: &&EffectKey| !stored.keys.contains_key(key) && !needs.event_ids.contains_key(key);
        let found = search::event_ids(tx, &Vec::from_iter(needs.actions.iter().filter(is_lost).copied())).await?;
        if found.is_empty() {
            return Ok((slice, stored));
        }
        needs.event_ids.extend(found.into_iter().map(|(key, id)| (*key, id.into())));
    }
    Err(Error::Race)
}

fn slot_in(needs: &Needs, key: Key) -> Option<Key> {
    needs.event_ids.get(&key).map(|id| slot::of(id, key))
}

fn has_records(needs: &Needs) -> bool {
    !(needs.actions.is_empty() && needs.resources.is_empty() && needs.receipts.is_empty())
}

fn statement(needs: &Needs) -> Statement {
    let mut read = Statement::default();
    manifest::select(&mut read);
    read.select(include_str!("../../sql/effect/obstacles_read.sql"));
    Tombstones::select(&mut read, &needs.subjects);
    read.select(include_str!("../../sql/effect/claims_read.sql"));
    read.bind(column(&needs.claims, |event| slot_in(needs, **event))).bind(&needs.unlikely_actions);
    // Before the resources and actions, which is the order of the locks.
    if !needs.signals.is_empty() {
        read.with(include_str!("../../sql/effect/signals_lock.sql")).bind(&needs.signals);
        read.select(include_str!("../../sql/effect/signals_read.sql")).bind(&needs.given);
    }
    if has_records(needs) {
        read.with(include_str!("../../sql/effect/slice_lock.sql"))
            .select(include_str!("../../sql/effect/slice_read.sql"));
        // An action's key may be a business key, or one that is made from its event's ID.
        let of_actions = needs.actions.iter().flat_map(|key| [Some(**key), slot_in(needs, **key)]);
        let slots = of_actions.chain(needs.receipts.iter().map(|event| slot_in(needs, **event))).flatten();
        read.bind(&needs.actions).bind(&needs.resources).bind(Vec::from_iter(slots));
    }
    if !needs.replays.is_empty() {
        read.select(include_str!("../../sql/effect/replays_read.sql"));
        read.bind(&needs.replays).bind(&needs.receipts).bind(&needs.actions);
    }
    read
}

/// Also gives whether all of it is fresh.
fn assemble(row: &PgRow, needs: &Needs) -> Result<(Slice, Stored, bool), Error> {
    let (mut slice, mut stored, mut is_fresh) = (Slice::default(), Stored::default(), true);
    slice.is_paused = row.try_get("is_paused")?;
    slice.is_unverified = !row.try_get::<bool, _>("is_verified")?;
    slice.blind_until = row.try_get::<Option<Time>, _>("blind_until")?.map(|time| time.0);
    slice.being_erased.extend(row.try_get::<Vec<SubjectKey>, _>("being_erased")?);
    slice.tombstones = Tombstones::from_row(row)?.0;
    let claimed = HashSet::<_>::from_iter(row.try_get::<Vec<Key>, _>("claimed")?.into_iter().map(slot::end));
    slice.claimed.extend(needs.claims.iter().filter(|event| claimed.contains(&slot::end(***event))));
    if !needs.replays.is_empty() {
        slice.replayed.extend(list::<(ReplayId, EventKey)>(row, "replayed")?);
        for (replay, action, verdict) in list::<(ReplayId, EffectKey, Verdict)>(row, "verdicts")? {
            let counted = slice.verdicts.entry((replay, action)).or_insert(verdict);
            *counted = verdict.max(*counted);
        }
    }
    if !needs.signals.is_empty() {
        for LockedSignal { key, heard, actions, is_fresh: is_same } in list(row, "signals")? {
            is_fresh &= is_same;
            slice.signals.insert(key, Listeners { heard, actions });
        }
    }
    if !has_records(needs) {
        return Ok((slice, stored, is_fresh));
    }

    for locked in list::<LockedResource>(row, "resources")? {
        is_fresh &= locked.is_fresh;
        slice.resources.insert(locked.key, locked.state);
    }
    for action in list::<Action>(row, "work")? {
        stored.keys.insert(*action.key(), StoredKey { slot: slot::of_action(action.origin()), is_finished: false });
        slice.add(action);
    }
    let events = HashSet::<_>::from_iter(needs.receipts.iter().map(|event| **event));
    let asked = events.iter().copied().chain(needs.actions.iter().map(|key| **key));
    let (asked, mut keys) = (HashMap::<_, _>::from_iter(asked.map(|key| (slot::end(key), key))), list(row, "keys")?);
    keys.sort_by_key(|key: &LockedKey| key.row.is_none());
    for LockedKey { slot, is_finished, is_fresh: is_same, row } in keys {
        let key = asked[&slot::end(slot)];
        if stored.keys.get(&key).is_some_and(|known| known.slot != slot) {
            stored.imported_too.insert(key);
            slice.spent.insert(key.into());
            continue;
        }
        // An unfinished action that was not in `work` has finished while this statement waited for it.
        is_fresh &= is_same && is_finished != stored.keys.contains_key(&key);
        stored.keys.insert(key, StoredKey { slot, is_finished });
        match row {
            Some(row) if events.contains(&key) => {
                slice.receipts.extend(row.receipt().map(|receipt| (key.into(), receipt)))
            }
            Some(row) => row.action().into_iter().for_each(|action| slice.add(action)),
            None if is_finished && !events.contains(&key) => _ = slice.spent.insert(key.into()),
            None => {}
        }
    }
    Ok((slice, stored, is_fresh))
}

/// A column that has a JSON list, or null for an empty one.
pub(crate) fn list<T: DeserializeOwned>(row: &PgRow, name: &str) -> Result<Vec<T>, Error> {
    let json = row.try_get_unchecked::<Option<&str>, _>(name)?;
    Ok(json.map(serde_json::from_str).transpose()?.unwrap_or_default())
}

#[derive(Deserialize)]
struct LockedResource {
    key: ResourceKey,
    state: Resource,
    is_fresh: bool,
}

#[derive(Deserialize)]
struct LockedSignal {
    key: SignalKey,
    heard: Option<Heard>,
    actions: Vec<EffectKey>,
    is_fresh: bool,
}

#[derive(Deserialize)]
struct LockedKey {
    slot: Key,
    is_finished: bool,
    is_fresh: bool,
    row: Option<HistoryRow>,
}

/// The columns of the half that a row does not have are null.
#[derive(Deserialize)]
struct HistoryRow {
    event_key: EventKey,
    source: String,
    event_id: String,
    subject_key: Option<SubjectKey>,

    fingerprint: Option<Key>,
    claimed_at: Option<Timestamp>,
    outcome: Option<Reception>,
    actions: Option<Vec<EffectKey>>,
    receipt_reason_data: Option<Reason>,

    effect_key: Option<EffectKey>,
    resource: Option<ResourceKey>,
    created_at: Option<Timestamp>,
    first_attempt_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    rule_version: Option<u32>,
    version: Option<u32>,
    attempts: Option<u32>,
    redone: Option<u32>,
    has_business_key: Option<bool>,
    is_replayed: Option<bool>,
    in_doubt: Option<bool>,
    has_redo: Option<bool>,
    state: Option<Status>,
    rule: Option<String>,
    revision: Option<String>,
    item: Option<String>,
    reason_data: Option<Reason>,
    owner: Option<Text>,
    last_decision: Option<DecisionId>,
    marks: Option<u32>,
    destination_id: Option<Text>,
    change: Option<String>,
}

impl HistoryRow {
    fn receipt(self) -> Option<Receipt> {
        let subject = self.subject_key.filter(|_| self.outcome == Some(Reception::Failed));
        Some(Receipt {
            event: Cause { key: self.event_key, source: self.source, id: self.event_id, subject },
            fingerprint: self.fingerprint?,
            claimed_at: self.claimed_at?,
            outcome: self.outcome?,
            reason: self.receipt_reason_data,
            actions: self.actions.unwrap_or_else(|| Vec::from_iter(self.effect_key)),
        })
    }

    fn action(self) -> Option<Action> {
        let origin = Origin {
            key: self.effect_key?,
            event: Cause { key: self.event_key, source: self.source, id: self.event_id, subject: self.subject_key },
            rule: Rule { name: self.rule?, version: self.rule_version?, revision: self.revision? },
            item: self.item.unwrap_or_default(),
            resource: self.resource,
            has_business_key: self.has_business_key?,
            is_replayed: self.is_replayed?,
            created_at: self.created_at?,
        };
        let tally = Tally {
            version: self.version?,
            attempts: self.attempts?,
            first_attempt_at: self.first_attempt_at,
            redone: self.redone?,
            has_redo: self.has_redo?,
            owner: self.owner,
            last_decision: self.last_decision,
            marks: self.marks.unwrap_or_default(),
        };
        let effect = Effect { destination_id: self.destination_id, change: self.change };
        let (status, at, in_doubt) = (self.state?, self.finished_at?, self.in_doubt?);
        Some(
            Finished { origin, tally, ending: Ending { status, at, reason: self.reason_data, in_doubt, effect } }
                .into(),
        )
    }
}
