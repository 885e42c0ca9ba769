//! A topic or subject of the user's own, for the `publish` effect. It shares the stream's ways to connect, and nothing else.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use config::{Fault, Section};

use crate::{Settings, address::Broker, kafka::Kafka, nats::Nats};

pub struct Message<'a> {
    /// The same for every attempt.
    pub id: String,
    pub key: &'a str,
    pub headers: &'a [(String, String)],
    pub body: Bytes,
}

pub enum Unsent {
    /// The broker will never take this message.
    Refused(String),
    /// It certainly has not taken it, for a reason that concerns every message.
    Unavailable(String),
    /// It may have.
    InDoubt(String),
}

#[async_trait]
pub trait Outlet: Send + Sync {
    /// Whether the destination is there, and on NATS remembers a message's ID for this long. The error says what is wrong.
    async fn check(&self, remembers_for: Duration) -> Result<(), String>;

    /// Gives the message's place, once the broker has acknowledged it.
    async fn send(&self, message: Message<'_>) -> Result<String, Unsent>;
}

/// The keys `url`, `topic` or `subject`, and those for signing in.
pub struct OutletSettings {
    broker: Broker,
    connection: Settings,
}

impl OutletSettings {
    pub fn read(section: &Section) -> Option<Self> {
        let [topic, subject] = ["topic", "subject"].map(|key| section.optional::<String>(key));
        if section.has("topic") == section.has("subject") {
            section.fault("topic", "one destination is needed", "give `topic` for Kafka, or `subject` for NATS");
        }
        let (broker, key) = if section.has("subject") { (Broker::Nats, "subject") } else { (Broker::Kafka, "topic") };
        let name = subject.or(topic).unwrap_or_default();
        let is_allowed = |letter: char| match broker {
            Broker::Kafka => letter.is_ascii_alphanumeric() || "-_.".contains(letter),
            Broker::Nats => letter.is_ascii_graphic() && letter != '>',
        };
        if !name.chars().all(is_allowed) {
            section.fault(key, "this name cannot be used", "use letters, digits, `-`, `_` and `.`");
        }
        Some(Self { broker, connection: Settings::of_outlet(section, broker, name)? })
    }

    /// Whether the broker drops a message that has the ID of an earlier one.
    pub fn deduplicates(&self) -> bool {
        self.broker == Broker::Nats
    }

    /// It connects when first used.
    pub fn open(&self) -> Result<Box<dyn Outlet>, Fault> {
        let access = self.connection.security.resolve(self.connection.url.resolve()?)?;
        Ok(match self.broker {
            Broker::Nats => Box::new(Nats::new(&self.connection, access)),
            Broker::Kafka => Box::new(Kafka::new(&self.connection, access)?),
        })
    }
}
