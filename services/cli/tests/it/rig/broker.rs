use std::path::Path;

use async_nats::jetstream;
use testkit::{
    local::{Nats, Signal},
    tools,
};

const STREAM: &str = "hooklatch-test";

pub struct Broker(Nats);

impl Broker {
    pub async fn start(folder: &Path) -> Self {
        Self(Nats::start(&tools(), folder, "").await.unwrap())
    }

    /// With the limit that the broker has out of the box, about 1 MiB.
    pub async fn start_with_small_messages(folder: &Path) -> Self {
        Self(Nats::start(&tools(), folder, "max_payload: 1MB").await.unwrap())
    }

    pub fn url(&self) -> String {
        self.0.url.clone()
    }

    /// The lines that this broker needs at the top of a configuration.
    pub fn settings(&self) -> String {
        "stream.takeover = '2s'".into()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.0.daemon.signal(signal);
    }

    pub fn kill(&mut self) {
        self.0.daemon.end(Signal::SIGKILL);
    }

    pub async fn restart(&mut self) {
        self.0.restart().await.unwrap();
    }

    pub async fn delete_consumer(&self, name: &str) {
        jetstream::new(async_nats::connect(&self.0.url).await.unwrap())
            .delete_consumer_from_stream(name, STREAM)
            .await
            .unwrap();
    }
}
