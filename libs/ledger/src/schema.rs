use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use sqlx::{
    AssertSqlSafe, Executor, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

use crate::{Error, Ledger, Transaction, connection::qualify};

const LOCK: &str = "set local lock_timeout = '1s'; select pg_advisory_xact_lock(hashtext('hooklatch migrate'))";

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

/// Running services queue behind whatever waits for a table lock. So such work waits only briefly, and is tried again.
pub async fn patiently<T, Try>(work: impl FnMut() -> Try) -> Result<T, Error>
where
    Try: Future<Output = Result<T, Error>>,
{
    let tries = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(60);
    work.retry(tries).when(|error| error.is_lock_timeout() || error.is_race()).await
}

/// A migration that a ledger lacks.
pub struct Step {
    kind: &'static str,
    number: usize,
    sql: &'static str,
}

impl Step {
    pub fn is_first_of_ledger(&self) -> bool {
        self.number == 1 && [Schema::JOURNAL.kind, "outbox"].contains(&self.kind)
    }
}

impl Transaction {
    /// Makes the ledger's tables in this transaction, which is to be rolled back. An upgrade of the ledger's own format is
    /// left out, as it would lock what running processes use.
    pub async fn rehearse(&mut self, ledger: &Ledger, steps: &[Step]) -> Result<(), Error> {
        let is_new = steps.first().is_some_and(Step::is_first_of_ledger);
        let is_format =
            |step: &Step| [Schema::JOURNAL, Schema::INBOX, Schema::EFFECT].iter().any(|own| own.kind == step.kind);
        let start = is_new.then_some("create schema if not exists {schema}; drop table if exists pg_temp.users_views");
        for sql in start.into_iter().chain(steps.iter().filter(|step| is_new || !is_format(step)).map(|step| step.sql))
        {
            self.execute(sqlx::raw_sql(qualify(sql, ledger.schema()))).await?;
        }
        Ok(())
    }
}

impl Ledger {
    /// It fails during a backup if there are any: each would queue for a lock, and the services behind it.
    pub async fn missing_steps(&self, schemas: &[Schema]) -> Result<Vec<Step>, Error> {
        let mut missing = Vec::new();
        for Schema { kind, steps } in schemas {
            let count = AssertSqlSafe(format!("select count(*) from {}._migrations_{kind}", self.schema()));
            let applied = match sqlx::query_scalar::<_, i64>(count)
                .fetch_one(&mut *self.begin().await?)
                .await
                .map_err(Error::from)
            {
                Err(Error::NotMigrated) => 0,
                applied => applied? as usize,
            };
            missing.extend((1..).zip(*steps).skip(applied).map(|(number, sql)| Step { kind, number, sql }));
        }
        // Only a dump keeps a lock on the table of migrations.
        let mut tx = self.begin().await?;
        let is_dumped = tx.query_scalar(
            "select exists (
                select from pg_locks join pg_database d on d.oid = database and datname = current_database()
                where relation = to_regclass('{schema}._migrations_journal') and mode = 'AccessShareLock'
            )",
        );
        if !missing.is_empty() && is_dumped.fetch_one(&mut *tx).await? { Err(Error::BeingDumped) } else { Ok(missing) }
    }

    pub fn shares_database(&self, other: &Self) -> bool {
        let place = |ledger: &Self| {
            let server = ledger.pool.connect_options();
            (server.get_host().to_owned(), server.get_port(), server.get_database().map(str::to_owned))
        };
        place(self) == place(other)
    }

    pub async fn migrate(&self, schemas: &[Schema]) -> Result<(), Error> {
        patiently(|| self.try_to_migrate(schemas)).await
    }

    async fn try_to_migrate(&self, schemas: &[Schema]) -> Result<(), Error> {
        let encoding: String = sqlx::query_scalar("show server_encoding").fetch_one(&mut *self.begin().await?).await?;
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
            // Its own lock belongs to the session, which PgBouncer does not keep. So each step takes one with its transaction.
            migrator.set_locking(false);
            for version in 1..=steps.len() as i64 {
                let mut tx = self.pool.begin_with("begin isolation level read committed").await?;
                tx.execute(LOCK).await?;
                migrator.run_direct(Some(version), &mut *tx, false).await?;
                tx.commit().await?;
            }
        }
        Ok(())
    }
}
