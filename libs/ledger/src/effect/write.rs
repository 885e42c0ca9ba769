//! Stores what the machine has changed in a slice. Nothing here decides anything about an action.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use envelope::{EffectKey, Envelope, Key, Message};
use jiff::Timestamp;
use machine::{Action, Changes, Content, Reason, Receipt, Slice, Text};
use serde::Serialize;

use super::{Stored, Trace, search};
use crate::{Ledger, Statement, Time, column, journal::Counts, marks, slot, statement::Rows};

/// A row of `history`.
struct Filed<'a> {
    at: Time,
    receipt: Option<&'a Receipt>,
    action: Option<&'a Action>,
}

/// A row of `keys`.
struct Pointer {
    key: Key,
    slot: Key,
    filed_at: Option<Time>,
    is_kept: bool,
}

pub(crate) fn write(write: &mut Statement, ledger: &Ledger, slice: &Slice, stored: &Stored, now: Timestamp) {
    let changes = slice.changes();
    let actions = changes.actions.iter().filter_map(|key| slice.action(*key));
    let (finished, unfinished): (Vec<_>, Vec<_>) = actions.partition(|action| action.status().is_finished());
    let history = file(ledger, slice, &finished, now);

    keys(write, &history, &unfinished, changes, stored, now);
    self::history(write, &history);
    let filed = history.iter().filter_map(|row| Some((row.action?.origin(), row.at.0)));
    search::add(write, filed.filter(|(origin, _)| !origin.has_business_key).map(|(origin, at)| (origin.key, at)));
    work(write, &unfinished, changes);
    let left_work = finished.iter().map(|action| action.key()).filter(|key| stored.is_work(*key));
    if let left_work @ [_, ..] = &Vec::from_iter(left_work)[..] {
        write.with(
            "finished as (delete from {schema}.work where effect_key = any ($1)),
             emptied as (delete from {schema}.contents where effect_key = any ($1))",
        );
        write.bind(left_work);
    }
    resources(write, slice, now);
    signals(write, slice, now);
    attempts(write, changes, now);
    replays(write, changes, now);
    marks::write(write, &column(&changes.marks, |mark| marks::Mark::Action(mark.clone())));

    let mut counts = Counts::default();
    changes.results().for_each(|(_, result)| counts.add(now, "", result, false));
    counts.write(write);
}

/// A receipt shares its row with its event's action, if that is its only one and is finished.
fn file<'a>(ledger: &Ledger, slice: &'a Slice, finished: &[&'a Action], now: Timestamp) -> Vec<Filed<'a>> {
    let (changes, mut rows, mut filed) = (slice.changes(), Vec::new(), HashSet::<EffectKey>::new());
    for receipt in changes.receipts.iter().map(|key| &slice.receipts[key]) {
        let is_its_own = |action: &&Action| {
            action.origin().event.key == receipt.event.key
                && action.status().is_finished()
                && changes.actions.contains(&action.key())
                && receipt.event.subject.is_none()
        };
        let action = if let [only] = receipt.actions[..] { slice.action(only).filter(is_its_own) } else { None };
        filed.extend(action.map(Action::key));
        rows.push((Some(receipt), action));
    }
    rows.extend(finished.iter().filter(|action| !filed.contains(&action.key())).map(|action| (None, Some(*action))));
    rows.into_iter().map(|(receipt, action)| Filed { at: ledger.next_filing_time(now), receipt, action }).collect()
}

fn keys(
    write: &mut Statement,
    history: &[Filed],
    work: &[&Action],
    changes: &Changes,
    stored: &Stored,
    now: Timestamp,
) {
    let of_action = |action: &Action, filed_at| Pointer {
        key: *action.key(),
        slot: slot::of_action(action.origin()),
        filed_at,
        is_kept: action.keeps_its_key(),
    };
    let mut pointers = Vec::with_capacity(2 * history.len() + work.len());
    for Filed { at, receipt, action } in history {
        pointers.extend(receipt.map(|receipt| Pointer {
            key: *receipt.event.key,
            slot: slot::of(&receipt.event.id, *receipt.event.key),
            filed_at: Some(*at),
            is_kept: false,
        }));
        pointers.extend(action.map(|action| of_action(action, Some(*at))));
    }
    let is_noted = |pointer: &Pointer| {
        stored.keys.get(&pointer.key).is_some_and(|old| !old.is_finished && old.slot == pointer.slot)
    };
    pointers.extend(work.iter().map(|action| of_action(action, None)).filter(|pointer| !is_noted(pointer)));
    pointers.extend(changes.spent.iter().map(|key| Pointer {
        key: **key,
        slot: **key,
        filed_at: Some(Time(now)),
        is_kept: true,
    }));
    pointers.sort_unstable_by_key(|pointer| pointer.slot);

    // A key changes its slot if it becomes a business key, or ceases to be one.
    let old_slot = |pointer: &Pointer| stored.keys.get(&pointer.key).map(|old| old.slot);
    let left = pointers.iter().filter_map(|pointer| old_slot(pointer).filter(|old| *old != pointer.slot));
    if let left @ [_, ..] = &Vec::from_iter(left)[..] {
        write.with("left_slots as (delete from {schema}.keys where slot = any ($1))").bind(left);
    }

    // `kept_since` stays as it is where it can, so that the row changes without a new entry in any index.
    let moved = "on conflict (slot) do update set filed_at = excluded.filed_at,
        kept_since = case when excluded.kept_since is not null then coalesce(stored.kept_since, excluded.kept_since) end";
    let is_known =
        |pointer: &Pointer| old_slot(pointer) == Some(pointer.slot) || stored.imported_too.contains(&pointer.slot);
    let (known, new): (Vec<_>, Vec<_>) = pointers.into_iter().partition(is_known);
    for (pointers, on_conflict) in [(new, ""), (known, moved)] {
        (write.rows(&pointers))
            .column("slot", |pointer| pointer.slot)
            .column("filed_at", |pointer| pointer.filed_at)
            .column("kept_since", |pointer| pointer.is_kept.then_some(Time(now)))
            .insert_or("keys", on_conflict);
    }
}

fn history(write: &mut Statement, rows: &[Filed]) {
    fn cause<'a>(row: &Filed<'a>) -> &'a machine::Cause {
        let of_action = row.action.map(|action| &action.origin().event);
        of_action.or(row.receipt.map(|receipt| &receipt.event)).expect("a row has a receipt or an action")
    }
    let rows = (write.rows(rows))
        .column("filed_at", |row| row.at)
        .column("event_key", |row| cause(row).key)
        .column("source", |row| cause(row).source.as_str())
        .column("event_id", |row| cause(row).id.as_str())
        .column("subject_key", |row| cause(row).subject)
        .column("fingerprint", |row| row.receipt.map(|receipt| receipt.fingerprint))
        .column("claimed_at", |row| row.receipt.map(|receipt| Time(receipt.claimed_at)))
        .column("outcome", |row| row.receipt.map(|receipt| <&str>::from(receipt.outcome)))
        .keys("actions", |row| row.receipt.filter(|_| row.action.is_none()).map(|receipt| &receipt.actions[..]))
        .column("receipt_reason", |row| row.receipt?.reason.as_ref().map(Reason::to_string))
        .json("receipt_reason_data", |row| row.receipt?.reason.as_ref().map(to_json))
        .column("effect_key", |row| row.action.map(Action::key))
        .column("finished_at", |row| Some(Time(row.action?.ending()?.at)))
        .column("has_redo", |row| Some(row.action?.tally().has_redo))
        .column("last_decision", |row| row.action?.tally().last_decision)
        .column("marks", |row| Some(row.action?.tally().marks as i32))
        .column("destination_id", |row| row.action?.ending()?.effect.destination_id.as_ref().map(Text::as_str))
        .column("change", |row| row.action?.ending()?.effect.change.as_deref());
    action_columns(rows, |row| row.action).insert_into("history");
}

fn work(write: &mut Statement, actions: &[&Action], changes: &Changes) {
    let rows = (write.rows(actions))
        .column("effect_key", |action| action.key())
        .column("event_key", |action| action.origin().event.key)
        .column("source", |action| action.origin().event.source.as_str())
        .column("event_id", |action| action.origin().event.id.as_str())
        .column("subject_key", |action| action.origin().event.subject)
        .column("received_at", |action| action.received_at().map(Time))
        .column("due_at", |action| action.due_at().map(Time))
        .column("prepare_at", |action| action.prepare_at().map(Time))
        .column("ready_at", |action| action.ready_at().map(Time))
        .column("fetches", |action| action.fetches())
        .column("is_cancellable", |action| action.is_cancellable())
        .column("is_failing", |action| action.is_failing())
        .column("attempt_at", |action| action.attempt_at().map(Time))
        .column("lane", |action| action.lane().0)
        .column("size", |action| action.size() as i32)
        .json("action", to_json);
    action_columns(rows, |action| Some(*action)).upsert_into("work", "effect_key");

    let planned = Vec::from_iter(actions.iter().filter_map(|action| changes.contents.get_key_value(&action.key())));
    // The actions of one event share its envelope, which is then packed once.
    let mut packed = HashMap::new();
    (write.rows(&planned))
        .column("effect_key", |(key, _)| **key)
        .json("input", |(_, content)| content.input.as_deref())
        .json("trace", |(_, content)| Trace::of(&content.event).as_ref().map(to_json))
        .column("envelope", |(_, Content { event, .. })| {
            packed.entry(Arc::as_ptr(event)).or_insert_with(|| pack(event)).clone()
        })
        .upsert_into("contents", "effect_key");
}

/// The columns that `work` and `history` have in common.
fn action_columns<'s, 'r, Row>(
    rows: Rows<'s, 'r, Row>,
    action: impl Fn(&'r Row) -> Option<&'r Action>,
) -> Rows<'s, 'r, Row> {
    let (origin, tally) = (|row| action(row).map(Action::origin), |row| action(row).map(Action::tally));
    rows.column("resource", |row| origin(row)?.resource)
        .column("created_at", |row| Some(Time(origin(row)?.created_at)))
        .column("rule", |row| Some(origin(row)?.rule.name.as_str()))
        .column("rule_version", |row| Some(origin(row)?.rule.version as i32))
        .column("revision", |row| Some(origin(row)?.rule.revision.as_str()))
        .column("item", |row| Some(origin(row)?.item.as_str()).filter(|item| !item.is_empty()))
        .column("has_business_key", |row| Some(origin(row)?.has_business_key))
        .column("is_replayed", |row| Some(origin(row)?.is_replayed))
        .column("version", |row| Some(tally(row)?.version as i32))
        .column("attempts", |row| Some(tally(row)?.attempts as i32))
        .column("first_attempt_at", |row| tally(row)?.first_attempt_at.map(Time))
        .column("redone", |row| Some(tally(row)?.redone as i32))
        .column("owner", |row| tally(row)?.owner.as_ref().map(Text::as_str))
        .column("state", |row| Some(action(row)?.status().word()))
        .column("in_doubt", |row| Some(action(row)?.is_in_doubt()))
        .column("reason", |row| action(row)?.reason().map(Reason::to_string))
        .json("reason_data", |row| action(row)?.reason().map(to_json))
}

fn resources(write: &mut Statement, slice: &Slice, now: Timestamp) {
    let changes = slice.changes();
    (write.rows(&Vec::from_iter(&changes.resources)))
        .column("resource", |key| **key)
        .json("state", |key| to_json(&slice.resources[key]))
        .column("updated_at", |_| Time(now))
        .upsert_into("resources", "resource");
    (write.rows(&Vec::from_iter(&changes.subjects)))
        .column("subject_key", |(subject, _)| *subject)
        .column("resource", |(_, resource)| *resource)
        .insert_or("subjects", "on conflict do nothing");
}

fn signals(write: &mut Statement, slice: &Slice, now: Timestamp) {
    let changes = slice.changes();
    (write.rows(&Vec::from_iter(&changes.signals)))
        .column("signal", |(key, _)| **key)
        .column("updated_at", |_| Time(now))
        .column("subject_key", |(_, note)| note.subject)
        .json("heard", |(key, _)| slice.signals[key].heard.as_ref().map(to_json))
        .column("body", |(_, note)| note.body.as_deref())
        .upsert_into("signals", "signal");
    let is_listening =
        |(_, key): &&(_, EffectKey)| slice.action(*key).is_some_and(|action| !action.status().is_finished());
    (write.rows(&Vec::from_iter(changes.listeners.iter().filter(is_listening))))
        .column("effect_key", |(_, action)| *action)
        .column("signal", |(signal, _)| *signal)
        .insert_or("listeners", "on conflict do nothing");
}

fn attempts(write: &mut Statement, changes: &Changes, now: Timestamp) {
    let guarantee =
        |terms: machine::Terms| if terms.is_transactional() { "transactional" } else { terms.guarantee.word() };
    (write.rows(&changes.attempts))
        .column("effect_key", |attempt| attempt.action)
        .column("number", |attempt| attempt.number as i32)
        .column("lease", |attempt| attempt.lease)
        .column("started_at", |attempt| Time(attempt.started_at))
        .column("finished_at", |attempt| Time(attempt.finished_at))
        .column("outcome", |attempt| attempt.outcome)
        .column("detail", |attempt| attempt.detail.as_ref().map(Text::as_str))
        .column("guarantee", |attempt| attempt.terms.map(guarantee))
        .column("destination", |attempt| attempt.terms.map(|terms| terms.destination))
        .column("filed_at", |_| Time(now))
        .insert_into("attempts");

    if let reports @ [_, ..] = &changes.late_reports[..] {
        write.with(
            "reported as (
                update {schema}.attempts a
                set late_report = (select text from unnest($1, $2, $3) as r (key, id, text) where (key, id) = (a.effect_key, a.lease) limit 1)
                where effect_key = any ($1) and (effect_key, lease) in (select unnest($1), unnest($2))
            )",
        );
        write.bind(column(reports, |report| report.0)).bind(column(reports, |report| report.1));
        write.bind(column(reports, |report| report.2.as_str()));
    }
}

fn replays(write: &mut Statement, changes: &Changes, now: Timestamp) {
    let mut events = Vec::from_iter(&changes.replayed);
    events.sort_by_key(|replayed| replayed.event);
    (write.rows(&events))
        .column("event_key", |replayed| replayed.event)
        .column("replay_id", |replayed| replayed.replay)
        .column("claimed_at", |_| Time(now))
        .column("is_preview", |replayed| replayed.is_preview)
        .column("skipped", |replayed| replayed.skipped.as_ref().map(Reason::to_string))
        .insert_into("replay_receipts");

    let rulings =
        Vec::from_iter(events.iter().flat_map(|event| event.rulings.iter().map(move |ruling| (event, ruling))));
    (write.rows(&rulings))
        .column("effect_key", |(_, ruling)| ruling.action)
        .column("replay_id", |(event, _)| event.replay)
        .column("event_key", |(event, _)| event.event)
        .column("rule", |(_, ruling)| ruling.rule.as_str())
        .column("verdict", |(_, ruling)| <&str>::from(ruling.verdict))
        .column("reason", |(_, ruling)| ruling.reason.as_ref().map(Reason::to_string))
        .column("subject_key", |(event, ruling)| {
            event.subject.filter(|_| ruling.reason.as_ref().is_some_and(Reason::may_quote))
        })
        .insert_into("replay_actions");
}

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the machine's types have only text as keys")
}

/// An envelope as an unfinished action keeps it.
fn pack(envelope: &Envelope) -> Vec<u8> {
    let mut envelope = Envelope { replay: None, ..envelope.clone() };
    envelope.compress();
    envelope.encode_to_vec()
}
