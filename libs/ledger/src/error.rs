use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sqlx::{migrate::MigrateError, postgres::PgDatabaseError};

/// Such a pooler can run one statement in the place of another, so a process that has met one begins no more transactions.
pub(crate) static HAS_MET_POOLER: AtomicBool = AtomicBool::new(false);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the database cannot be reached, or has no free connection")]
    Unreachable,
    #[error("the ledger is missing or older than this program; run `hooklatch migrate`")]
    NotMigrated,
    #[error("the ledger has been upgraded to format {0}, which this program is too old for; run the new release")]
    TooNew(i32),
    #[error(
        "not claiming: this process has other rules than those that `hooklatch migrate` last recorded. \
         Restart it with the current configuration, or migrate with this one"
    )]
    OtherRules,
    #[error(
        "not claiming: PostgreSQL has restarted or been restored, and the ledger has yet to be compared with the stream"
    )]
    Unverified,
    #[error(
        "stopped: this machine's clock is {0} seconds from PostgreSQL's, so its deadlines would be wrong; set the clock"
    )]
    Clock(i64),
    #[error("`synchronous_commit` is off, so a crash would forget work that was done; turn it on for this role")]
    Asynchronous,
    #[error("the database's encoding is {0}, in which one event's text could fail every claim; create it as UTF8")]
    Encoding(String),
    #[error("another process changed the same rows at the same time")]
    Race,
    #[error(
        "a connection pooler is mixing up prepared statements. In transaction mode, PgBouncer must be 1.21 or later, \
         with `max_prepared_statements` above 0. Mend that, and restart this process"
    )]
    Pooler,
    #[error(
        "a backup is reading the ledger, and changing its tables would stall it; migrate again when that has ended"
    )]
    BeingDumped,
    #[error("the database failed: {}", describe(.0))]
    Database(sqlx::Error),
    #[error("the schema could not be migrated: {0}")]
    Migrate(#[source] MigrateError),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match (&error, sqlstate(&error).as_deref()) {
            (sqlx::Error::PoolTimedOut, _) => Self::Unreachable,
            (_, Some("42P01" | "42703" | "3F000")) => Self::NotMigrated,
            _ if is_from_pooler(&error) => {
                HAS_MET_POOLER.store(true, Relaxed);
                Self::Pooler
            }
            _ => Self::Database(error),
        }
    }
}

impl From<MigrateError> for Error {
    fn from(error: MigrateError) -> Self {
        match error {
            MigrateError::Execute(error) if is_from_pooler(&error) => error.into(),
            error => Self::Migrate(error),
        }
    }
}

/// A prepared statement is missing from the server's connection, or is there already.
fn is_from_pooler(error: &sqlx::Error) -> bool {
    matches!(sqlstate(error).as_deref(), Some("26000" | "42P05"))
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        // Its text could quote a stored value, and this error is logged.
        Self::Database(sqlx::Error::Decode(format!("a stored row is not as expected ({:?})", error.classify()).into()))
    }
}

impl Error {
    /// Whether the transaction lost a race with another, so that making it again at once will work.
    pub fn is_race(&self) -> bool {
        matches!(self, Self::Race) || matches!(self.code(), Some("23505" | "40001" | "40P01"))
    }

    pub fn is_lock_timeout(&self) -> bool {
        self.code() == Some("55P03")
    }

    /// The code is that of any broken check, and the message depends on the server's language.
    pub(crate) fn is_missing_partition(&self) -> bool {
        self.of_server().is_some_and(|error| error.routine() == Some("ExecFindPartition"))
    }

    pub(crate) fn code(&self) -> Option<&str> {
        self.of_server().map(PgDatabaseError::code)
    }

    pub(crate) fn of_server(&self) -> Option<&PgDatabaseError> {
        match self {
            Self::Database(error)
            | Self::Migrate(MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) => {
                error.as_database_error()?.try_downcast_ref()
            }
            _ => None,
        }
    }
}

/// Without the line of PostgreSQL's own source code, which reads like a line of the user's statement.
pub fn describe(error: &sqlx::Error) -> String {
    error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().to_owned())
}

pub fn sqlstate(error: &sqlx::Error) -> Option<String> {
    Some(error.as_database_error()?.code()?.into_owned())
}

/// Makes a transaction again while it loses races. Each lost race means that a rival committed, so a few tries do.
pub async fn retry_races<T, Try>(mut transaction: impl FnMut() -> Try) -> Result<T, Error>
where
    Try: Future<Output = Result<T, Error>>,
{
    for _ in 0..20 {
        match transaction().await {
            Err(error) if error.is_race() => {}
            result => return result,
        }
    }
    transaction().await
}
