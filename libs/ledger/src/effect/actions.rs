//! Storing actions, with their contents and attempts.

use std::collections::{BTreeMap, HashMap, HashSet};

use envelope::{Envelope, Key, Message};
use jiff::Timestamp;
use sqlx::{
    FromRow, Postgres, Row,
    postgres::{PgArguments, PgRow},
    query::Query,
    types::Json,
};
use uuid::Uuid;

use super::{Action, Claim, Content, State, Trace, WITHDRAWN};
use crate::{Error, Guard, Time, Transaction, column, journal, values::brief};

/// Which of these keys have an action, or had one, and whether a replay has withdrawn it.
pub async fn existing(tx: &mut Transaction, keys: &[Key]) -> Result<HashMap<Key, bool>, Error> {
    let query = tx.query_as(
        "select effect_key, state = 'dismissed' and starts_with(reason, $2) from {schema}.actions where effect_key = any ($1)
         union all select effect_key, false from {schema}.spent_keys where effect_key = any ($1)",
    );
    Ok(query.bind(keys).bind(WITHDRAWN).fetch_all(&mut **tx).await?.into_iter().collect())
}

/// Which of the keys are taken. An action that a replay withdrew was never done, so it is removed instead, and given.
pub async fn taken(tx: &mut Transaction, keys: &[Key]) -> Result<(HashSet<Key>, Vec<Action>), Error> {
    let (mut found, mut withdrawn) = (existing(tx, keys).await?, Vec::new());
    let free = Vec::from_iter(found.iter().filter_map(|(key, is_withdrawn)| is_withdrawn.then_some(*key)));
    if !free.is_empty() {
        // Meanwhile a rival may have brought one back, or pruning removed it.
        withdrawn.extend(lock_many(tx, &free, &[]).await?.into_iter().filter(Action::is_withdrawn));
        remove(tx, &column(&withdrawn, |action| action.key)).await?;
        found = existing(tx, keys).await?;
    }
    Ok((found.into_keys().collect(), withdrawn))
}

/// Stores new actions. An unfinished one keeps the envelope that `event` gives for it.
pub async fn insert<'e>(
    tx: &mut Transaction,
    actions: &[Action],
    event: impl Fn(&Action) -> &'e Envelope,
) -> Result<(), Error> {
    if actions.is_empty() {
        return Ok(());
    }
    let actions = &mut Vec::from_iter(actions)[..];
    actions.sort_by_key(|action| action.key);
    bind_progress(tx.query(include_str!("../../sql/actions_insert.sql")), actions)
        .bind(column(actions, |action| action.event_key))
        .bind(column(actions, |action| action.resource))
        .bind(column(actions, |action| Time(action.created_at)))
        .bind(column(actions, |action| action.rule.as_str()))
        .bind(column(actions, |action| action.rule_version as i32))
        .bind(column(actions, |action| action.revision.as_str()))
        .bind(column(actions, |action| action.redone as i32))
        .bind(column(actions, |action| action.has_business_key))
        .bind(column(actions, |action| action.owner.as_deref()))
        .bind(column(actions, |action| action.is_replayed))
        .execute(&mut **tx)
        .await?;

    let unfinished: Vec<_> = actions.iter().filter(|action| !action.state.is_finished()).collect();
    if !unfinished.is_empty() {
        tx.query(include_str!("../../sql/contents_insert.sql"))
            .bind(column(&unfinished, |action| action.key))
            .bind(column(&unfinished, |action| action.content.hold_after.map(Time)))
            .bind(column(&unfinished, |action| claim_json(action)))
            .bind(column(&unfinished, |action| action.content.input.as_deref()))
            .bind(column(&unfinished, |action| pack(event(action))))
            .bind(column(&unfinished, |action| {
                action.content.trace.as_ref().map(|trace| serde_json::json!(trace).to_string())
            }))
            .bind(column(&unfinished, |action| event(action).subject()))
            .execute(&mut **tx)
            .await?;
    }
    add_history(tx, actions).await
}

/// An envelope as an unfinished action keeps it.
fn pack(envelope: &Envelope) -> Vec<u8> {
    let mut envelope = Envelope { replay: None, ..envelope.clone() };
    envelope.compress();
    envelope.encode_to_vec()
}

/// Locks up to `limit` actions in `state` whose `due_at` has passed: live ones first, then by that time.
pub async fn due(tx: &mut Transaction, state: State, limit: usize, now: Timestamp) -> Result<Vec<Action>, Error> {
    let query =
        tx.query_as(concat!(include_str!("../../sql/actions_select.sql"), include_str!("../../sql/actions_due.sql")));
    Ok(query.bind(state).bind(Time(now)).bind(limit as i64).fetch_all(&mut **tx).await?)
}

/// Locks the newest action that nothing has been tried with. As a probe, it is not behind those that caused the pause.
pub async fn untried(tx: &mut Transaction, now: Timestamp) -> Result<Vec<Action>, Error> {
    let query = tx
        .query_as(concat!(include_str!("../../sql/actions_select.sql"), include_str!("../../sql/actions_untried.sql")));
    Ok(query.bind(Time(now)).fetch_all(&mut **tx).await?)
}

/// Locks one action, waiting for it if need be.
pub async fn lock(tx: &mut Transaction, key: Key) -> Result<Option<Action>, Error> {
    Ok(lock_many(tx, &[key], &[]).await?.pop())
}

/// Locks the actions with these keys, and the unfinished ones of these events.
pub async fn lock_many(tx: &mut Transaction, keys: &[Key], events: &[Key]) -> Result<Vec<Action>, Error> {
    let query =
        tx.query_as(concat!(include_str!("../../sql/actions_select.sql"), include_str!("../../sql/actions_lock.sql")));
    Ok(query.bind(keys).bind(events).fetch_all(&mut **tx).await?)
}

/// Every action that these events have or share, without locks: each event, and the action's key and rule, and
/// whether it is the event's own and unfinished.
pub async fn of_events(tx: &mut Transaction, events: &[Key]) -> Result<Vec<(Key, Key, String, bool)>, Error> {
    Ok(tx.query_as(include_str!("../../sql/actions_of_events.sql")).bind(events).fetch_all(&mut **tx).await?)
}

/// Makes way for actions that replace these, in the same transaction. Their attempts stay.
pub async fn remove(tx: &mut Transaction, keys: &[Key]) -> Result<(), Error> {
    let sql = "with gone as (delete from {schema}.contents where effect_key = any ($1)) delete from {schema}.actions where effect_key = any ($1)";
    tx.query(sql).bind(keys).execute(&mut **tx).await?;
    Ok(())
}

pub struct Unfinished {
    pub counts: BTreeMap<State, i64>,
    /// When the event of the longest waiting action arrived. One that is scheduled for later is not waiting.
    pub oldest_waiting: Option<Timestamp>,
}

pub async fn unfinished(tx: &mut Transaction) -> Result<Unfinished, Error> {
    let counts = tx.query_as("select state, count(*) from {schema}.actions where finished_at is null group by state");
    let oldest = tx.query_scalar::<Option<Time>>(
        "select min(created_at) from {schema}.actions where finished_at is null and state = 'pending' and (attempts > 0 or due_at <= now())",
    );
    let counts = counts.fetch_all(&mut **tx).await?.into_iter().collect();
    Ok(Unfinished { counts, oldest_waiting: oldest.fetch_one(&mut **tx).await?.map(|time| time.0) })
}

/// The event of an unfinished action.
pub async fn envelope(tx: &mut Transaction, key: Key) -> Result<Option<Envelope>, Error> {
    let query = tx.query_scalar::<Vec<u8>>("select envelope from {schema}.contents where effect_key = $1");
    Ok(query.bind(key).fetch_optional(&mut **tx).await?.and_then(|bytes| Envelope::open(bytes.into()).ok()))
}

pub async fn replace_content(tx: &mut Transaction, action: &Action) -> Result<(), Error> {
    tx.query("update {schema}.contents set hold_after = $2, claim = $3::json, input = $4::json where effect_key = $1")
        .bind(action.key)
        .bind(action.content.hold_after.map(Time))
        .bind(claim_json(action))
        .bind(action.content.input.as_deref())
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// As text: the binary form is `jsonb`, which refuses a NUL.
fn claim_json(action: &Action) -> Option<String> {
    action.content.claim.as_ref().map(|claim| serde_json::json!(claim).to_string())
}

/// When the next action in `state` is due.
pub async fn next_due(tx: &mut Transaction, state: State) -> Result<Option<Timestamp>, Error> {
    let query = tx.query_scalar::<Option<Time>>(
        "select min((select min(due_at) from {schema}.actions where is_replayed = lane and state = $1 and due_at is not null))
         from unnest(array[false, true]) as lane",
    );
    Ok(query.bind(state).fetch_one(&mut **tx).await?.map(|time| time.0))
}

/// Stores the progress of actions, and gives those that were written. The others have lost their lease, and what
/// they had to report is kept only as a note on the attempt that their successor closed.
pub async fn update<'a>(tx: &mut Transaction, actions: &'a [Action]) -> Result<Vec<&'a Action>, Error> {
    if actions.is_empty() {
        return Ok(Vec::new());
    }
    let query = bind_progress(tx.query(include_str!("../../sql/actions_update.sql")), &Vec::from_iter(actions));
    let rows = query.bind(column(actions, |action| action.fence)).fetch_all(&mut **tx).await?;
    let written: HashSet<Key> = rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?;
    let (written, late): (Vec<_>, Vec<_>) = actions.iter().partition(|action| written.contains(&action.key));

    let finished: Vec<Key> =
        written.iter().filter(|action| action.state.is_finished()).map(|action| action.key).collect();
    if !finished.is_empty() {
        tx.query("delete from {schema}.contents where effect_key = any ($1)").bind(finished).execute(&mut **tx).await?;
    }
    add_history(tx, &written).await?;

    for action in late {
        let detail = action.destination_id.as_ref().or(action.reason.as_ref()).map_or("", String::as_str);
        tx.query("update {schema}.attempts set late_report = $3 where effect_key = $1 and lease = $2")
            .bind(action.key)
            .bind(action.fence)
            .bind(brief(format!("{} {detail}", action.state.word()).trim_end()))
            .execute(&mut **tx)
            .await?;
    }
    Ok(written)
}

/// Extends the leases that are still held.
pub async fn renew(tx: &mut Transaction, leases: &[(Key, Uuid)], until: Timestamp) -> Result<(), Error> {
    tx.query("update {schema}.actions set due_at = $3 where effect_key = any ($1) and lease = any ($2)")
        .bind(column(leases, |(key, _)| *key))
        .bind(column(leases, |(_, lease)| *lease))
        .bind(Time(until))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Notes that the attempt is about to pass its point of no return. False if the lease is lost.
pub async fn mark_sending(tx: &mut Transaction, key: Key, lease: Uuid) -> Result<bool, Error> {
    let query = tx.query("update {schema}.actions set sending = $3 where effect_key = $1 and lease = $2");
    let marked = query.bind(key).bind(lease).bind(!Guard::Sending.is_off()).execute(&mut **tx).await?;
    Ok(marked.rows_affected() == 1 || Guard::Fence.is_off())
}

/// Binds `$1` to `$13`: the key, and the columns that change over an action's life.
fn bind_progress<'q>(query: Query<'q, Postgres, PgArguments>, actions: &[&Action]) -> Query<'q, Postgres, PgArguments> {
    query
        .bind(column(actions, |action| action.key))
        .bind(column(actions, |action| action.state.word()))
        .bind(column(actions, |action| action.reason.as_deref().map(brief)))
        .bind(column(actions, |action| action.lease))
        .bind(column(actions, |action| action.due_at.map(Time)))
        .bind(column(actions, |action| action.first_attempt_at.map(Time)))
        .bind(column(actions, |action| action.attempt_at.map(Time)))
        .bind(column(actions, |action| action.finished_at.map(Time)))
        .bind(column(actions, |action| action.attempts as i32))
        .bind(column(actions, |action| action.sending))
        .bind(column(actions, |action| action.in_doubt))
        .bind(column(actions, |action| action.destination_id.as_deref().map(brief)))
        .bind(column(actions, |action| action.change.as_ref().map(ToString::to_string)))
}

/// The attempts that need rows, and the counts for the overview.
async fn add_history(tx: &mut Transaction, actions: &[&Action]) -> Result<(), Error> {
    let attempts = actions.iter().flat_map(|action| {
        [(1, &action.earlier), (action.attempts, &action.ended)]
            .map(|(number, attempt)| Some((action, number, attempt.as_ref()?)))
    });
    let attempts = Vec::from_iter(attempts.flatten());
    if !attempts.is_empty() {
        tx.query(
            "insert into {schema}.attempts select * from unnest($1, $2, $3, $4, $5, $6, $7) on conflict do nothing",
        )
        .bind(column(&attempts, |(action, ..)| action.key))
        .bind(column(&attempts, |(_, number, _)| *number as i32))
        .bind(column(&attempts, |(action, ..)| action.fence))
        .bind(column(&attempts, |(.., attempt)| Time(attempt.started_at)))
        .bind(column(&attempts, |(.., attempt)| Time(attempt.finished_at)))
        .bind(column(&attempts, |(.., attempt)| attempt.outcome))
        .bind(column(&attempts, |(.., attempt)| attempt.detail.as_deref().map(brief)))
        .execute(&mut **tx)
        .await?;
    }
    let now = Timestamp::now();
    let counts = journal::Counts::from_iter(actions.iter().filter_map(|action| Some((now, "", action.result()?))));
    counts.add(tx).await
}

impl FromRow<'_, PgRow> for Action {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let time = |name| row.try_get::<Option<Time>, _>(name).map(|time| time.map(|time| time.0));
        Ok(Self {
            key: row.try_get("effect_key")?,
            event_key: row.try_get("event_key")?,
            rule: row.try_get("rule")?,
            rule_version: row.try_get::<i32, _>("rule_version")? as u32,
            revision: row.try_get("revision")?,
            resource: row.try_get("resource")?,
            created_at: row.try_get::<Time, _>("created_at")?.0,
            content: Content {
                input: row.try_get("input")?,
                claim: row.try_get::<Option<Json<Claim>>, _>("claim")?.map(|claim| claim.0),
                hold_after: time("hold_after")?,
                trace: row.try_get::<Option<Json<Trace>>, _>("trace")?.map(|trace| trace.0),
            },
            state: row.try_get("state")?,
            reason: row.try_get("reason")?,
            due_at: time("due_at")?,
            attempts: row.try_get::<i32, _>("attempts")? as u32,
            first_attempt_at: time("first_attempt_at")?,
            attempt_at: time("attempt_at")?,
            finished_at: time("finished_at")?,
            lease: row.try_get("lease")?,
            sending: row.try_get("sending")?,
            in_doubt: row.try_get("in_doubt")?,
            destination_id: row.try_get("destination_id")?,
            change: row.try_get("change")?,
            fence: row.try_get("lease")?,
            failure_key: None,
            ended: None,
            earlier: None,
            was: row.try_get("state")?,
            redone: row.try_get::<i32, _>("redone")? as u32,
            has_business_key: row.try_get("has_business_key")?,
            owner: row.try_get("owner")?,
            is_replayed: row.try_get("is_replayed")?,
        })
    }
}
