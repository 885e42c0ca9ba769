//! What runs on the host and keeps its power: hooklatch's services and Mailpit. This also reads the destinations.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use anyhow::{bail, ensure};
use hooklatch_proof::{Arrival, Installation};
use local::{Daemon, Mailpit, Tools, free_port};
use serde_json::Value;
use sqlx::{Connection, Executor, PgConnection};

use crate::guest::Guest;

pub struct System {
    pub ingress_port: u16,
    services: BTreeMap<&'static str, Daemon>,
    hooklatch: Installation,
    mailpit: Mailpit,
    database_url: String,
}

impl System {
    pub async fn start(program: &Path, tools: &Tools, folder: &Path, guest: &Guest) -> anyhow::Result<Self> {
        let mailpit = Mailpit::start(tools, &folder.join("mailpit"), free_port(), &[]).await?;
        let env = vec![
            ("STREAM_URL", guest.stream_url.clone()),
            ("DATABASE_URL", guest.database_url.clone()),
            ("SMTP_URL", format!("smtp://127.0.0.1:{}", mailpit.smtp_port)),
        ];
        let hooklatch = Installation { program: program.to_owned(), folder: folder.to_owned(), env };
        let ingress_port = free_port();
        let settings = (include_str!("hooklatch.toml").replace("<ingress>", &ingress_port.to_string()))
            .replace("<admin>", &free_port().to_string());
        fs::write(folder.join("hooklatch.toml"), settings)?;

        let mut database = PgConnection::connect(&guest.database_url).await?;
        database.execute("create schema shop; create table shop.credits (invoice text, amount bigint)").await?;
        hooklatch.run("migrate").await?;
        // An installation is older than its traffic. Without this, a cut with syncs off would take the tables too.
        database.execute("checkpoint").await?;
        database.execute("copy (select where false) to program 'sync'").await?;

        let mut services = BTreeMap::new();
        for what in ["ingress", "inbox", "effect credits", "effect mail", "admin"] {
            let mut service = hooklatch.service(what, what.trim_start_matches("effect "));
            service.start()?;
            services.insert(what, service);
        }
        Ok(Self { ingress_port, services, hooklatch, mailpit, database_url: guest.database_url.clone() })
    }

    /// Nothing restarts a service here, so each has to come through every cut by itself.
    pub fn ensure_alive(&mut self) -> anyhow::Result<()> {
        for (what, service) in &mut self.services {
            if let Some(status) = service.exit_status() {
                bail!("`hooklatch serve {what}` ended with {status}");
            }
        }
        Ok(())
    }

    /// Fails while hooklatch says that it has work left. Whether it has done it right is for the checker to say.
    pub async fn ensure_rest(&self) -> anyhow::Result<()> {
        let status: Value = serde_json::from_str(&self.hooklatch.run("status --json").await?)?;
        for consumer in status["effects"].as_array().into_iter().flatten().chain([&status["inbox"]]) {
            let (name, lag, states) = (&consumer["name"], &consumer["lag_messages"], &consumer["states"]);
            ensure!(consumer["unreachable"].is_null(), "{name} is unreachable: {}", consumer["unreachable"]);
            ensure!(consumer["is_unverified"] == false, "{name} has not compared its ledger with the stream");
            let is_working = !states["running"].is_null() || !consumer["oldest_waiting"].is_null();
            ensure!(lag == 0 && !is_working, "{name} is {lag} messages behind, with the actions {states}");
        }
        Ok(())
    }

    /// What an operator would see: all that `hooklatch status --check` prints, and how it ends.
    pub async fn status(&self) -> anyhow::Result<String> {
        let output = tokio::process::Command::from(self.hooklatch.command("status --check")).output().await?;
        let printed = [output.stdout, output.stderr].concat();
        Ok(format!("$ hooklatch status --check\n{}({})", String::from_utf8_lossy(&printed), output.status))
    }

    pub async fn mails(&self) -> anyhow::Result<Vec<Arrival>> {
        let split = |mail: local::Mail| {
            let (invoice, amount) = mail.subject.split_once(' ').unwrap_or_default();
            (invoice.to_owned(), amount.to_owned())
        };
        Ok(self.mailpit.messages().await?.into_iter().map(split).collect())
    }

    pub async fn credits(&self) -> anyhow::Result<Vec<Arrival>> {
        self.pairs("select invoice, amount::text from shop.credits").await
    }

    /// The events that the inbox has stored with their bodies.
    pub async fn inbox(&self) -> anyhow::Result<Vec<Arrival>> {
        self.pairs(
            "select event_id, '' from hooklatch_inbox.events
             join (select unnest(deliveries) as delivery_id from hooklatch_inbox.payloads) kept using (delivery_id)",
        )
        .await
    }

    /// The event and the state of each mail that the ledger calls unknown or dead.
    pub async fn failed_mails(&self) -> anyhow::Result<Vec<(String, String)>> {
        self.pairs(
            "select event_id, state::text from hooklatch_effect_mail.actions
             join hooklatch_effect_mail.receipts using (event_key) where state in ('unknown', 'dead')",
        )
        .await
    }

    /// It connects each time, as no connection outlives a cut.
    async fn pairs(&self, query: &'static str) -> anyhow::Result<Vec<(String, String)>> {
        let read = async {
            let mut database = PgConnection::connect(&self.database_url).await?;
            let rows = sqlx::query_as(query).fetch_all(&mut database).await?;
            database.close().await?;
            Ok(rows)
        };
        tokio::time::timeout(Duration::from_secs(60), read).await?
    }
}
