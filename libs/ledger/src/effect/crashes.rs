//! What a ledger knows of its processes' deaths, in order to find an event that causes them.

use std::collections::HashMap;

use envelope::Key;

use crate::{Error, Ledger, Transaction};

/// Notes that the process has started, and gives how many have in the last half hour.
pub async fn start(ledger: &Ledger, process: Key) -> Result<i64, Error> {
    let mut tx = ledger.begin().await?;
    let start = tx.query_scalar(
        "with started as (insert into {schema}.starts values ($1) on conflict do nothing),
            old as (delete from {schema}.starts where at < now() - interval '30 minutes'),
            left_over as (delete from {schema}.in_hand where at < now() - interval '1 day')
         select count(*) + 1 from {schema}.starts where at >= now() - interval '30 minutes' and process <> $1",
    );
    let count = start.bind(process).fetch_one(&mut *tx).await?;
    tx.commit().await.map(|()| count)
}

/// For each of the deliveries that other processes have taken in hand and not let go of, how many did.
pub async fn deaths(ledger: &Ledger, process: Key, deliveries: &[Key]) -> Result<HashMap<Key, i64>, Error> {
    let mut tx = ledger.begin().await?;
    let query = tx.query_as(
        "select delivery, count(*) from {schema}.in_hand where delivery = any ($1) and process <> $2 group by 1",
    );
    Ok(query.bind(deliveries).bind(process).fetch_all(&mut *tx).await?.into_iter().collect())
}

/// Notes that these actions have been attempted, in the transaction that has attempted them. They are noted like deliveries.
pub async fn clear(tx: &mut Transaction, actions: &[Key]) -> Result<(), Error> {
    tx.query("delete from {schema}.in_hand where delivery = any ($1)").bind(actions).execute(&mut **tx).await?;
    Ok(())
}

/// Notes that the deliveries in `done` have been claimed, and that the process now has only those in `next` in hand.
pub async fn hand_over(ledger: &Ledger, process: Key, done: &[Key], next: &[Key]) -> Result<(), Error> {
    let mut tx = ledger.begin().await?;
    let note = tx.query(
        "with done as (delete from {schema}.in_hand where (delivery = any ($2) or process = $1) and delivery <> all ($3))
         insert into {schema}.in_hand select distinct unnest($3), $1 order by 1 on conflict do nothing",
    );
    note.bind(process).bind(done).bind(next).execute(&mut *tx).await?;
    tx.commit().await
}
