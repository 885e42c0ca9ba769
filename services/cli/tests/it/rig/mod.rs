//! One test's own servers, configuration and processes.

pub mod broker;
pub mod browser;
mod service;
pub mod stripe;

use std::{
    fs,
    path::Path,
    process::{Command, Output},
    sync::Arc,
};

use config::Document;
use effect::{Definition, Setup};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tempfile::TempDir;
use testkit::{
    eventually,
    local::{Mailpit, Postgres, free_port},
    tools,
};

pub use self::{
    broker::Broker,
    service::{Service, answer},
};

pub const HOOKLATCH: &str = env!("CARGO_BIN_EXE_hooklatch");
pub const TOKEN: &str = "read-token";

const COMMON: &str = r#"
environment = "test"
stream.url = { env = "STREAM_URL" }
database.url = { env = "DATABASE_URL" }
ingress.listen = "127.0.0.1:0"
"#;

pub const BILLING: &str = r#"
[sources.billing]
provider = "stripe"
secrets = [{ env = "STRIPE_SECRET" }]
"#;

pub const ACCESS: &str = r#"
[effects.access]
kind = "entitlement"
listen = "127.0.0.1:0"
token = "read-token"
sources = ["billing"]
features = { price_pro = ["pro"], price_team = ["pro", "team"] }
"#;

pub const CONTACTS: &str = r#"
[effects.contacts]
kind = "crm"
destination = "postgres"
retry_delay = "50ms"
[[effects.contacts.rules]]
name = "customer"
source = "billing"
types = ["customer.created", "customer.updated"]
match.stripe_id = "body.data.object.id"
fields.email = "body.data.object.email"
fields.name = "body.data.object.name"
"#;

pub const MAIL: &str = r#"
[effects.mail]
kind = "email"
smtp.url = { env = "SMTP_URL" }
from = "Shop <billing@example.com>"
retry_delay = "50ms"
lease = "3s"
[[effects.mail.rules]]
name = "receipt"
source = "billing"
types = ["invoice.paid"]
once_per = "body.data.object.id"
to = "{{ body.data.object.customer_email }}"
subject = "Receipt {{ body.data.object.id }}"
text = "We received {{ body.data.object.amount_paid | money(body.data.object.currency) }}."
"#;

/// An http effect named `app` that forwards every event. `settings` must say whether the receiver deduplicates.
pub fn forward(url: &str, settings: &str) -> String {
    format!(
        "[effects.app]\nkind = 'http'\nurl = '{url}'\nlease = '2s'\nretry_delay = '50ms'\n{settings}\n\
         [[effects.app.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['*']\n"
    )
}

/// Keeps a stand-in from answering until the test lets it.
#[derive(Clone, Default)]
pub struct Gate(tokio::sync::watch::Sender<bool>);

impl Gate {
    pub async fn pass(&self) {
        let _ = self.0.subscribe().wait_for(|is_open| *is_open).await;
    }

    pub fn open(&self) {
        self.0.send_replace(true);
    }
}

pub struct Rig {
    pub broker: Broker,
    pub postgres: Postgres,
    pub mailpit: Mailpit,
    /// Further variables for every command.
    pub env: Vec<(&'static str, String)>,
    /// Last, so that it goes after the servers have stopped.
    pub folder: TempDir,
}

impl Rig {
    /// Starts the servers, and migrates a configuration made of `parts`.
    pub async fn new(parts: &[&str]) -> Self {
        let rig = Self::unconfigured().await;
        rig.migrate(parts).await;
        rig
    }

    pub async fn unconfigured() -> Self {
        Self::with_broker(async |folder| Broker::shared(folder).await).await
    }

    /// For a test that stops its broker.
    pub async fn on_own_broker(nodes: usize, parts: &[&str]) -> Self {
        let rig = Self::with_broker(async |folder| Broker::own(folder, nodes).await).await;
        rig.migrate(parts).await;
        rig
    }

    pub async fn with_broker(start: impl AsyncFnOnce(&Path) -> Broker) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            broker: start(&folder.path().join("broker")).await,
            postgres: Postgres::start(&tools(), &folder.path().join("postgres")).await.unwrap(),
            mailpit: Mailpit::start(&tools(), &folder.path().join("mailpit"), free_port(), &["--enable-chaos"])
                .await
                .unwrap(),
            env: Vec::new(),
            folder,
        }
    }

    pub fn configure(&self, parts: &[&str]) {
        let text = [COMMON, &self.broker.settings(), "\n", &parts.join("\n")].concat();
        fs::write(self.folder.path().join("hooklatch.toml"), text).unwrap();
    }

    pub async fn migrate(&self, parts: &[&str]) {
        self.configure(parts);
        self.succeed("migrate").await;
    }

    /// `line` is a command line without quotes.
    pub fn command(&self, line: &str) -> Command {
        self.program(Path::new(HOOKLATCH), line)
    }

    pub fn program(&self, program: &Path, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(line.split(' ')).current_dir(self.folder.path()).env_remove("HOOKLATCH_CONFIG");
        command
            .env("STREAM_URL", self.broker.url())
            .env("DATABASE_URL", &self.postgres.url)
            .env("STRIPE_SECRET", stripe::SECRET);
        command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", self.mailpit.smtp_port));
        command.envs(self.env.iter().cloned());
        command
    }

    pub async fn succeed(&self, line: &str) -> String {
        let (succeeded, text) = run(self.command(line)).await;
        assert!(succeeded, "`{line}` failed:\n{text}");
        text
    }

    pub async fn fail(&self, line: &str) -> String {
        let (succeeded, text) = run(self.command(line)).await;
        assert!(!succeeded, "`{line}` succeeded:\n{text}");
        text
    }

    /// Starts `hooklatch serve WHAT`, and waits until it is ready.
    pub async fn serve(&self, what: &str) -> Service {
        self.start(self.command(&format!("serve {what}"))).await
    }

    pub async fn start(&self, command: Command) -> Service {
        let service = Service::spawn(command, self.folder.path()).await;
        service.ready().await;
        service
    }

    /// Migrates and runs an effect of the kind `external` in this process, until the result is dropped.
    pub async fn external(&self, name: &str, define: fn(&Setup) -> Option<Definition>) -> impl Sized + use<> {
        effect::program::install_crypto();
        let document = self.document();
        let root = document.root();
        let (shared, mut effects) = (consumer::Shared::read(&root), root.named_sections("effects").into_iter());
        let (named, section) = effects.find(|(named, _)| named.name == name).unwrap();
        let definition = define(&Setup::new(&named, &section, &shared)).unwrap();
        let parts = effect::program::Installation { effects: vec![&definition], ..Default::default() };
        effect::program::migrate(&shared, parts, Default::default()).await.unwrap();

        let (mut process, mut task) =
            (telemetry::Process::new(telemetry::Shutdown::new()), tokio::task::JoinSet::new());
        definition.start(self.stream(), &mut process).unwrap();
        task.spawn(process.run());
        task
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.postgres.url).await.unwrap()
    }

    /// Each row as its columns joined by `|`. `@name.` stands for the schema of the inbox or of that effect.
    pub async fn sql(&self, statements: &str) -> Vec<String> {
        let statements = statements.replace("@inbox.", "hooklatch_inbox.").replace(" @", " hooklatch_effect_");
        let rows = sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(&mut self.connect().await).await.unwrap();
        let text =
            |row: &sqlx::postgres::PgRow, index| row.get_unchecked::<Option<String>, _>(index).unwrap_or_default();
        rows.iter().map(|row| Vec::from_iter((0..row.len()).map(|index| text(row, index))).join("|")).collect()
    }

    pub async fn await_sql(&self, statement: &str, expected: &[&str]) {
        // A failure then names the statement.
        testkit::until(async || (statement, self.sql(statement).await), |(_, rows)| rows == expected).await;
    }

    /// Makes the ledgers look as if `period` had passed. The stream, and the payloads in the ledgers, keep their age.
    pub async fn let_pass(&self, period: &str, ledgers: &[&str]) {
        for name in ledgers {
            let schema =
                if *name == "inbox" { "hooklatch_inbox".to_owned() } else { format!("hooklatch_effect_{name}") };
            self.sql(&include_str!("../../fixtures/let_pass.sql").replace("LEDGER", &schema).replace("PERIOD", period))
                .await;
        }
    }

    /// Leaves the effect as if it had never had an event.
    pub async fn wipe(&self, effect: &str) {
        self.sql(
            &["keys", "work", "contents", "history"].map(|table| format!("delete from @{effect}.{table}")).join(";"),
        )
        .await;
    }

    /// Delivers the events so that `effect` has handled each before the next arrives.
    pub async fn in_turn(&self, ingress: &Service, effect: &str, events: &[&serde_json::Value]) {
        for event in events {
            ingress.deliver(event).await;
            self.settle(&[effect]).await;
        }
    }

    /// Lists in `writes` each write of a contact that survives. While the advisory lock 1 is held, a claim stops after
    /// its writes and before its commit.
    pub async fn watch_contact_writes(&self) {
        self.sql(
            "create table writes (value text);
             create function note() returns trigger language plpgsql as
                $$ begin insert into public.writes values (new.match_value); return new; end $$;
             create trigger note after insert or update on @contacts.records for each row execute function note();
             create function stall() returns trigger language plpgsql as $$ begin perform pg_advisory_xact_lock_shared(1); return new; end $$;
             create trigger stall before insert on @contacts.keys for each row execute function stall()",
        )
        .await;
    }

    /// Each of the effect's actions as `event|state|reason`.
    pub async fn states(&self, effect: &str) -> Vec<String> {
        self.sql(&format!("select event_id, state, a.reason from @{effect}.actions a join @{effect}.receipts using (event_key) order by 1")).await
    }

    /// The subjects in the mailbox, sorted.
    pub async fn subjects(&self) -> Vec<String> {
        let mut subjects = Vec::from_iter(self.mailpit.messages().await.unwrap().into_iter().map(|mail| mail.subject));
        subjects.sort();
        subjects
    }

    fn document(&self) -> Document {
        let mut document = Document::load(&self.folder.path().join("hooklatch.toml")).unwrap();
        document.set(&["stream", "url"], &self.broker.url());
        document.set(&["database", "url"], &self.postgres.url);
        document
    }

    /// The configured stream, as the services see it.
    pub fn stream(&self) -> Arc<dyn stream::Stream> {
        stream::open(&stream::Settings::read(&self.document().root(), "test")).unwrap()
    }

    /// Waits until the named consumers have acknowledged everything, and have no action pending or running.
    /// What a test sees after this is final.
    pub async fn settle(&self, consumers: &[&str]) {
        let stream = self.stream();
        for name in consumers {
            let consumer = if *name == "inbox" { "inbox".to_owned() } else { format!("effect-{name}") };
            eventually(Ok(0), async || {
                stream.backlog(&consumer).await.map(|backlog| backlog.messages).map_err(|error| error.to_string())
            })
            .await;
            if *name != "inbox" {
                self.await_sql(
                    &format!(
                        "select state, reason from @{}.actions where state in ('pending', 'running')",
                        name.replace('-', "_")
                    ),
                    &[],
                )
                .await;
            }
        }
    }

    /// Sets the consumers back to the start of the stream. No process may be reading.
    pub async fn rewind(&self, consumers: &[&str]) {
        for consumer in consumers {
            self.broker.delete_consumer(consumer).await;
        }
        self.succeed("migrate").await;
        for consumer in consumers {
            assert!(self.stream().backlog(consumer).await.unwrap().messages > 0, "{consumer} was not rewound");
        }
    }
}

/// Whether the command succeeded, and all that it printed.
pub async fn run(command: Command) -> (bool, String) {
    let Output { status, stdout, stderr } =
        tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
