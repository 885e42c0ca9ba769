use std::{
    fs::{self, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use config::Document;
use local::{Daemon, Jaeger, Kafka, Mailpit, Nats, Postgres, Tools};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Broker {
    Nats,
    Kafka,
}

/// The private servers. Dropping this stops them.
pub struct Servers {
    pub mailpit: Option<Mailpit>,
    /// The broker's URL and processes.
    broker: Option<(String, Vec<Daemon>)>,
    jaeger: Option<Jaeger>,
    postgres: Option<Postgres>,
    url_file: PathBuf,
    _lock: File,
}

impl Servers {
    /// Starts a server for each URL that the document lacks, and puts that URL into it.
    pub async fn start(document: &mut Document, data: &Path, broker: Broker, tracing: bool) -> anyhow::Result<Self> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(data);
        let lock = made
            .and_then(|()| File::create(data.join("lock")))
            .with_context(|| format!("cannot write to {}", data.display()))?;
        lock.try_lock().map_err(|_| anyhow!("another `hooklatch dev` is using {}", data.display()))?;
        if !data.join(".gitignore").exists() && fs::read_dir(data)?.count() == 1 {
            fs::write(data.join(".gitignore"), "*\n")?;
        }

        let tools = Tools::from_env()?;
        let mut servers = Self {
            mailpit: None,
            broker: None,
            jaeger: None,
            postgres: None,
            url_file: data.join("postgres/url"),
            _lock: lock,
        };
        if document.get(&["database", "url"]).is_none() {
            let postgres = servers.postgres.insert(Postgres::start(&tools, &data.join("postgres")).await?);
            fs::write(&servers.url_file, &postgres.url)?;
            document.set(&["database", "url"], &postgres.url);
        }
        if document.get(&["stream", "url"]).is_none() {
            let (url, _) = servers.broker.insert(match broker {
                Broker::Nats => {
                    let nats = Nats::start(&tools, &data.join("nats"), "").await?;
                    document.set(&["stream", "monitor_url"], &nats.monitor_url);
                    (nats.url, vec![nats.daemon])
                }
                Broker::Kafka => {
                    Kafka::start(&tools, &data.join("kafka"), 1, "", &[]).await.map(|kafka| (kafka.url, kafka.nodes))?
                }
            });
            document.set(&["stream", "url"], url);
        }
        if tracing {
            let jaeger = servers.jaeger.insert(Jaeger::start(&tools, &data.join("jaeger")).await?);
            document.set(&["telemetry", "otlp_url"], &jaeger.otlp_url);
            document.set(&["admin", "trace_url"], &jaeger.web_url);
        }
        // Any free port will do, as `dev` prints its link and leaves its address for the other commands.
        if document.get(&["admin", "listen"]).is_none() {
            document.set(&["admin", "listen"], "127.0.0.1:0");
        }
        let unaddressed = mail_without_server(document);
        if !unaddressed.is_empty() {
            // The same port as last time, so that an open browser tab goes on working.
            let last = fs::read_to_string(data.join("mailbox-port")).ok().and_then(|port| port.parse().ok());
            let port = last.filter(|port| local::is_free(*port)).unwrap_or_else(local::free_port);
            fs::write(data.join("mailbox-port"), port.to_string())?;
            let mailpit = servers.mailpit.insert(Mailpit::start(&tools, &data.join("mailpit"), port, &[]).await?);
            for effect in unaddressed {
                document.set(&["effects", &effect, "smtp", "url"], &format!("smtp://127.0.0.1:{}", mailpit.smtp_port));
            }
        }
        Ok(servers)
    }

    pub fn describe(&self) -> Vec<(&str, String)> {
        let mailbox = self.mailpit.as_ref().map(|mailpit| ("Mailbox", mailpit.web_url.clone()));
        // The URL holds a password, and this output may be a log.
        let ledgers =
            self.postgres.as_ref().map(|_| ("Ledgers", format!("psql \"$(cat {})\"", self.url_file.display())));
        let stream = self.broker.as_ref().map(|(url, _)| ("Stream", url.clone()));
        [mailbox, self.jaeger.as_ref().map(|jaeger| ("Jaeger", jaeger.web_url.clone())), ledgers, stream]
            .into_iter()
            .flatten()
            .collect()
    }
}

fn mail_without_server(document: &Document) -> Vec<String> {
    let names = document
        .get(&["effects"])
        .and_then(|effects| effects.as_table())
        .into_iter()
        .flat_map(|effects| effects.keys());
    let lacks_server = |name: &&String| {
        let kind = document.get(&["effects", name, "kind"]).and_then(|kind| kind.as_str());
        kind.is_some_and(|kind| kind.eq_ignore_ascii_case("email"))
            && document.get(&["effects", name, "smtp", "url"]).or(document.get(&["effects", name, "resend"])).is_none()
    };
    names.filter(lacks_server).cloned().collect()
}
