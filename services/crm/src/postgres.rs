//! The destination `postgres`: a table `records` beside the ledger.

use effect::{
    Action, Attempt, Counts, Done, Effect, Erasure, Event, Outcome, PlanError, Schema, Section, Setup, Transaction,
    Transactional, anyhow, clean, clean_json, column, sqlx,
};
use serde_json::Value;

use crate::mapping::{Mapping, Upsert, newest_fields};

pub(crate) struct Postgres;

impl Effect for Postgres {
    type Rule = Mapping;
    type Input = Upsert;

    const ORDERS: bool = true;

    fn configure(_: &Setup) -> Option<Self> {
        Some(Self)
    }

    fn rule(section: &Section) -> Option<Mapping> {
        Mapping::read(section)
    }

    fn plan(mapping: &Mapping, event: &Event) -> Result<Vec<Action<Upsert>>, PlanError> {
        Ok(vec![mapping.plan(event, false)?])
    }
}

impl Transactional for Postgres {
    const SCHEMA: Option<Schema> =
        Some(Schema { kind: "crm", steps: &[include_str!("../../../migrations/crm/0001_records.sql")] });

    async fn apply(&self, tx: &mut Transaction, attempts: &[Attempt<Upsert>]) -> Result<Vec<Outcome>, sqlx::Error> {
        let fields = |attempt| {
            Value::Object(newest_fields(attempt).map(|(name, value)| (name.clone(), value.clone())).collect())
        };
        let writes: Vec<Value> = attempts.iter().map(fields).map(clean_json).collect();
        let before: Vec<Option<Value>> = (tx.query_scalar(include_str!("records_write.sql")))
            .bind(column(attempts, |attempt| attempt.resource))
            .bind(column(attempts, |attempt| attempt.input.tenant.as_str()))
            .bind(column(attempts, |attempt| attempt.input.account.as_deref().map(clean)))
            .bind(column(attempts, |attempt| attempt.input.property.as_str()))
            .bind(column(attempts, |attempt| clean(&attempt.input.value)))
            .bind(&writes)
            .fetch_all(&mut **tx)
            .await?;
        let done = |((attempt, after), before): ((&Attempt<Upsert>, Value), Option<Value>)| {
            Outcome::Done(Done {
                id: attempt.resource.map(|id| id.to_string()),
                change: Some((before.unwrap_or_default(), after)),
                ..Done::default()
            })
        };
        Ok(attempts.iter().zip(writes).zip(before).map(done).collect())
    }

    async fn erase(&self, tx: &mut Transaction, erasure: &Erasure) -> anyhow::Result<Counts> {
        // A record is also found by the person's ID, where that says what kind of thing it names. A bare number could be an
        // order's as well.
        let id = ["stripe", "paddle"].contains(&erasure.provider.as_str()).then_some(&erasure.id);
        let delete = tx.query("delete from {schema}.records where id = any ($1) or (tenant = $2 and match_value = $3)");
        let gone = delete.bind(&erasure.resources).bind(&erasure.tenant).bind(id).execute(&mut **tx).await?;
        Ok([("records".into(), gone.rows_affected())].into())
    }
}
