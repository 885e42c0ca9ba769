//! A ledger's connections and transactions.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use jiff::Timestamp;
use sqlx::{
    AssertSqlSafe, Executor, PgConnection, PgPool, Postgres,
    postgres::PgArguments,
    query::{Query, QueryAs, QueryScalar},
};

use crate::{Error, Time, error::HAS_MET_POOLER};

pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

/// Everything is `local`, as PgBouncer may give the next transaction another connection. The timeout frees the locks of
/// a process that froze. Plans are cached, and one made while a table was empty would otherwise go on scanning it.
const BEGIN: &str = "begin isolation level read committed; \
    set local idle_in_transaction_session_timeout = '15s'; set local enable_seqscan = off; set local jit = off";

type Inner = sqlx::Transaction<'static, Postgres>;

/// One consumer's schema in one database.
#[derive(Clone)]
pub struct Ledger {
    pub(crate) pool: PgPool,
    schema: Arc<str>,
    /// Where the ledger's own connection waits between transactions, if it has one.
    own: Option<Arc<Mutex<Option<Inner>>>>,
    /// Whether its transactions fail while the ledger is unverified.
    pub(crate) is_for_claims: bool,
    /// In microseconds.
    last_filed: Arc<AtomicI64>,
}

impl Ledger {
    /// `schema` goes into statements as it is, so it must have only letters, digits and `_`.
    pub fn new(pool: PgPool, schema: &str) -> Self {
        Self { pool, schema: schema.into(), own: None, is_for_claims: false, last_filed: Arc::default() }
    }

    pub async fn begin(&self) -> Result<Transaction, Error> {
        self.begin_with("").await
    }

    /// `settings` are further statements that go in the same round trip.
    pub async fn begin_with(&self, settings: &'static str) -> Result<Transaction, Error> {
        if HAS_MET_POOLER.load(Relaxed) {
            return Err(Error::Pooler);
        }
        let begin = || AssertSqlSafe(format!("{BEGIN}; {settings}"));
        let mut kept = self.own.as_ref().and_then(|own| own.lock().unwrap().take());
        if let Some(inner) = &mut kept {
            // The server may have gone while the connection waited.
            let begun = tokio::time::timeout(PATIENCE, inner.execute(sqlx::raw_sql(begin()))).await;
            kept = kept.filter(|_| matches!(begun, Ok(Ok(_))));
        }
        let inner = match kept {
            Some(inner) => inner,
            // Boxed, or the future of every transaction would have room for making a connection, at each level above it.
            None => Box::pin(self.pool.begin_with(begin())).await?,
        };
        Ok(Transaction { inner, ledger: self.clone() })
    }

    /// The same ledger through one new connection, for a busy loop. A pool hands its connections out in turn, so the loop
    /// would find each server process with cold caches. It also spends a round trip on each one that it takes back.
    pub fn on_own_connection(&self) -> Self {
        Self { own: Some(Arc::default()), ..self.on_spare_connection() }
    }

    /// The same ledger through one further connection, which is made only when it is needed.
    pub fn on_spare_connection(&self) -> Self {
        let (pool, server) = (self.pool.options().clone().max_connections(1), self.pool.connect_options());
        Self { pool: pool.connect_lazy_with((*server).clone()), own: None, ..self.clone() }
    }

    /// For claiming what the broker hands over, which has to wait while the ledger is [unverified](crate::restores).
    pub fn for_claims(&self) -> Self {
        Self { is_for_claims: true, ..self.on_own_connection() }
    }

    pub fn schema(&self) -> &str {
        &self.schema
    }

    /// Makes the history's partitions for the week of `now` and the next, if they are missing.
    pub async fn add_partitions(&self, now: Timestamp) -> Result<(), Error> {
        let mut tx = self.begin().await?;
        tx.query("select {schema}.add_partitions($1)").bind(Time(now)).execute(&mut *tx).await?;
        tx.commit().await
    }

    /// A time for a new row of history: `now`, or just after the last row. A key finds its row by this time, so the fewer
    /// rows share one, the quicker that is.
    pub(crate) fn next_filing_time(&self, now: Timestamp) -> Time {
        self.last_filed.fetch_max(now.as_microsecond(), Relaxed);
        Time(Timestamp::from_microsecond(self.last_filed.fetch_add(1, Relaxed)).unwrap_or(now))
    }
}

/// A transaction that knows its ledger's schema. Its statements name that as `{schema}`.
pub struct Transaction {
    inner: Inner,
    pub(crate) ledger: Ledger,
}

impl Transaction {
    pub fn schema(&self) -> &str {
        &self.ledger.schema
    }

    pub fn query(&self, sql: &'static str) -> Query<'static, Postgres, PgArguments> {
        sqlx::query(qualify(sql, self.schema()))
    }

    pub fn query_as<T>(&self, sql: &'static str) -> QueryAs<'static, Postgres, T, PgArguments>
    where
        T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
    {
        sqlx::query_as(qualify(sql, self.schema()))
    }

    pub fn query_scalar<T>(&self, sql: &'static str) -> QueryScalar<'static, Postgres, T, PgArguments>
    where
        (T,): for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
    {
        sqlx::query_scalar(qualify(sql, self.schema()))
    }

    /// Waits for work that does not use the transaction, and keeps the server from ending that as idle meanwhile.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Error> {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(PATIENCE, &mut work).await {
                Ok(result) => return Ok(result),
                Err(_) => _ = self.inner.execute("select").await?,
            }
        }
    }

    /// Ends the transaction and its connection, so that the pool makes a new one. It is the server that ends it, as
    /// PgBouncer would keep its own.
    pub(crate) async fn discard_connection(&mut self) {
        let _ = self.query("select pg_terminate_backend(pg_backend_pid())").execute(&mut **self).await;
    }

    /// Rolls back.
    pub(crate) fn into_ledger(self) -> Ledger {
        self.ledger
    }

    /// After a failed statement PostgreSQL rolls back here without an error, so never ignore one before this.
    pub async fn commit(mut self) -> Result<(), Error> {
        let Some(own) = &self.ledger.own else { return Ok(self.inner.commit().await?) };
        // To sqlx the transaction stays open, which keeps the connection out of the pool.
        self.inner.execute("commit").await?;
        *own.lock().unwrap() = Some(self.inner);
        Ok(())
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

pub(crate) fn qualify(sql: &'static str, schema: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(sql.replace("{schema}", schema))
}
