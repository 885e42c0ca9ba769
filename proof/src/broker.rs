use std::path::Path;

use local::{Daemon, Kafka, Nats, Tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum BrokerKind {
    Nats,
    Kafka,
}

/// One node. NATS always syncs its disk before it acknowledges.
pub struct Broker {
    pub kind: BrokerKind,
    pub daemon: Daemon,
    pub port: u16,
}

impl Broker {
    /// `kafka` is added to the properties of a Kafka.
    pub async fn start(kind: BrokerKind, folder: &Path, kafka: &str) -> anyhow::Result<Self> {
        let tools = Tools::from_env()?;
        Ok(match kind {
            BrokerKind::Nats => {
                let Nats { daemon, port, .. } = Nats::start(&tools, folder, "").await?;
                Self { kind, daemon, port }
            }
            BrokerKind::Kafka => {
                let Kafka { mut nodes, url } = Kafka::start(&tools, folder, 1, kafka, &[]).await?;
                Self { kind, daemon: nodes.remove(0), port: url.rsplit(':').next().unwrap_or_default().parse()? }
            }
        })
    }
}

impl BrokerKind {
    pub fn url(self, port: u16) -> String {
        format!("{self:?}://127.0.0.1:{port}").to_lowercase()
    }

    /// Where in its folder it keeps the messages.
    pub fn store(self) -> &'static str {
        match self {
            Self::Nats => "data",
            Self::Kafka => "1/data",
        }
    }

    /// What it logs once it serves.
    pub fn ready(self) -> &'static str {
        match self {
            Self::Nats => Nats::READY,
            Self::Kafka => Kafka::READY,
        }
    }
}
