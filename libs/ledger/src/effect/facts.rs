//! An effect's outbox of facts. A fact is stored in the transaction that it tells of, and relayed to the stream afterwards.

use std::{collections::HashMap, sync::Arc};

use envelope::{Bundle, Bytes, EffectKey, Envelope, KeyBuilder, Lineage, Message, SubjectKey};
use jiff::Timestamp;
use machine::{Fact, Slice};
use serde_json::json;

use crate::{Error, Statement, Time, Transaction};

/// The envelopes for the facts of a slice. `causes` has the event of each fact's action.
pub(super) fn of(slice: &Slice, causes: &HashMap<EffectKey, Arc<Envelope>>, now: Timestamp) -> Vec<Envelope> {
    let envelope = |fact: &Fact| {
        let (cause, rule) = (causes.get(&fact.action)?, &slice.action(fact.action)?.origin().rule.name);
        let mut result = fact.result.clone();
        result.entry("id").or_insert_with(|| json!(fact.destination_id));
        let reason = json!(fact.reason.as_ref().map(ToString::to_string));
        let (rest, payload) =
            (format!(r#"{{"result":{},"reason":{reason},"cause":"#, json!(result)), cause.payload().ok());
        let body = [rest.as_bytes(), payload.as_deref().unwrap_or(b"null"), b"}"].concat();
        let id = KeyBuilder::new("ending").part(*fact.action).part(fact.status.word()).finish();
        let labels = (format!("{rule}.{}", fact.status), cause.object_id.clone());
        Some(Lineage::of(cause).fact(id, labels, body.into(), now))
    };
    slice.changes().facts.iter().filter_map(envelope).collect()
}

pub(super) fn write(write: &mut Statement, facts: Vec<Envelope>) {
    let (mut rows, mut size) = (Vec::<Vec<Envelope>>::new(), 0);
    for fact in facts {
        size += fact.encoded_len() + 8;
        match rows.last_mut().filter(|_| size <= Bundle::FULL) {
            Some(row) => row.push(fact),
            None => {
                size = fact.encoded_len() + 8;
                rows.push(vec![fact]);
            }
        }
    }
    let subjects = crate::column(&rows, |row| Vec::from_iter(row.iter().filter_map(Envelope::subject)));
    (write.rows(&Vec::from_iter(rows.iter().zip(&subjects))))
        .column("bundle", |(row, _)| seal(row))
        .keys("subjects", |(_, subjects)| Some(&subjects[..]))
        .insert_into("facts");
}

fn seal(facts: &[Envelope]) -> Vec<u8> {
    Bundle::seal(crate::column(facts, |fact| fact.encode_to_vec().into()))
}

fn open(bundle: Vec<u8>) -> impl Iterator<Item = Envelope> {
    Bundle::open(Bytes::from(bundle)).into_iter().flatten().filter_map(|bytes| Envelope::decode(bytes).ok())
}

/// Whether this transaction may make facts of the effect's own kinds. Only one at a time may, and none during a recovery.
pub async fn take_turn(tx: &mut Transaction) -> Result<bool, Error> {
    let query = tx.query_scalar(
        "select pg_try_advisory_xact_lock(hashtext('hooklatch facts'), hashtext('{schema}'))
            and exists (select from {schema}.recovery where verified = {schema}.incarnation())",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}

/// Stores facts of the effect's own kinds.
pub async fn add(tx: &mut Transaction, facts: Vec<Envelope>) -> Result<(), Error> {
    let mut statement = Statement::default();
    write(&mut statement, facts);
    statement.fetch(tx).await.map(drop)
}

/// The oldest facts that have yet to be relayed, and whether there may be more. The caller commits once the broker has them.
pub async fn take(tx: &mut Transaction) -> Result<(Vec<Envelope>, bool), Error> {
    let (most_rows, most_bytes) = (100, 200_000);
    let take = tx.query_as::<(i64, Vec<u8>)>(include_str!("../../sql/effect/facts_take.sql"));
    let mut rows = take.bind(most_rows as i64).bind(most_bytes as i64).fetch_all(&mut **tx).await?;
    rows.sort_by_key(|(number, _)| *number);
    let has_more = rows.len() == most_rows || rows.iter().map(|(_, bundle)| bundle.len()).sum::<usize>() >= most_bytes;
    Ok((rows.into_iter().flat_map(|(_, bundle)| open(bundle)).collect(), has_more))
}

/// Has the facts relayed again that were relayed between two times, in which the broker has lost messages.
pub async fn relay_again(tx: &mut Transaction, (after, before): (Timestamp, Timestamp)) -> Result<(), Error> {
    let update = tx
        .query("update {schema}.facts set relayed_at = null where relayed_at between $1 - interval '1 minute' and $2");
    update.bind(Time(after)).bind(Time(before)).execute(&mut **tx).await?;
    Ok(())
}

/// Removes the facts about a person. They are kept for only a day, so no index is worth its cost.
pub(super) async fn erase(tx: &mut Transaction, subject: SubjectKey) -> Result<(), Error> {
    let find = tx.query_as::<(i64, Vec<u8>)>(
        "select number, bundle from {schema}.facts where $1 = any (subjects) order by number for update",
    );
    for (number, bundle) in find.bind(subject).fetch_all(&mut **tx).await? {
        let others = Vec::from_iter(open(bundle).filter(|fact| fact.subject() != Some(subject)));
        let update =
            tx.query("update {schema}.facts set bundle = $2, subjects = array_remove(subjects, $3) where number = $1");
        update.bind(number).bind(seal(&others)).bind(subject).execute(&mut **tx).await?;
    }
    Ok(())
}

/// When the oldest fact that has yet to be relayed was made.
pub async fn oldest_unrelayed(tx: &mut Transaction) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar("select bundle from {schema}.facts where relayed_at is null order by number limit 1");
    Ok(query.fetch_optional(&mut **tx).await?.and_then(|bundle| open(bundle).next()?.occurred()))
}
