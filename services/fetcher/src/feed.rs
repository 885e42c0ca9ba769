//! One source's fetches, a page to a transaction.

use std::{sync::Arc, time::Duration};

use envelope::{Envelope, KeyBuilder};
use jiff::Timestamp;
use ledger::{
    Ledger, Transaction, column,
    erasures::Tombstones,
    inbox::{
        self,
        fetches::{self, Fetch, Purpose},
        search,
    },
};
use provider_api::{Api, Failure, Item, Place};
use stream::Publisher;
use telemetry::{Condition, Shutdown};

use crate::progress::Plan;

const IDLE: Duration = Duration::from_secs(1);

pub(crate) struct Feed {
    pub api: Api,
    pub inbox: Ledger,
    pub publisher: Arc<Publisher>,
}

impl Feed {
    pub async fn run(self, condition: Condition, shutdown: Shutdown) {
        crate::repeat(|| self.step(), condition, shutdown).await;
    }

    async fn step(&self) -> anyhow::Result<Duration> {
        let (source, settings) = (&self.api.source, self.api.settings());
        let (key, has_schedule) = (&source.scope.source, settings.every.is_some());
        let mut tx = self.inbox.begin().await?;
        ledger::manifest::check_clock(&mut tx).await?;
        let is_failing = fetches::is_failing(&mut tx, key, has_schedule).await?;
        metrics::gauge!("hooklatch_fetch_failing", "source" => source.name.clone()).set(f64::from(is_failing));
        let Some(mut fetch) = fetches::take(&mut tx, key, has_schedule).await? else {
            if has_schedule {
                fetches::schedule(&mut tx, key).await?;
            }
            return Ok(tx.commit().await.map(|()| IDLE)?);
        };

        // The transaction is idle while the provider answers. What a failed page has written is taken back.
        sqlx::raw_sql("set local idle_in_transaction_session_timeout = '60s'; savepoint page")
            .execute(&mut *tx)
            .await?;
        let plan =
            Plan { lanes: self.api.lanes(), every: settings.every, pace: settings.pace, is_log: self.api.is_log() };
        plan.begin(&mut fetch, Timestamp::now());
        match self.page(&mut tx, &mut fetch).await? {
            Ok(next) => plan.advance(&mut fetch, next, Timestamp::now()),
            Err(failure) => {
                sqlx::raw_sql("rollback to page").execute(&mut *tx).await?;
                tracing::warn!(source = source.name, fetch = %fetch.id, "a fetch will try again: {}", failure.reason);
                plan.fail(&mut fetch, failure, Timestamp::now());
            }
        }
        fetches::save(&mut tx, &fetch).await?;
        tx.commit().await?;
        Ok(settings.pace.min(IDLE))
    }

    /// Handles the fetch's page, and gives the cursor of the next.
    async fn page(
        &self,
        tx: &mut Transaction,
        fetch: &mut Fetch,
    ) -> Result<Result<Option<String>, Failure>, ledger::Error> {
        let (Some(lane), id) = (&fetch.lane, fetch.id.simple().to_string()) else { return Ok(Ok(None)) };
        let (since, until) = (fetch.since.0, fetch.until.map_or(Timestamp::MAX, |until| until.0));
        let place =
            Place { lane, cursor: fetch.cursor.as_deref(), since, until, objects: fetch.objects.then_some(&id) };
        let (mut items, next) = match self.api.page(&place).await {
            Ok(page) => (page.items, page.next),
            Err(failure) => return Ok(Err(failure)),
        };
        let seen = items.len() as i64;
        self.keep_missing(tx, fetch, &mut items).await?;
        let missing = items.len() as i64;

        if fetch.purpose == Purpose::Listing {
            fetches::add_listed(tx, fetch.id, &column(&items, |item| (&item.envelope, item.state.clone()))).await?;
        } else if let Err(failure) = self.bring(items, &fetch.named_effects).await {
            return Ok(Err(failure));
        }
        (fetch.seen, fetch.missing) = (fetch.seen + seen, fetch.missing + missing);
        Ok(Ok(next))
    }

    async fn keep_missing(
        &self,
        tx: &mut Transaction,
        fetch: &Fetch,
        items: &mut Vec<Item>,
    ) -> Result<(), ledger::Error> {
        let scope = &self.api.source.scope;
        items.iter_mut().for_each(|item| item.envelope.stamp(Timestamp::now()));
        // An effect that was added after an erasure has no tombstone for it.
        let tombstones =
            Tombstones::of(tx, &Vec::from_iter(items.iter().filter_map(|item| item.envelope.subject()))).await?;
        items.retain(|item| !tombstones.cover(&item.envelope));
        if fetch.objects {
            items.retain(|item| fetch.only_ids.is_empty() || fetch.only_ids.contains(&item.envelope.object_id));
        } else if scope.provider == "poll" {
            // An item without an ID goes into quarantine once, not with every poll.
            let unusable =
                |item: &Item| KeyBuilder::new("polled").part(&scope.source).part(&item.envelope.fingerprint).finish();
            let key = |item: &Item| item.envelope.key().map_or_else(|| unusable(item), |key| *key);
            let mut new = fetches::add_polled(tx, &column(items, key)).await?;
            // The first poll only learns what is there.
            items.retain(|item| new.remove(&key(item)) && fetch.rounds > 0);
        } else {
            // What is only listed for redelivery has no body yet, and so no key.
            let (listed, whole): (Vec<_>, Vec<_>) = items.iter().partition(|item| item.redelivery.is_some());
            let ids =
                search::known_ids(tx, &scope.source, &column(&listed, |item| item.envelope.event_id.as_str())).await?;
            let taken = ledger::slot::taken(
                tx,
                &Vec::from_iter(whole.iter().filter_map(|item| inbox::slot_of(&item.envelope))),
            )
            .await?;
            items.retain(|Item { envelope, redelivery, .. }| match redelivery {
                Some(_) => !ids.contains(&envelope.event_id),
                None => inbox::slot_of(envelope).is_none_or(|slot| !taken.contains(&slot)),
            });
        }
        Ok(())
    }

    async fn bring(&self, items: Vec<Item>, named_effects: &[String]) -> Result<(), Failure> {
        let mut envelopes = Vec::new();
        for Item { envelope, redelivery, .. } in items {
            match redelivery {
                Some(url) => self.api.redeliver(url).await?,
                None => envelopes.push(Envelope { named_effects: named_effects.to_vec(), ..envelope }),
            }
        }
        Ok(crate::publish(&self.publisher, envelopes).await.map_err(|error| error.to_string())?)
    }
}
