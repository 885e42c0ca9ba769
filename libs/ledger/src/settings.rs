use std::time::Duration;

use config::{Fault, Secret, Section};
use sqlx::{
    ConnectOptions, Connection,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::{Ledger, connection::PATIENCE};

const JUST_TRIED: Duration = Duration::from_millis(50);

const MOST_CONNECTIONS: u32 = 1000;

const EXAMPLE: &str = "postgres://user:password@host:5432/database";

/// The table `[database]`, or an effect's own.
#[derive(Clone)]
pub struct Settings {
    url: Secret<PgConnectOptions>,
    prefix: String,
    connections: u32,
}

impl Settings {
    pub fn read(root: &Section) -> Self {
        let section = root.section("database");
        let prefix = section.optional("prefix").unwrap_or_else(|| "hooklatch".to_owned());
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        // With an effect's name it has to fit the 63 bytes to which PostgreSQL cuts a name.
        if prefix.len() > 15 || !prefix.bytes().all(allowed) || prefix.starts_with(|first: char| first.is_ascii_digit())
        {
            section.fault(
                "prefix",
                "it cannot start a schema's name",
                "use up to 15 of a-z, 0-9 and _, a letter first",
            );
        }
        let connections = section.count("connections", MOST_CONNECTIONS).unwrap_or(6);
        Self { url: section.server_url(EXAMPLE, parse), prefix, connections }
    }

    /// These settings with what `effect` changes of them.
    pub fn for_effect(&self, effect: &Section) -> Self {
        self.with(&effect.section("database"))
    }

    /// These settings with the `url` and `connections` of `section`.
    pub fn with(&self, section: &Section) -> Self {
        Self {
            url: section.secret("url", parse).unwrap_or_else(|| self.url.clone()),
            prefix: self.prefix.clone(),
            connections: section.count("connections", MOST_CONNECTIONS).unwrap_or(self.connections),
        }
    }

    pub fn inbox(&self) -> Result<Ledger, Fault> {
        self.open("inbox")
    }

    /// `name` is the effect's name in keys, so a rename with `was` keeps the schema.
    pub fn effect(&self, name: &str) -> Result<Ledger, Fault> {
        self.open(&format!("effect_{name}"))
    }

    pub fn outbox(&self, source: &str) -> Result<Ledger, Fault> {
        self.open(&format!("outbox_{source}"))
    }

    /// It connects when first used, so a service can start before its database.
    fn open(&self, name: &str) -> Result<Ledger, Fault> {
        let schema =
            format!("{}_{name}", self.prefix).to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        // PgBouncer refuses `extra_float_digits`.
        let options =
            self.url.resolve()?.application_name(&schema).extra_float_digits(None).disable_statement_logging();
        let pool = PgPoolOptions::new().max_connections(self.connections).acquire_timeout(PATIENCE);
        // A connection is tried as it comes back, so one that is taken again at once need not be.
        let pool = pool.test_before_acquire(false).before_acquire(|connection, usage| {
            Box::pin(async move {
                if usage.idle_for < JUST_TRIED { Ok(true) } else { connection.ping().await.map(|()| true) }
            })
        });
        // A connection's buffers would otherwise stay as large as the largest event that it has carried.
        let pool = pool.after_release(|connection, _| {
            connection.shrink_buffers();
            Box::pin(async { Ok(true) })
        });
        Ok(Ledger::new(pool.connect_lazy_with(options), &schema))
    }
}

fn parse(url: &str) -> Result<PgConnectOptions, String> {
    let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
    let options = url.parse().ok().filter(|_| is_postgres);
    options.ok_or_else(|| {
        format!("write a URL such as {EXAMPLE}, with special characters in the password percent-encoded")
    })
}
