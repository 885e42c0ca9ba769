//! Puts the effect's facts on the stream. A fact that goes twice is a duplicate to whoever reads it.

use std::{sync::Arc, time::Duration};

use consumer::in_time;
use envelope::Envelope;
use jiff::Timestamp;
use ledger::effect::facts;
use stream::Publisher;
use telemetry::{Condition, Shutdown, trace::Traced};

use super::{BUSY_POLL, POLL, Runtime, transactional::Apply};

/// What is left of a fact that the broker does not take. The rules that follow it then fail, which a person sees.
const TOO_LARGE: &str = r#"{"reason":"the fact was too large for the stream"}"#;

pub(super) struct Relay {
    pub runtime: Arc<Runtime>,
    pub publisher: Publisher,
    /// The effect, if a rule follows facts of its own kinds.
    pub announcer: Option<Arc<dyn Apply>>,
    /// The longest that it sleeps.
    pub poll: Duration,
}

impl Relay {
    pub async fn run(self, condition: Condition, shutdown: Shutdown) {
        let run = async {
            loop {
                let step = async { Ok::<_, consumer::Error>(self.announce().await?.min(self.relay().await?)) };
                let wait = match in_time(step).await {
                    Ok(wait) => {
                        condition.ok();
                        wait
                    }
                    Err(error) => {
                        condition.failing(error.to_string());
                        tokio::time::sleep(POLL / 4).await;
                        continue;
                    }
                };
                let _ = tokio::time::timeout(wait, self.runtime.wake_relay.notified()).await;
            }
        };
        shutdown.run_until_cancelled(run).await;
    }

    /// Gives how long to wait.
    async fn announce(&self) -> Result<Duration, ledger::Error> {
        let Some(effect) = &self.announcer else { return Ok(self.poll) };
        let mut tx = self.runtime.ledger.begin().await?;
        if !facts::take_turn(&mut tx).await? {
            return Ok(BUSY_POLL);
        }
        let (mut own, has_more) = effect.announce(&mut tx).await?;
        own.retain(|fact| self.runtime.announced.contains(&fact.fact_type.as_str()));
        facts::add(&mut tx, own.into_iter().map(|fact| fact.into_envelope(&self.runtime.facts_source)).collect())
            .await?;
        tx.commit().await?;
        Ok(if has_more { Duration::ZERO } else { self.poll })
    }

    /// Gives how long to wait.
    async fn relay(&self) -> Result<Duration, consumer::Error> {
        let mut tx = self.runtime.ledger.begin().await?;
        let (mut facts, has_more) = facts::take(&mut tx).await?;
        let wait = if has_more { Duration::ZERO } else { self.poll };
        if facts.is_empty() {
            // An erasure may have emptied the bundles that were taken.
            tx.commit().await?;
            return Ok(wait);
        }
        let (now, mut spans) = (Timestamp::now(), Vec::new());
        for fact in &mut facts {
            fact.source.clone_from(&self.runtime.facts_source);
            fact.stamp(now);
            let parent = std::mem::take(&mut fact.traceparent);
            spans.push(self.publisher.trace(fact, |span| span.child_of(&parent)));
        }
        let encode = |fact: &Envelope| Publisher::encode(fact.clone());
        match self.publisher.publish(facts.iter().map(encode).collect()).await {
            Err(stream::Error::TooLarge { limit, .. }) => {
                let fitting = |fact: &Envelope| match encode(fact) {
                    whole if whole.bytes.len() <= limit => whole,
                    _ => Publisher::encode(Envelope { body: TOO_LARGE.into(), ..fact.clone() }),
                };
                self.publisher.publish(facts.iter().map(fitting).collect()).await?;
            }
            published => published?,
        }
        tx.commit().await?;
        Ok(wait)
    }
}
