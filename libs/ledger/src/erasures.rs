//! Tombstones keep an erased person's data from coming back.

use std::collections::HashMap;

use envelope::{Envelope, SubjectKey};
use jiff::Timestamp;
use sqlx::{Row, postgres::PgRow, types::Json};

use crate::{Error, Statement, Time, Transaction};

/// When each subject was erased.
#[derive(Default)]
pub struct Tombstones(pub(crate) HashMap<SubjectKey, Timestamp>);

impl Tombstones {
    pub async fn of(tx: &mut Transaction, subjects: &[SubjectKey]) -> Result<Self, Error> {
        let mut read = Statement::default();
        Self::select(&mut read, subjects);
        Self::from_row(&read.fetch(tx).await?)
    }

    pub(crate) fn select(read: &mut Statement, subjects: &[SubjectKey]) {
        let sql =
            "(select json_object_agg(subject_key, erased_at) from {schema}.tombstones where subject_key = any ($1)
            and exists (select from {schema}.tombstones))
            as tombstones";
        read.select(sql).bind(subjects);
    }

    pub(crate) fn from_row(row: &PgRow) -> Result<Self, Error> {
        Ok(Self(row.try_get::<Option<Json<_>>, _>("tombstones")?.map(|found| found.0).unwrap_or_default()))
    }

    pub fn has(&self, subject: SubjectKey) -> bool {
        self.0.contains_key(&subject)
    }

    pub fn cover(&self, event: &Envelope) -> bool {
        event.subject().and_then(|subject| self.0.get(&subject)).is_some_and(|at| machine::is_erased(event, *at))
    }
}

/// Waits for the claims that have looked at the tombstones, so that none writes the person's data after the commit.
pub async fn add(tx: &mut Transaction, subject: SubjectKey, now: Timestamp) -> Result<(), Error> {
    tx.query("lock table {schema}.tombstones").execute(&mut **tx).await?;
    let insert = tx.query(
        "insert into {schema}.tombstones values ($1, $2) on conflict (subject_key) do update set erased_at = $2",
    );
    insert.bind(subject).bind(Time(now)).execute(&mut **tx).await?;
    Ok(())
}
