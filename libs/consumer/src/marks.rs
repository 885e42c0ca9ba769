//! Publishes a ledger's marks.

use std::{sync::Arc, time::Duration};

use envelope::Envelope;
use jiff::Timestamp;
use ledger::{Ledger, marks};
use stream::{Publisher, Stream};
use telemetry::{Condition, Shutdown};
use tokio::sync::Notify;

use crate::{Error, in_time};

/// How often stored marks are looked for. Those that this process stores are relayed sooner.
const POLL: Duration = Duration::from_secs(1);

/// Between two relays, so that a busy effect's marks go in bulk.
const GATHER: Duration = Duration::from_millis(100);

pub struct Marks {
    consumer: String,
    ledger: Ledger,
    publisher: Publisher,
    stored: Notify,
}

impl Marks {
    /// `consumer` is the ledger's name on the broker.
    pub fn new(consumer: &str, ledger: &Ledger, stream: Arc<dyn Stream>) -> Self {
        let (consumer, ledger) = (consumer.to_owned(), ledger.clone());
        Self { consumer, ledger, publisher: Publisher::new(stream), stored: Notify::new() }
    }

    /// Returns once the broker has them.
    pub async fn publish(&self, bodies: Vec<String>) -> Result<(), stream::Error> {
        let encode = |body: String| {
            let mut envelope = Envelope { marks_of: self.consumer.clone(), body: body.into(), ..Envelope::default() };
            envelope.stamp(Timestamp::now());
            Publisher::encode(envelope)
        };
        self.publisher.publish(bodies.into_iter().map(encode).collect()).await
    }

    /// Publishes all that the ledger has stored.
    pub async fn relay(&self) -> Result<(), Error> {
        loop {
            let mut tx = self.ledger.begin().await?;
            let bodies = marks::take(&mut tx).await?;
            let is_last = bodies.iter().map(String::len).sum::<usize>() < 100_000;
            if !bodies.is_empty() {
                self.publish(join(bodies)).await?;
            }
            tx.commit().await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Says that a transaction has stored some.
    pub fn wake(&self) {
        self.stored.notify_one();
    }

    pub(crate) async fn run(self: Arc<Self>, condition: Condition, shutdown: Shutdown) {
        let relay = async {
            loop {
                match in_time(self.relay()).await {
                    Err(Error::Stream(error)) => condition.failing(error.to_string()),
                    // Another condition reports a ledger that cannot be used.
                    _ => condition.ok(),
                }
                tokio::time::sleep(GATHER).await;
                let _ = tokio::time::timeout(POLL, self.stored.notified()).await;
            }
        };
        shutdown.run_until_cancelled(relay).await;
    }
}

/// Makes fewer JSON lists of many, as each becomes a record that every consumer reads.
fn join(lists: Vec<String>) -> Vec<String> {
    let mut joined: Vec<String> = Vec::new();
    for list in lists {
        match joined.last_mut().filter(|last| last.len() + list.len() < 200_000) {
            Some(last) => last.replace_range(last.len() - 1.., &format!(",{}", &list[1..])),
            None => joined.push(list),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    #[test]
    fn short_lists_are_joined() {
        let long = format!("[\"{}\"]", "x".repeat(200_000));
        assert_eq!(super::join(vec!["[1]".into(), "[2,3]".into(), long.clone()]), ["[1,2,3]", &long]);
    }
}
