//! Everything that runs: the servers, a link to each, and two replicas of every hooklatch service.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use hooklatch_proof::{Broker, BrokerKind, Installation};
use local::{Daemon, Mailpit, Postgres, Tools, free_port};
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool, postgres::PgPoolOptions};
use tokio::{
    net::TcpListener,
    sync::{Mutex, RwLock},
};

use crate::{campaign::Campaign, crm::Crm, faults::Interventions, link::Link, patience::persist, receiver::Receiver};

pub const CONSUMERS: [&str; 10] =
    ["inbox", "access", "contacts", "credits", "mail", "keyed", "plain", "ordered", "hubspot", "salesforce"];
pub const OTHER_SERVICES: [&str; 3] = ["ingress", "fetcher", "admin"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Broker,
    Postgres,
    Smtp,
    Http,
}

/// What can change in the configuration.
#[derive(Clone, Copy)]
pub struct Rules {
    /// The newest invoices that the SQL effect takes.
    pub generation: u32,
    /// Of the ordered effect's rule.
    pub version: u32,
}

pub struct Cluster {
    pub services: BTreeMap<&'static str, [Mutex<Daemon>; 2]>,
    pub ingress_ports: [u16; 2],
    admin_ports: [u16; 2],
    /// The campaign's own way to PostgreSQL, past the link.
    pub database: PgPool,
    pub database_url: String,
    /// Where `pg_dump` and `psql` are.
    pub clients: PathBuf,
    pub kind: BrokerKind,
    pub broker_port: u16,
    pub broker: Mutex<Daemon>,
    pub postgres: Arc<Mutex<Postgres>>,
    pub mailpit: Mailpit,
    pub receiver: Receiver,
    pub crm: Crm,
    pub links: BTreeMap<Server, Link>,
    /// A failover or a restore of the broker writes this, and what must not be lost with either reads it. It is taken before
    /// any other lock.
    pub timeline: RwLock<()>,
    /// A fault reads this while it makes a ledger forget. An operator writes it until their decision is on the stream.
    pub forgetting: RwLock<()>,
    pub migrating: Mutex<()>,
    /// The old program knows no workflows, so their rules come with the upgrade.
    pub has_chain: AtomicBool,
    pub interventions: std::sync::Mutex<Interventions>,
    /// Its program is a link, to the old program until the upgrade.
    hooklatch: Installation,
    new_program: PathBuf,
    rules: std::sync::Mutex<Rules>,
}

impl Cluster {
    pub async fn start(campaign: &Campaign, program: &Path, folder: &Path) -> anyhow::Result<Self> {
        let kind = campaign.broker;
        let (tools, front) = (Tools::from_env()?, free_port());
        let mut postgres = Postgres::start(&tools, &folder.join("postgres")).await?;
        let mut connection = PgConnection::connect(&postgres.url).await?;
        // Frequent checkpoints keep the recovery from each crash short.
        for statement in [
            "alter system set max_connections = 300",
            "alter system set shared_buffers = '512MB'",
            "alter system set checkpoint_timeout = '30s'",
            "create schema shop",
            "create table shop.credits (object text not null, amount bigint not null)",
        ] {
            connection.execute(statement).await?;
        }
        postgres.restart().await?;
        // Kafka sends its clients on to the port that it advertises, which has to be the link's.
        let advertised = format!("advertised.listeners=PLAINTEXT://127.0.0.1:{front}");
        let broker = Broker::start(kind, &folder.join("broker"), &advertised).await?;
        let mailpit = Mailpit::start(&tools, &folder.join("mailpit"), free_port(), &[]).await?;
        let (receiver, crm, listener) = (Receiver::default(), Crm::default(), TcpListener::bind("127.0.0.1:0").await?);
        let http_port = listener.local_addr()?.port();
        tokio::spawn(axum::serve(listener, receiver.router().merge(crm.router())).into_future());

        let mut links = BTreeMap::new();
        for (server, port, server_port, milliseconds) in [
            (Server::Broker, front, broker.port, 0),
            (Server::Postgres, 0, postgres.port, 0),
            (Server::Smtp, 0, mailpit.smtp_port, 20),
            (Server::Http, 0, http_port, 50),
        ] {
            links.insert(server, Link::start(port, server_port, Duration::from_millis(milliseconds)).await?);
        }
        let address = |port| format!("127.0.0.1:{port}");
        let mut env = vec![
            ("STREAM_URL", kind.url(front)),
            ("DATABASE_URL", postgres.url.replace(&address(postgres.port), &address(links[&Server::Postgres].port))),
            ("SMTP_URL", format!("smtp://{}", address(links[&Server::Smtp].port))),
        ];
        env.extend(campaign.disabled_guard.clone().map(|guard| ("HOOKLATCH_DISABLED_GUARD", guard)));
        let hooklatch = Installation { program: folder.join("hooklatch"), folder: folder.to_owned(), env };
        symlink(campaign.old_program.as_deref().unwrap_or(program), &hooklatch.program)?;

        let replicas = |name: &'static str| {
            let what = if CONSUMERS[1..].contains(&name) { format!("effect {name}") } else { name.to_owned() };
            let replica =
                |number| hooklatch.service(&format!("{what} --config {number}.toml"), &format!("{name}-{number}"));
            (name, [0, 1].map(replica).map(Mutex::new))
        };
        let cluster = Self {
            services: CONSUMERS.into_iter().chain(OTHER_SERVICES).map(replicas).collect(),
            ingress_ports: [free_port(), free_port()],
            admin_ports: [free_port(), free_port()],
            database: PgPoolOptions::new().max_connections(4).connect_lazy(&postgres.url)?,
            database_url: postgres.url.clone(),
            clients: postgres.programs.clone(),
            broker_port: broker.port,
            broker: Mutex::new(broker.daemon),
            postgres: Arc::new(Mutex::new(postgres)),
            timeline: RwLock::default(),
            forgetting: RwLock::default(),
            migrating: Mutex::default(),
            has_chain: false.into(),
            interventions: Default::default(),
            new_program: program.to_owned(),
            rules: Rules { generation: 0, version: 1 }.into(),
            kind,
            mailpit,
            receiver,
            crm,
            links,
            hooklatch,
        };
        cluster.migrate(cluster.rules()).await?;
        for replica in cluster.services.values().flatten() {
            replica.lock().await.start()?;
        }
        Ok(cluster)
    }

    pub fn folder(&self) -> &Path {
        &self.hooklatch.folder
    }

    /// Those that `migrate` last recorded.
    pub fn rules(&self) -> Rules {
        *self.rules.lock().unwrap()
    }

    /// Running processes go on with the old program.
    pub fn install_new_program(&self) -> anyhow::Result<()> {
        fs::remove_file(&self.hooklatch.program)?;
        Ok(symlink(&self.new_program, &self.hooklatch.program)?)
    }

    pub async fn migrate(&self, rules: Rules) -> anyhow::Result<()> {
        let is_new = fs::read_link(&self.hooklatch.program)? == self.new_program;
        for replica in 0..2 {
            let text = [include_str!("hooklatch.toml"), if is_new { include_str!("chain.toml") } else { "" }].concat();
            let text = (text.replace("<generation>", &rules.generation.to_string()))
                .replace("<version>", &rules.version.to_string())
                .replace("<syncs>", if is_new { ", syncs = true" } else { "" })
                .replace("<http>", &format!("http://127.0.0.1:{}", self.links[&Server::Http].port))
                .replace("<ingress>", &self.ingress_ports[replica].to_string())
                .replace("<admin>", &self.admin_ports[replica].to_string());
            // A process may be starting, and must not read half of it.
            let unfinished = self.hooklatch.folder.join("unfinished.toml");
            fs::write(&unfinished, text)?;
            fs::rename(unfinished, self.hooklatch.folder.join(format!("{replica}.toml")))?;
        }
        self.hooklatch.run("migrate --config 0.toml").await?;
        *self.rules.lock().unwrap() = rules;
        self.has_chain.store(is_new, Relaxed);
        Ok(())
    }

    /// The result of a query, once PostgreSQL gives one.
    pub async fn number(&self, query: &str) -> anyhow::Result<i64> {
        persist(|| async {
            Ok(sqlx::query_scalar(AssertSqlSafe(query)).persistent(false).fetch_one(&self.database).await?)
        })
        .await
    }

    /// Asks either replica of admin: a POST if there is a body.
    pub async fn admin(&self, path: &str, body: Option<&Value>) -> anyhow::Result<Value> {
        let (client, port) = (local::http_client(), self.admin_ports[rand::random_range(0..2)]);
        let url = format!("http://127.0.0.1:{port}/v1/{path}");
        let request = body.map_or_else(|| client.get(&url), |body| client.post(&url).json(body));
        let answer = request.bearer_auth("campaign-admin-token").timeout(Duration::from_secs(20)).send().await?;
        ensure!(answer.status().is_success(), "admin answered {}", answer.text().await?);
        Ok(if answer.status() == 204 { Value::Null } else { answer.json().await? })
    }

    /// What `status` says of each.
    pub async fn consumers(&self) -> anyhow::Result<Vec<Value>> {
        let status = self.admin("status", None).await?;
        Ok(status["effects"].as_array().into_iter().flatten().chain([&status["inbox"]]).cloned().collect())
    }

    pub async fn ensure_empty_outbox(&self) -> anyhow::Result<()> {
        let outbox = self.number("select count(*) from hooklatch_outbox_shop.outbox").await?;
        ensure!(outbox == 0, "the outbox has {outbox} events");
        Ok(())
    }

    /// Fails while hooklatch says that it has work left. Whether it has done it right is for the checker to say.
    pub async fn ensure_rest(&self) -> anyhow::Result<()> {
        self.ensure_empty_outbox().await?;
        let replays = self.number("select count(*) from hooklatch_inbox.replays where state = 'running'").await?;
        ensure!(replays == 0, "{replays} replays are running");
        let delayed =
            self.number("select count(*) from hooklatch_effect_keyed.actions where state = 'pending'").await?;
        ensure!(delayed == 0, "{delayed} calls with a key are pending");
        for consumer in self.consumers().await? {
            let (lag, states) = (&consumer["lag_messages"], &consumer["states"]);
            // A pending action that is behind a held one is at rest, and does not count as waiting.
            let is_working = !states["running"].is_null() || !consumer["oldest_waiting"].is_null();
            ensure!(
                lag == 0 && !is_working && consumer["unreachable"].is_null() && consumer["is_unverified"] != true,
                "{} is {lag} messages behind, with the actions {states}",
                consumer["name"]
            );
        }
        Ok(())
    }
}

pub fn schema(consumer: &str) -> String {
    if consumer == "inbox" { "hooklatch_inbox".to_owned() } else { format!("hooklatch_effect_{consumer}") }
}
