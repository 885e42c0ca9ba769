use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use envelope::{EffectKey, EventKey, Key, ResourceKey, SubjectKey};
use jiff::Timestamp;
use machine::format_1::{self, Heads, Unfinished};
use sqlx::{Executor, types::Json};

use super::{Tell, Upgrade, exists};
use crate::{
    Error, Ledger, Statement, Time, Transaction, column,
    connection::qualify,
    effect::{Stored, queue, search, write},
    schema::patiently,
};

/// Resources, or unfinished actions without one, for each transaction.
const BATCH: i64 = 1000;

const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Keeps the old workers from starting attempts, and waits for those that are under way. Once the tables are set aside, an
/// old worker can no longer record an outcome, and its action would be unknown.
pub(super) async fn let_attempts_end(ledger: &Ledger, tell: Tell<'_>) -> Result<(), Error> {
    if !exists(ledger, "actions").await? || !exists(ledger, "spent_keys").await? {
        return Ok(());
    }
    patiently(|| async {
        let mut tx = ledger.begin_with("set local lock_timeout = '1s'").await?;
        tx.execute(sqlx::raw_sql(qualify(include_str!("../../sql/upgrade/attempts_stop.sql"), ledger.schema())))
            .await?;
        tx.commit().await
    })
    .await?;
    let (started, mut told) = (Instant::now(), 0);
    while started.elapsed() < LONGEST_WAIT {
        let mut tx = ledger.begin().await?;
        let running = tx.query_scalar(
            "select count(*) from {schema}.actions where finished_at is null and state = 'running' and due_at > now()",
        );
        match running.fetch_one(&mut *tx).await? {
            0_i64 => break,
            count if std::mem::replace(&mut told, count) == 0 => {
                tell(format!("ledger {}: waiting up to a minute for {count} attempts to end", ledger.schema()));
            }
            _ => {}
        }
        drop(tx);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

impl Upgrade<'_> {
    /// Each step reads old tables that only a later step empties.
    pub(super) async fn effect(&mut self, inbox: Option<&Ledger>) -> Result<(), Error> {
        let actions = self.prepare("actions", "finished_at").await?;
        let mut tx = self.begin().await?;
        tx.execute(sqlx::raw_sql(qualify(include_str!("../../sql/upgrade/effect_prepare.sql"), self.ledger.schema())))
            .await?;
        let count = tx.query_scalar::<i64>(
            "select (select count(*) from {schema}.format_1_resources)
                + (select count(*) from {schema}.format_1_actions where finished_at is null and resource is null)",
        );
        let (all, mut done, mut after) = (count.fetch_one(&mut *tx).await? as usize, 0, None);
        tx.commit().await?;
        while let moved @ 1.. = self.move_work(&mut after).await? {
            done += moved;
            self.tell("resources and unfinished actions", done, all);
        }

        let steps = [
            ("actions", "finished_at", include_str!("../../sql/upgrade/actions_move.sql")),
            ("receipts", "claimed_at", include_str!("../../sql/upgrade/receipts_move.sql")),
            ("attempts", "finished_at", include_str!("../../sql/upgrade/attempts_move.sql")),
            ("spent_keys", "null::timestamptz", include_str!("../../sql/upgrade/spent_keys_move.sql")),
        ];
        for (table, time, statement) in steps {
            let pages = if table == "actions" { actions.clone() } else { self.prepare(table, time).await? };
            for (done, [first, end]) in pages.iter().enumerate() {
                self.tell(table, done, pages.len());
                let mut tx = self.begin().await?;
                let asks = match table {
                    "actions" => Some(include_str!("../../sql/upgrade/actions_to_ask_about.sql")),
                    "receipts" => Some(include_str!("../../sql/upgrade/receipts_to_ask_about.sql")),
                    _ => None,
                };
                let mut events: Vec<EventKey> = Vec::new();
                if let Some(asks) = asks {
                    events = tx.query_scalar(asks).bind(first).bind(end).fetch_all(&mut *tx).await?;
                }
                let (events, subjects): (Vec<_>, Vec<_>) = subjects(inbox, &events).await?.into_iter().unzip();
                let page = tx.query_as::<(EffectKey, Time)>(statement).bind(first).bind(end);
                let filed = page.bind(events).bind(subjects).fetch_all(&mut *tx).await?;
                let (mut write, now) = (Statement::default(), Timestamp::now());
                search::add(&mut write, filed.into_iter().map(|(key, at)| (key, at.0)));
                crate::search::sort(&mut tx, now).await?;
                write.commit(tx, now).await?;
            }
        }
        if actions.is_empty() {
            Ok(())
        } else {
            self.analyze("analyze {schema}.keys, {schema}.history, {schema}.work").await
        }
    }

    /// Moves some resources with all of their unfinished actions, or else some unfinished actions without a resource.
    async fn move_work(&self, after: &mut Option<ResourceKey>) -> Result<usize, Error> {
        let (mut tx, now) = (self.ledger.begin().await?, Timestamp::now());
        let take = tx.query_as::<(ResourceKey, Json<Heads>)>(include_str!("../../sql/upgrade/resources_take.sql"));
        let resources = take.bind(*after).bind(BATCH).fetch_all(&mut *tx).await?;
        *after = resources.iter().map(|(key, _)| *key).max().or(*after);

        let heads = Vec::from_iter(resources.iter().flat_map(|(_, heads)| heads.actions()));
        let unapplied = tx.query_scalar::<EffectKey>(
            "select effect_key from {schema}.format_1_actions where effect_key = any ($1) and state not in ('done', 'stale')",
        );
        let unapplied = HashSet::from_iter(unapplied.bind(heads).fetch_all(&mut *tx).await?);
        let take = tx.query_as::<(Json<Unfinished>, bool)>(include_str!("../../sql/upgrade/work_take.sql"));
        let take = take.bind(column(&resources, |(key, _)| *key)).bind(if resources.is_empty() { BATCH } else { 0 });
        let mut actions = Vec::new();
        for (Json(action), has_receipt) in take.fetch_all(&mut *tx).await? {
            actions.push(complete(&mut tx, action, has_receipt).await?);
        }

        let moved = if resources.is_empty() { actions.len() } else { resources.len() };
        let resources = resources.into_iter().map(|(key, heads)| (key, heads.0)).collect();
        let (slice, mut statement) = (format_1::convert(resources, actions, &unapplied, now), Statement::default());
        write(&mut statement, self.ledger, &slice, &Stored::default(), now);
        let finished = slice
            .changes()
            .actions
            .iter()
            .filter(|key| slice.action(**key).is_some_and(|action| action.status().is_finished()));
        statement
            .with("emptied as (delete from {schema}.contents where effect_key = any ($1))")
            .bind(Vec::from_iter(finished.copied()));
        statement.commit(tx, now).await.map(|()| moved)
    }
}

/// Gives the action with when its event was received. A replay's action has another time of its own, and may have
/// outlasted its receipt. Then its envelope has what is missing.
async fn complete(
    tx: &mut Transaction,
    mut action: Unfinished,
    has_receipt: bool,
) -> Result<(Unfinished, Timestamp), Error> {
    let (key, origin) = (action.key(), action.origin_mut());
    let is_needed = origin.is_replayed || !has_receipt;
    let Some(event) = (if is_needed { queue::envelope(tx, key).await? } else { None }) else {
        let received_at = origin.created_at;
        return Ok((action, received_at));
    };
    (origin.event.source, origin.event.id) = (event.source.clone(), crate::clean(&event.event_id).into_owned());
    let receipt = tx.query(
        "insert into {schema}.format_1_receipts as r values ($1, $2, now(), $3, $4, 'planned', null, array[$5])
         on conflict (event_key) do update set actions = r.actions || $5 where $5 <> all (r.actions)",
    );
    let receipt = receipt.bind(origin.event.key).bind::<Key>(event.fingerprint());
    receipt.bind(&origin.event.source).bind(&origin.event.id).bind(key).execute(&mut **tx).await?;
    Ok((action, event.received()))
}

/// The inbox has a table or a view `events` in either format.
async fn subjects(inbox: Option<&Ledger>, events: &[EventKey]) -> Result<Vec<(EventKey, SubjectKey)>, Error> {
    let Some(inbox) = inbox.filter(|_| !events.is_empty()) else { return Ok(Vec::new()) };
    let mut tx = inbox.begin().await?;
    let query = tx.query_as(
        "select event_key, subject_key from {schema}.events where event_key = any ($1) and subject_key is not null",
    );
    Ok(query.bind(events).fetch_all(&mut *tx).await?)
}
