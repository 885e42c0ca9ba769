use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use sqlx::{
    Connection, Executor, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

use crate::{Error, Ledger, connection::qualify};

/// The migrations of one folder under `migrations/`, in order.
#[derive(Clone, Copy)]
pub struct Schema {
    pub kind: &'static str,
    pub steps: &'static [&'static str],
}

impl Schema {
    pub const JOURNAL: Self = Self {
        kind: "journal",
        steps: &[
            include_str!("../../../migrations/journal/0001_journal.sql"),
            include_str!("../../../migrations/journal/0002_partitions.sql"),
        ],
    };
    pub const INBOX: Self = Self {
        kind: "inbox",
        steps: &[
            include_str!("../../../migrations/inbox/0001_inbox.sql"),
            include_str!("../../../migrations/inbox/0002_keys_and_history.sql"),
        ],
    };
    pub const EFFECT: Self = Self {
        kind: "effect",
        steps: &[
            include_str!("../../../migrations/effect/0001_effect.sql"),
            include_str!("../../../migrations/effect/0002_keys_work_and_history.sql"),
        ],
    };
}

/// Running services queue behind a migration that waits for a lock. So it waits only briefly, and tries again.
pub(crate) async fn patiently<T, Try>(work: impl FnMut() -> Try) -> Result<T, Error>
where
    Try: Future<Output = Result<T, Error>>,
{
    let tries = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(60);
    work.retry(tries).when(|error| error.is_lock_timeout() || error.is_race()).await
}

impl Ledger {
    /// Needs a direct connection: the migrator's lock belongs to the session, which PgBouncer does not keep.
    pub async fn migrate(&self, schemas: &[Schema]) -> Result<(), Error> {
        patiently(|| self.try_to_migrate(schemas)).await
    }

    async fn try_to_migrate(&self, schemas: &[Schema]) -> Result<(), Error> {
        let mut connection = self.pool.acquire().await?.detach();
        connection.execute("set lock_timeout = '1s'").await?;
        let encoding: String = sqlx::query_scalar("show server_encoding").fetch_one(&mut connection).await?;
        if encoding != "UTF8" {
            return Err(Error::Encoding(encoding));
        }
        for Schema { kind, steps } in schemas {
            let step = |(version, sql)| {
                Migration::new(
                    version,
                    (*kind).into(),
                    MigrationType::Simple,
                    qualify(sql, self.schema()).into_sql_str(),
                    false,
                )
            };
            let mut migrator = Migrator::with_migrations((1..).zip(steps.iter().copied()).map(step).collect());
            migrator.create_schema(self.schema().to_owned());
            migrator.dangerous_set_table_name(format!("{}._migrations_{kind}", self.schema()));
            // After a rollback, the older program meets migrations that it does not know.
            migrator.set_ignore_missing(true);
            migrator.run_direct(None, &mut connection, false).await?;
        }
        Ok(connection.close().await?)
    }
}
