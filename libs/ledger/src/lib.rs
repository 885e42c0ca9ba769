//! The ledgers. PostgreSQL, not the stream, is the authority on what has been done.
//!
//! A consumer commits its claim and only then acknowledges. A crash before the commit leaves nothing, and the batch
//! comes again; a crash after it brings the batch again too, and the unique keys turn it into nothing.
//!
//! Statements are in `sql/` and work on whole batches. To keep clear of deadlocks, each takes its rows in the order of their key, and a
//! transaction touches tables in one order: receipts, resources, the destination, actions. Those that every event passes
//! call `unnest` in the select list, where PostgreSQL does not first copy each array into a table.

pub mod effect;
pub mod erasures;
pub mod fetches;
mod guard;
pub mod inbox;
pub mod journal;
pub mod manifest;
pub mod names;
pub mod payloads;
mod retention;
mod schema;
mod settings;
mod values;

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use sqlx::{
    AssertSqlSafe, PgConnection, PgPool, Postgres,
    postgres::PgArguments,
    query::{Query, QueryAs, QueryScalar},
};

pub use guard::Guard;
pub use retention::Retention;
pub use schema::Schema;
pub use settings::Settings;
pub use values::{Time, clean, clean_json};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the database cannot be reached, or has no free connection")]
    Unreachable,
    #[error("the ledger is missing or older than this program; run `hooklatch migrate`")]
    NotMigrated,
    #[error("`synchronous_commit` is off, so a crash would forget work that was done; turn it on for this role")]
    Asynchronous,
    #[error("the database's encoding is {0}, in which one event's text could fail every claim; create it as UTF8")]
    Encoding(String),
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
    #[error("the schema could not be migrated: {0}")]
    Migrate(#[from] sqlx::migrate::MigrateError),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match (&error, sqlstate(&error).as_deref()) {
            (sqlx::Error::PoolTimedOut, _) => Self::Unreachable,
            (_, Some("42P01" | "42703" | "3F000")) => Self::NotMigrated,
            _ => Self::Database(error),
        }
    }
}

impl Error {
    /// Whether the transaction lost a race with another, so that running it again at once will work.
    pub fn is_race(&self) -> bool {
        matches!(self, Self::Database(error) if matches!(sqlstate(error).as_deref(), Some("23505" | "40001" | "40P01")))
    }
}

pub fn sqlstate(error: &sqlx::Error) -> Option<String> {
    Some(error.as_database_error()?.code()?.into_owned())
}

/// One consumer's schema in one database.
#[derive(Clone)]
pub struct Ledger {
    pool: PgPool,
    schema: Arc<str>,
}

impl Ledger {
    /// Everything is `local`, as PgBouncer may give the next transaction another connection. The timeout frees
    /// the locks of a process that froze. Plans are cached, and one made while a table was empty would otherwise
    /// go on scanning it.
    const BEGIN: &str = "begin isolation level read committed; \
        set local idle_in_transaction_session_timeout = '15s'; set local enable_seqscan = off; set local jit = off";

    pub async fn begin(&self) -> Result<Transaction, Error> {
        Ok(Transaction { inner: self.pool.begin_with(Self::BEGIN).await?, schema: self.schema.clone() })
    }

    /// The same ledger through one new connection. A pool hands its connections out in turn, so a busy loop that shared
    /// it would find each server process with cold caches.
    pub fn on_own_connection(&self) -> Self {
        let (pool, server) = (self.pool.options().clone().max_connections(1), self.pool.connect_options());
        Self { pool: pool.connect_lazy_with((*server).clone()), schema: self.schema.clone() }
    }

    pub fn schema(&self) -> &str {
        &self.schema
    }
}

/// A transaction that knows its ledger's schema. Its statements name that as `{schema}`.
pub struct Transaction {
    inner: sqlx::Transaction<'static, Postgres>,
    schema: Arc<str>,
}

impl Transaction {
    pub fn schema(&self) -> &str {
        &self.schema
    }

    pub fn query(&self, sql: &'static str) -> Query<'static, Postgres, PgArguments> {
        sqlx::query(qualify(sql, &self.schema))
    }

    pub fn query_as<T>(&self, sql: &'static str) -> QueryAs<'static, Postgres, T, PgArguments>
    where
        T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
    {
        sqlx::query_as(qualify(sql, &self.schema))
    }

    pub fn query_scalar<T>(&self, sql: &'static str) -> QueryScalar<'static, Postgres, T, PgArguments>
    where
        (T,): for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
    {
        sqlx::query_scalar(qualify(sql, &self.schema))
    }

    /// Ends the transaction and its connection, so that the pool makes a new one. It is the server that ends it, as
    /// PgBouncer would keep its own.
    pub(crate) async fn discard_connection(&mut self) {
        let _ = self.query("select pg_terminate_backend(pg_backend_pid())").execute(&mut **self).await;
    }

    /// After a failed statement PostgreSQL rolls back here without an error, so never ignore one before this.
    pub async fn commit(self) -> Result<(), Error> {
        Ok(self.inner.commit().await?)
    }
}

impl Deref for Transaction {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.inner
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.inner
    }
}

/// Safe, because [`Settings`] makes schema names of letters, digits and `_` only.
fn qualify(sql: &'static str, schema: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(sql.replace("{schema}", schema))
}

/// One column of a batch, to bind as an array.
pub fn column<'a, Row, T>(rows: &'a [Row], value: impl FnMut(&'a Row) -> T) -> Vec<T> {
    rows.iter().map(value).collect()
}
