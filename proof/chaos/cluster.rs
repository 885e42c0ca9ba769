//! Everything that runs: the servers, a link to each, and two replicas of every hooklatch service.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use anyhow::ensure;
use hooklatch_proof::{Broker, BrokerKind, Installation};
use local::{Daemon, Mailpit, Postgres, Tools, free_port};
use serde_json::Value;
use sqlx::{Connection, Executor, PgConnection, PgPool, postgres::PgPoolOptions};
use tokio::sync::Mutex;

use crate::{link::Link, receiver::Receiver};

pub const CONSUMERS: [&str; 7] = ["inbox", "access", "contacts", "credits", "mail", "keyed", "plain"];
pub const OTHER_SERVICES: [&str; 3] = ["ingress", "fetcher", "admin"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Broker,
    Postgres,
    Smtp,
    Http,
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
    pub postgres: Mutex<Daemon>,
    pub mailpit: Mailpit,
    pub receiver: Receiver,
    pub links: BTreeMap<Server, Link>,
    hooklatch: Installation,
    generation: AtomicU32,
}

impl Cluster {
    pub async fn start(
        program: &Path,
        folder: &Path,
        kind: BrokerKind,
        disabled: Option<String>,
    ) -> anyhow::Result<Self> {
        let (tools, front) = (Tools::from_env()?, free_port());
        let mut postgres = Postgres::start(&tools, &folder.join("postgres")).await?;
        let mut connection = PgConnection::connect(&postgres.url).await?;
        // Frequent checkpoints keep the recovery from each crash short.
        for statement in [
            "alter system set max_connections = 300",
            "alter system set shared_buffers = '1GB'",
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
        let (mailpit, receiver) =
            (Mailpit::start(&tools, &folder.join("mailpit"), free_port(), &[]).await?, Receiver::start().await?);

        let mut links = BTreeMap::new();
        for (server, port, server_port, milliseconds) in [
            (Server::Broker, front, broker.port, 0),
            (Server::Postgres, 0, postgres.port, 0),
            (Server::Smtp, 0, mailpit.smtp_port, 20),
            (Server::Http, 0, receiver.port, 50),
        ] {
            links.insert(server, Link::start(port, server_port, Duration::from_millis(milliseconds)).await?);
        }
        let address = |port| format!("127.0.0.1:{port}");
        let mut env = vec![
            ("STREAM_URL", kind.url(front)),
            ("DATABASE_URL", postgres.url.replace(&address(postgres.port), &address(links[&Server::Postgres].port))),
            ("SMTP_URL", format!("smtp://{}", address(links[&Server::Smtp].port))),
            ("KEYED_URL", format!("http://{}/keyed", address(links[&Server::Http].port))),
            ("PLAIN_URL", format!("http://{}/plain", address(links[&Server::Http].port))),
        ];
        env.extend(disabled.map(|guard| ("HOOKLATCH_DISABLED_GUARD", guard)));
        let hooklatch = Installation { program: program.to_owned(), folder: folder.to_owned(), env };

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
            database: PgPoolOptions::new().max_connections(2).connect_lazy(&postgres.url)?,
            database_url: postgres.url,
            clients: postgres.programs,
            broker_port: broker.port,
            broker: Mutex::new(broker.daemon),
            postgres: Mutex::new(postgres.daemon),
            generation: AtomicU32::new(0),
            kind,
            mailpit,
            receiver,
            links,
            hooklatch,
        };
        cluster.migrate(0).await?;
        for replica in cluster.services.values().flatten() {
            replica.lock().await.start()?;
        }
        Ok(cluster)
    }

    pub fn folder(&self) -> &Path {
        &self.hooklatch.folder
    }

    /// How many restores the consumers have noticed, and how many events they have read again for those.
    pub async fn restores(&self) -> anyhow::Result<(usize, u64)> {
        let status = self.admin("status", None).await?;
        let restores =
            Vec::from_iter(consumers(&status).flat_map(|consumer| consumer["restores"].as_array()).flatten());
        Ok((restores.len(), restores.iter().filter_map(|restore| restore["events"].as_u64()).sum()))
    }

    /// Of the rules that `migrate` last recorded.
    pub fn generation(&self) -> u32 {
        self.generation.load(SeqCst)
    }

    pub async fn migrate(&self, generation: u32) -> anyhow::Result<()> {
        for replica in 0..2 {
            let text = (include_str!("hooklatch.toml").replace("<generation>", &generation.to_string()))
                .replace("<ingress>", &self.ingress_ports[replica].to_string())
                .replace("<admin>", &self.admin_ports[replica].to_string());
            // A process may be starting, and must not read half of it.
            let unfinished = self.hooklatch.folder.join("unfinished.toml");
            fs::write(&unfinished, text)?;
            fs::rename(unfinished, self.hooklatch.folder.join(format!("{replica}.toml")))?;
        }
        self.hooklatch.run("migrate --config 0.toml").await?;
        self.generation.store(generation, SeqCst);
        Ok(())
    }

    /// Asks either replica of admin: a POST if there is a body.
    pub async fn admin(&self, path: &str, body: Option<&Value>) -> anyhow::Result<Value> {
        let (client, port) = (local::http_client(), self.admin_ports[rand::random_range(0..2)]);
        let url = format!("http://127.0.0.1:{port}/v1/{path}");
        let request = body.map_or_else(|| client.get(&url), |body| client.post(&url).json(body));
        let answer = request.bearer_auth("campaign-admin-token").timeout(Duration::from_secs(20)).send().await?;
        ensure!(answer.status().is_success(), "admin answered {}", answer.text().await?);
        Ok(answer.json().await?)
    }

    /// The gaps that the consumers have reported. No fault here loses a message, so each would be a false alarm.
    pub async fn gaps(&self) -> anyhow::Result<Vec<Value>> {
        let status = self.admin("status", None).await?;
        Ok(consumers(&status).flat_map(|consumer| consumer["gaps"].as_array().into_iter().flatten().cloned()).collect())
    }

    /// Fails while hooklatch says that it has work left. Whether it has done it right is for the checker to say.
    pub async fn ensure_rest(&self) -> anyhow::Result<()> {
        let outbox: i64 =
            sqlx::query_scalar("select count(*) from hooklatch_outbox_shop.outbox").fetch_one(&self.database).await?;
        ensure!(outbox == 0, "the outbox has {outbox} events");
        let replays = "select count(*) from hooklatch_inbox.replays where state = 'running'";
        let replays: i64 = sqlx::query_scalar(replays).fetch_one(&self.database).await?;
        ensure!(replays == 0, "{replays} replays are running");
        let status = self.admin("status", None).await?;
        for consumer in consumers(&status) {
            let (lag, states) = (&consumer["lag_messages"], &consumer["states"]);
            // A pending action that is behind a held one is at rest, and does not count as waiting.
            let is_working = !states["running"].is_null() || !consumer["oldest_waiting"].is_null();
            ensure!(
                lag == 0 && !is_working && consumer["unreachable"].is_null() && consumer["is_unverified"] == false,
                "{} is {lag} messages behind, with the actions {states}",
                consumer["name"]
            );
        }
        Ok(())
    }
}

fn consumers(status: &Value) -> impl Iterator<Item = &Value> {
    status["effects"].as_array().into_iter().flatten().chain([&status["inbox"]])
}
