//! Finds an event that kills its process, as by using up its memory, so that it is set aside and the others go on.
//!
//! A process that is one of several to start within a short time is wary at first. It notes in the ledger which events it is
//! about to claim. An event that was in a dead process's hands is then claimed alone, and if that keeps killing processes,
//! it becomes a dead letter without being read. A transactional effect's worker does the same with the actions that it retries,
//! since a crash rolls back every other sign of their attempt.

use std::{collections::HashMap, time::Duration};

use envelope::{EffectKey, Envelope, Key, KeyBuilder};
use ledger::{Error, Ledger, effect::crashes};
use tokio::{
    sync::{Mutex, MutexGuard, OnceCell},
    time::Instant,
};

/// So many starts in half an hour may be a crash loop.
const STARTS: i64 = 3;

/// The broker hands a dead process's messages over within this time.
const WARY_FOR: Duration = Duration::from_secs(120);

/// One death among other events, and two alone.
const DEATHS: i64 = 3;

pub(super) const REASON: &str = "the effect's process died three times while it handled this event; give it more memory or change the rule, and then replan";

pub(super) const RETRY_REASON: &str =
    "the effect's process died three times while it attempted this action; give it more memory, and then retry";

pub(super) struct Suspects {
    pub process: Key,
    wary_until: OnceCell<Instant>,
    /// A wary process has one thing in hand at a time, so that nothing is blamed for a death that another task caused.
    hand: Mutex<()>,
    /// The worker writes its notes while its own transaction is open, and the pool may have no second connection.
    notes: Ledger,
}

/// Events that are claimed together.
pub(super) struct Lot {
    pub events: Vec<Envelope>,
    pub is_set_aside: bool,
}

/// A replay of an event is a new try.
pub(super) fn identity(event: &Envelope) -> Key {
    let replay = event.replay.as_ref().map(|replay| &replay.id[..]).unwrap_or_default();
    KeyBuilder::new("in hand").part(&event.delivery_id).part(replay).finish()
}

impl Suspects {
    pub fn new(ledger: &Ledger) -> Self {
        Self {
            process: Key::new_v4(),
            wary_until: OnceCell::new(),
            hand: Mutex::new(()),
            notes: ledger.on_spare_connection(),
        }
    }

    /// If the process is wary, waits until it has nothing in hand. The caller must hold no locks in the ledger.
    pub async fn wary(&self, ledger: &Ledger) -> Result<Option<MutexGuard<'_, ()>>, Error> {
        let start = async {
            let is_wary = crashes::start(ledger, self.process).await? >= STARTS;
            Ok::<_, Error>(Instant::now() + if is_wary { WARY_FOR } else { Duration::ZERO })
        };
        let is_wary = Instant::now() < *self.wary_until.get_or_try_init(|| start).await?;
        Ok(if is_wary { Some(self.hand.lock().await) } else { None })
    }

    /// How a wary process is to claim the events.
    pub async fn lots(&self, ledger: &Ledger, events: &[Envelope]) -> Result<Vec<Lot>, Error> {
        let deaths = crashes::deaths(ledger, self.process, &ledger::column(events, identity)).await?;
        Ok(divide(events, &deaths))
    }

    /// Notes that the worker has these due actions in hand. If a process has died with one of them, only that one stays in
    /// `keys`. Gives whether it is to be set aside.
    pub async fn take_in_hand(&self, keys: &mut Vec<EffectKey>) -> Result<bool, Error> {
        let deaths = crashes::deaths(&self.notes, self.process, &ledger::column(keys, |key| **key)).await?;
        let suspect = keys.iter().find_map(|key| Some((*key, *deaths.get(key)?)));
        if let Some((key, _)) = suspect {
            *keys = vec![key];
        }
        crashes::hand_over(&self.notes, self.process, &[], &ledger::column(keys, |key| **key)).await?;
        Ok(suspect.is_some_and(|(_, deaths)| deaths >= DEATHS))
    }

    /// For actions in hand that were not attempted after all, which is no death.
    pub async fn let_go(&self) {
        let _ = crashes::hand_over(&self.notes, self.process, &[], &[]).await;
    }
}

/// The events that no process has died with go first, together.
fn divide(events: &[Envelope], deaths: &HashMap<Key, i64>) -> Vec<Lot> {
    let (suspects, others): (Vec<_>, Vec<_>) =
        events.iter().cloned().partition(|event| deaths.contains_key(&identity(event)));
    let alone = |event: Envelope| Lot { is_set_aside: deaths[&identity(&event)] >= DEATHS, events: vec![event] };
    let together = (!others.is_empty()).then_some(Lot { events: others, is_set_aside: false });
    together.into_iter().chain(suspects.into_iter().map(alone)).collect()
}
