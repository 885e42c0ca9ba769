//! Tombstones keep an erased person's data from coming back.

use std::collections::HashMap;

use envelope::{Envelope, Scope, SubjectKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{Executor, Row, postgres::PgRow, types::Json};

use crate::{Error, Statement, Time, Transaction, connection::qualify};

/// Who is erased. Streams keep this as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Person {
    pub subject: SubjectKey,
    pub provider: String,
    /// The tenant's name in keys.
    pub tenant: String,
    /// The provider's ID for the person, by which an effect finds them in its own tables.
    pub id: String,
}

impl Person {
    pub fn new(scope: &Scope, id: &str) -> Self {
        let Scope { provider, tenant, .. } = scope.clone();
        Self { subject: scope.subject_key(id), provider, tenant, id: id.to_owned() }
    }
}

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
        // `for key share` takes the table lock that `add` waits for.
        let sql =
            "(select json_object_agg(subject_key, erased_at) from {schema}.tombstones where subject_key = any ($1)
            and exists (select from {schema}.tombstones) and not exists (select from {schema}.tombstones where false for key share))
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

/// Gives false if the ledger has this erasure already, or a later one. It waits for the claims that have looked at the
/// tombstones, so that none writes the person's data after the commit. This mode of lock does not wait for a backup.
pub async fn add(tx: &mut Transaction, subject: SubjectKey, at: Timestamp) -> Result<bool, Error> {
    let lock = sqlx::raw_sql(qualify(LOCK, tx.schema()));
    tx.execute(lock).await?;
    let insert = tx.query(
        "insert into {schema}.tombstones as t values ($1, $2)
         on conflict (subject_key) do update set erased_at = $2 where t.erased_at < $2",
    );
    Ok(insert.bind(subject).bind(Time(at)).execute(&mut **tx).await?.rows_affected() == 1)
}

/// Claims queue behind it, so it does not wait for long.
const LOCK: &str = "set local lock_timeout = '1s'; lock table {schema}.tombstones in exclusive mode; set local lock_timeout to default";
