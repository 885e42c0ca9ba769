use sqlx::{
    Connection, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};

use crate::{Error, Ledger, qualify};

/// The migrations of one folder under `migrations/`, in order.
#[derive(Clone, Copy)]
pub struct Schema {
    pub kind: &'static str,
    pub steps: &'static [&'static str],
}

impl Schema {
    pub const JOURNAL: Self =
        Self { kind: "journal", steps: &[include_str!("../../../migrations/journal/0001_journal.sql")] };
    pub const INBOX: Self = Self { kind: "inbox", steps: &[include_str!("../../../migrations/inbox/0001_inbox.sql")] };
    pub const EFFECT: Self =
        Self { kind: "effect", steps: &[include_str!("../../../migrations/effect/0001_effect.sql")] };
}

impl Ledger {
    /// Needs a direct connection: the migrator's lock belongs to the session, which PgBouncer does not keep.
    pub async fn migrate(&self, schemas: &[Schema]) -> Result<(), Error> {
        let mut connection = self.pool.acquire().await?.detach();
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
                    qualify(sql, &self.schema).into_sql_str(),
                    false,
                )
            };
            let mut migrator = Migrator::with_migrations((1..).zip(steps.iter().copied()).map(step).collect());
            migrator.create_schema(self.schema.to_string());
            migrator.dangerous_set_table_name(format!("{}._migrations_{kind}", self.schema));
            // After a rollback, the older program meets migrations that it does not know.
            migrator.set_ignore_missing(true);
            migrator.run_direct(None, &mut connection, false).await?;
        }
        Ok(connection.close().await?)
    }
}
