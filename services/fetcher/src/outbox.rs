//! Relays what an application has written, in its own transactions, to the outbox of an `app` source.

use std::{sync::Arc, time::Duration};

use config::Section;
use consumer::Shared;
use envelope::{Envelope, Origin};
use ledger::{Ledger, Schema, Time};
use providers::{Request, Source};
use stream::Publisher;
use telemetry::{Condition, Shutdown};

use crate::PUBLISH_BYTES;

const SCHEMA: Schema = Schema { kind: "outbox", steps: &[include_str!("../../../migrations/outbox/0001_outbox.sql")] };
const BATCH: i64 = 100;
const IDLE: Duration = Duration::from_millis(200);

pub struct Outbox {
    pub source: Arc<Source>,
    database: ledger::Settings,
}

impl Outbox {
    /// Those of the `app` sources that have the table `outbox`.
    pub fn read(root: &Section, shared: &Shared) -> Vec<Self> {
        let read = |source: &Arc<Source>| {
            let section = root.section("sources").section(&source.name);
            let has_outbox = source.scope.provider == "app" && section.has("outbox");
            has_outbox
                .then(|| Self { source: source.clone(), database: shared.database.with(&section.section("outbox")) })
        };
        shared.sources.iter().filter_map(read).collect()
    }

    /// What `migrate` has to make, and where.
    pub fn schema(&self) -> Result<(Ledger, Schema), config::Fault> {
        Ok((self.database.outbox(&self.source.scope.source)?, SCHEMA))
    }

    pub(crate) fn relay(&self, publisher: Arc<Publisher>) -> Result<Relay, config::Fault> {
        Ok(Relay { source: self.source.clone(), ledger: self.database.outbox(&self.source.scope.source)?, publisher })
    }
}

pub(crate) struct Relay {
    source: Arc<Source>,
    ledger: Ledger,
    publisher: Arc<Publisher>,
}

impl Relay {
    pub async fn run(self, condition: Condition, shutdown: Shutdown) {
        let failing = metrics::gauge!("hooklatch_fetch_failing", "source" => self.source.name.clone());
        let step = || async {
            let wait = self.step().await;
            failing.set(f64::from(wait.is_err()));
            wait
        };
        crate::repeat(step, condition, shutdown).await;
    }

    /// There is no cursor, which would pass over a row whose transaction commits after a later one's.
    async fn step(&self) -> anyhow::Result<Duration> {
        let mut tx = self.ledger.begin().await?;
        ledger::manifest::check_clock(&mut tx).await?;
        let take = tx.query_as::<(i64, String, String, Time)>(include_str!("../sql/outbox_take.sql"));
        let take = take.bind(BATCH).bind(PUBLISH_BYTES as i64);
        let mut rows = take.fetch_all(&mut *tx).await.map_err(ledger::Error::from)?;
        rows.sort_by_key(|(number, ..)| *number);
        let size: usize = rows.iter().map(|(_, _, body, _)| body.len()).sum();
        let is_full = rows.len() as i64 == BATCH || size >= PUBLISH_BYTES;
        let (wait, mut envelopes) = (if is_full { Duration::ZERO } else { IDLE }, Vec::new());
        for (_, id, body, Time(created_at)) in rows {
            let mut request = Request { body: body.into(), ..Request::default() };
            request.headers.insert("idempotency-key", id.as_bytes().try_into()?);
            let event = self
                .source
                .adopt(&request, "", Origin::Published)
                .unwrap_or_else(|_| self.source.open(&request).envelopes);
            let occurred_at = |event: &Envelope| event.occurred_at.or(envelope::nanoseconds(created_at));
            envelopes.extend(event.into_iter().map(|event| Envelope { occurred_at: occurred_at(&event), ..event }));
        }
        crate::publish(&self.publisher, envelopes).await?;
        Ok(tx.commit().await.map(|()| wait)?)
    }
}
