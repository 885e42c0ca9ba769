//! Forgetting, a small batch at a time. Unfinished work is never forgotten.

use std::time::Duration;

use config::Section;
use jiff::Timestamp;

use crate::{Error, Time, Transaction};

const DAY: Duration = Duration::from_secs(86_400);
const BATCH: i64 = 1000;

/// The table `[retention]`, and an effect's `keys_expire`.
#[derive(Clone, Copy)]
pub struct Retention {
    pub payloads: Duration,
    pub history: Duration,
    pub keys: Option<Duration>,
}

impl Retention {
    /// `returns` lists the ways in which an event can come again, each with how long after its arrival.
    pub fn read(root: &Section, returns: impl Iterator<Item = (String, Duration)>) -> Self {
        let section = root.section("retention");
        let (payloads, history) =
            (section.optional("payloads").unwrap_or(30 * DAY), section.optional("history").unwrap_or(120 * DAY));
        let longest = returns
            .chain([("a replay, while `retention.payloads` lasts".into(), payloads)])
            .max_by_key(|(_, time)| *time);
        if let Some((way, time)) = longest.filter(|(_, time)| *time >= history) {
            let days = time.as_secs().div_ceil(DAY.as_secs()) + 1;
            section.fault(
                "history",
                format_args!("an event could outlive its keys, and come again through {way}"),
                format_args!("write \"{days}d\" or more"),
            );
        }
        Self { payloads, history, keys: None }
    }

    pub fn for_effect(self, effect: &Section) -> Self {
        let keys = effect.optional("keys_expire");
        if keys.is_some_and(|keys| keys < self.history) {
            effect.fault("keys_expire", "an event could outlive its keys", "make it at least `retention.history`");
        }
        Self { keys, ..self }
    }

    /// Each of these gives whether there may be more to do.
    pub async fn prune_inbox(&self, tx: &mut Transaction, now: Timestamp) -> Result<bool, Error> {
        let has_more = crate::payloads::prune(tx, now - self.payloads).await?;
        let history = [include_str!("../sql/inbox_prune.sql"), include_str!("../sql/journal_prune.sql")];
        Ok(prune(tx, history, now - self.history).await? || has_more)
    }

    pub async fn prune_effect(&self, tx: &mut Transaction, now: Timestamp) -> Result<bool, Error> {
        let history = [include_str!("../sql/effect_prune.sql"), include_str!("../sql/journal_prune.sql")];
        let has_more = prune(tx, history, now - self.history).await?;
        let Some(keys) = self.keys else { return Ok(has_more) };
        Ok(prune(tx, [include_str!("../sql/keys_prune.sql")], now - keys).await? || has_more)
    }
}

/// Each statement gives the size of its largest batch.
async fn prune(
    tx: &mut Transaction,
    statements: impl IntoIterator<Item = &'static str>,
    before: Timestamp,
) -> Result<bool, Error> {
    let mut has_more = false;
    for statement in statements {
        has_more |=
            tx.query_scalar::<i64>(statement).bind(Time(before)).bind(BATCH).fetch_one(&mut **tx).await? == BATCH;
    }
    Ok(has_more)
}
