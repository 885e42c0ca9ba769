use std::{collections::HashMap, time::Duration};

use effect::{Attempt, Counts, Done, Erasure, Import, Outcome, Transaction, clean, clean_json, column, sqlx};
use serde_json::{Value, json};

use crate::grant::Change;

/// The settings that are applied when access is read.
#[derive(serde::Serialize)]
pub(crate) struct Terms {
    /// A price or product ID, and a feature that it gives.
    pub features: Vec<(String, String)>,
    pub grace: Duration,
    pub past_due_for: Option<Duration>,
}

impl Terms {
    pub async fn write(&self, tx: &mut Transaction) -> Result<(), sqlx::Error> {
        tx.query("with gone as (delete from {schema}.terms) delete from {schema}.features").execute(&mut **tx).await?;
        tx.query("insert into {schema}.features select distinct * from unnest($1::text[], $2::text[])")
            .bind(column(&self.features, |(item, _)| item.as_str()))
            .bind(column(&self.features, |(_, feature)| feature.as_str()))
            .execute(&mut **tx)
            .await?;
        tx.query("insert into {schema}.terms values (make_interval(secs => $1), make_interval(secs => $2))")
            .bind(self.grace.as_secs_f64())
            .bind(self.past_due_for.map(|time| time.as_secs_f64()))
            .execute(&mut **tx)
            .await?;
        Ok(())
    }
}

pub(crate) async fn write(tx: &mut Transaction, attempts: &[Attempt<Change>]) -> Result<Vec<Outcome>, sqlx::Error> {
    let row = |attempt: &Attempt<Change>| {
        let mut row = json!(attempt.input);
        (row["resource"], row["event_key"]) = (json!(attempt.resource), json!(attempt.event_key));
        clean_json(row)
    };
    let query = tx.query_as::<(String, Value)>(include_str!("changes_write.sql"));
    let mut before: HashMap<_, _> =
        query.bind(Value::from(column(attempts, row))).fetch_all(&mut **tx).await?.into_iter().collect();

    let done = |attempt: &Attempt<Change>| match &attempt.input {
        Change::Link(link) => Outcome::done_as(&link.target),
        Change::Grant(grant) => {
            let before = attempt.resource.and_then(|resource| before.remove(&resource.to_string())).unwrap_or_default();
            let after = clean_json(json!({ "status": grant.status, "items": grant.items }));
            Outcome::Done(Done {
                id: Some(grant.id.clone()),
                change: Some((before, after)),
                note: grant.note.clone(),
                ..Done::default()
            })
        }
    };
    Ok(attempts.iter().map(done).collect())
}

pub(crate) async fn erase(tx: &mut Transaction, erasure: &Erasure) -> Result<Counts, sqlx::Error> {
    let erase = tx.query_as::<(i64, i64)>(include_str!("subject_erase.sql")).bind(&erasure.resources);
    let (grants, links) = erase.bind(&erasure.tenant).bind(&erasure.id).fetch_one(&mut **tx).await?;
    Ok([("grants".into(), grants as u64), ("links".into(), links as u64)].into())
}

/// Each link goes under the resource that a checkout would use, so that a later checkout takes its place.
pub(crate) async fn import_links(tx: &mut Transaction, import: &Import<'_>) -> Result<u64, sqlx::Error> {
    let insert = (tx.query(include_str!("links_import.sql")).bind(import.tenant))
        .bind(column(&import.rows, |row| import.resource(row, &format!("link {}", row.values[0]))))
        .bind(column(&import.rows, |row| clean(&row.values[0])))
        .bind(column(&import.rows, |row| clean(&row.values[1])));
    Ok(insert.execute(&mut **tx).await?.rows_affected())
}
