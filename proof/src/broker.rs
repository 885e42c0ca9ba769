use std::path::Path;

use local::{Daemon, Kafka, Nats, Tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum BrokerKind {
    Nats,
    Kafka,
}

/// One node that syncs its disk before it acknowledges.
pub struct Broker {
    pub kind: BrokerKind,
    pub daemon: Daemon,
    pub port: u16,
}

impl Broker {
    /// Kafka sends its clients on to the port that it advertises, so a proxy's has to be given as `front`.
    pub async fn start(kind: BrokerKind, folder: &Path, front: Option<u16>) -> anyhow::Result<Self> {
        let tools = Tools::from_env()?;
        Ok(match kind {
            BrokerKind::Nats => {
                let Nats { daemon, port, .. } = Nats::start(&tools, folder, "").await?;
                Self { kind, daemon, port }
            }
            BrokerKind::Kafka => {
                let front = front.map(|port| format!("advertised.listeners=PLAINTEXT://127.0.0.1:{port}"));
                let settings = format!("log.flush.interval.messages=1\n{}", front.unwrap_or_default());
                let Kafka { mut nodes, url } = Kafka::start(&tools, folder, 1, &settings, &[]).await?;
                Self { kind, daemon: nodes.remove(0), port: url.rsplit(':').next().unwrap_or_default().parse()? }
            }
        })
    }
}

impl BrokerKind {
    pub fn url(self, port: u16) -> String {
        format!("{self:?}://127.0.0.1:{port}").to_lowercase()
    }

    /// What it logs once it serves.
    pub fn ready(self) -> &'static str {
        match self {
            Self::Nats => Nats::READY,
            Self::Kafka => Kafka::READY,
        }
    }
}
