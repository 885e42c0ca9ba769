//! Starts each system on an empty database.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::ensure;
use hooklatch_proof::{Broker, BrokerKind, Installation, SECRET};
use local::{Daemon, Postgres, Signal, free_port};

use crate::{
    database::Database,
    load::{self, Sent},
};

const RIVALS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/rivals");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum System {
    Nats,
    Kafka,
    Node,
    Restate,
    Dbos,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nats => "hooklatch, NATS",
            Self::Kafka => "hooklatch, Kafka",
            Self::Node => "Node inbox",
            Self::Restate => "Restate",
            Self::Dbos => "DBOS",
        }
    }

    /// The workflow engines are sent fewer events, as they take so much longer over each.
    pub fn is_engine(self) -> bool {
        matches!(self, Self::Restate | Self::Dbos)
    }
}

/// What every trial uses.
pub struct Bench {
    pub program: PathBuf,
    pub folder: PathBuf,
    pub postgres: Postgres,
}

pub struct Running {
    pub processes: Vec<Daemon>,
    /// Stopped after the processes, by the order of the fields.
    pub broker: Option<Daemon>,
    pub database: Database,
    pub folder: PathBuf,
    hooklatch: Option<Installation>,
    port: u16,
    pub events: u64,
    deliveries: u64,
    /// The facts that follow from each event, which hooklatch's inbox records too.
    facts: u64,
}

impl Bench {
    async fn prepare(&self, name: &str) -> anyhow::Result<Running> {
        let folder = self.folder.join(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder)?;
        let database = Database::create(&self.postgres, name).await?;
        let (processes, port) = (Vec::new(), free_port());
        Ok(Running {
            processes,
            broker: None,
            database,
            folder,
            hooklatch: None,
            port,
            events: 0,
            deliveries: 0,
            facts: 0,
        })
    }

    /// Starts hooklatch's ingress on NATS, with these further tables and effects, and perhaps a guard turned off.
    pub async fn start_with(&self, tables: &str, effects: &str, disabled: Option<&str>) -> anyhow::Result<Running> {
        let mut running = self.prepare("trial").await?;
        running.database.execute(tables).await?;
        running.start_hooklatch(&self.program, BrokerKind::Nats, effects).await?;
        if let (Some(hooklatch), Some(guard)) = (&mut running.hooklatch, disabled) {
            hooklatch.env.push(("HOOKLATCH_DISABLED_GUARD", guard.to_owned()));
        }
        Ok(running)
    }

    /// Starts a system that takes each event through three steps.
    pub async fn start_chain(&self, system: System) -> anyhow::Result<Running> {
        let (mut running, chain) = (self.prepare("trial").await?, [("CHAIN", "1".to_owned())]);
        running.database.execute(crate::workflows::TABLES).await?;
        match system {
            System::Nats | System::Kafka => {
                let kind = if system == System::Nats { BrokerKind::Nats } else { BrokerKind::Kafka };
                running.start_hooklatch(&self.program, kind, include_str!("chain.toml")).await?;
                for what in ["inbox", "effect first", "effect second", "effect third"] {
                    running.serve(what, what).await?;
                }
                running.facts = 2;
            }
            System::Restate => running.start_restate(&chain).await?,
            System::Dbos => running.start_node("dbos", &chain).await?,
            System::Node => anyhow::bail!("the Node inbox has no chains"),
        }
        Ok(running)
    }

    /// Without `effects`, the system only accepts. `name` keeps apart two that run at once.
    pub async fn start(&self, system: System, name: &str, effects: bool) -> anyhow::Result<Running> {
        let mut running = self.prepare(name).await?;
        match system {
            System::Nats => running.start_hooklatch(&self.program, BrokerKind::Nats, "").await?,
            System::Kafka => running.start_hooklatch(&self.program, BrokerKind::Kafka, "").await?,
            System::Node => running.start_node("inbox", &[("WORKERS", if effects { "4" } else { "0" }.into())]).await?,
            System::Restate => running.start_restate(&[]).await?,
            System::Dbos => running.start_node("dbos", &[]).await?,
        }
        if effects {
            running.start_consumers().await?;
        }
        Ok(running)
    }
}

impl Running {
    /// Sends the next `count` events, with their duplicates.
    pub async fn send(
        &mut self,
        count: u64,
        connections: usize,
        rate: Option<f64>,
    ) -> anyhow::Result<(Range<u64>, Sent)> {
        let events = self.events..self.events + count;
        let sent = load::send(self.port, events.clone(), connections, rate).await?;
        (self.events, self.deliveries) = (events.end, self.deliveries + sent.deliveries);
        Ok((events, sent))
    }

    /// Gives when the last row was committed. hooklatch's inbox is waited for too, so that no work goes uncounted.
    pub async fn finish(&mut self, events: &Range<u64>) -> anyhow::Result<f64> {
        let recorded = match self.hooklatch {
            Some(_) => self.database.await_inbox(self.deliveries + self.facts * self.events).await?,
            None => 0.0,
        };
        Ok(self.database.await_rows(events).await?.max(recorded))
    }

    /// For a system that was started without effects: it has every event that it answered.
    pub async fn verify_kept(&mut self) -> anyhow::Result<()> {
        if self.hooklatch.is_none() {
            return self.database.await_number("select count(*) from inbox", self.events, Duration::from_secs(1)).await;
        }
        self.serve("inbox", "inbox").await?;
        self.database.await_inbox(self.deliveries).await.map(drop)
    }

    pub async fn start_consumers(&mut self) -> anyhow::Result<()> {
        for (what, name) in [("inbox", "inbox"), ("effect payments", "effect")] {
            self.serve(what, name).await?;
        }
        Ok(())
    }

    async fn start_hooklatch(&mut self, program: &Path, kind: BrokerKind, effects: &str) -> anyhow::Result<()> {
        let broker = Broker::start(kind, &self.folder.join("broker"), "log.flush.interval.messages=1").await?;
        let env = vec![("STREAM_URL", kind.url(broker.port)), ("DATABASE_URL", self.database.url.clone())];
        let hooklatch = Installation { program: program.to_owned(), folder: self.folder.clone(), env };
        let configuration = include_str!("hooklatch.toml").replace("<port>", &self.port.to_string()) + effects;
        fs::write(self.folder.join("hooklatch.toml"), configuration)?;
        hooklatch.run("migrate").await?;
        (self.hooklatch, self.broker) = (Some(hooklatch), Some(broker.daemon));
        self.serve("ingress", "ingress").await?;
        self.processes[0].wait_for(r#""service":"ingress""#).await
    }

    /// With its metrics on, as it is in production.
    pub async fn serve(&mut self, what: &str, name: &str) -> anyhow::Result<()> {
        if let Some(hooklatch) = &self.hooklatch {
            let mut service = hooklatch.service(&format!("{what} --monitor-listen 127.0.0.1:0"), name);
            service.start_until("listening").await?;
            self.processes.push(service);
        }
        Ok(())
    }

    async fn start_node(&mut self, script: &str, env: &[(&str, String)]) -> anyhow::Result<()> {
        let mut command = Command::new("node");
        command.arg(format!("{RIVALS}/dist/{script}.js")).current_dir(&self.folder).envs(env.iter().cloned());
        command.env("DATABASE_URL", &self.database.url).env("PORT", self.port.to_string());
        command.env("STRIPE_SECRET", SECRET).env("NODE_ENV", "production");
        let mut daemon = Daemon::new(command, &self.folder.join("node.log"), Signal::SIGKILL);
        daemon.start_until("listening").await?;
        self.processes.push(daemon);
        Ok(())
    }

    async fn start_restate(&mut self, more: &[(&str, String)]) -> anyhow::Result<()> {
        let interfaces = fs::read_to_string("/proc/net/dev")?;
        ensure!(
            interfaces.lines().skip(2).all(|line| line.trim_start().starts_with("lo:")),
            "Restate looks for updates even with telemetry off; run `make bench`, which gives it only loopback"
        );
        let [node, admin, ingress] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
        // Its default of 24 partitions is meant for larger machines. On two cores it is slower, and 1 to 4 are alike.
        let settings = format!(
            "disable-telemetry = true\nlisten-mode = 'tcp'\nbind-address = '{node}'\nadvertised-address = 'http://{node}'\n\
             default-num-partitions = 2\nlog-filter = 'warn'\n\
             [admin]\nbind-address = '{admin}'\n[ingress]\nbind-address = '{ingress}'\n"
        );
        fs::write(self.folder.join("restate.toml"), settings)?;
        let platform = std::env::consts::ARCH.replace("x86_64", "x64").replace("aarch64", "arm64");
        let mut command = Command::new(format!(
            "{RIVALS}/node_modules/@restatedev/restate-server-linux-{platform}/bin/restate-server"
        ));
        command.args(["--config-file", "restate.toml"]).current_dir(&self.folder);
        let mut server = Daemon::new(command, &self.folder.join("restate.log"), Signal::SIGKILL);
        server.start()?;
        for url in [format!("http://{admin}/health"), format!("http://{ingress}/restate/health")] {
            while local::http_client().get(&url).send().await.and_then(|answer| answer.error_for_status()).is_err() {
                ensure!(server.exit_status().is_none(), "Restate did not start:\n{}", server.log());
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        self.processes.push(server);
        let env = [
            ("RESTATE_ADMIN_URL", format!("http://{admin}")),
            ("RESTATE_INGRESS_URL", format!("http://{ingress}")),
            ("SERVICE_PORT", free_port().to_string()),
            ("RESTATE_LOGGING", "ERROR".into()),
        ];
        self.start_node("restate", &[&env, more].concat()).await
    }
}
