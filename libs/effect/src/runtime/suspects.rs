//! Finds an event that kills its process, as by using up its memory, so that it is set aside and the others go on.
//!
//! A process that is one of several to start within a short time is wary at first. It notes in the ledger which events it is
//! about to claim. An event that was in a dead process's hands is then claimed alone, and if that keeps killing processes,
//! it becomes a dead letter without being read.

use std::{collections::HashMap, time::Duration};

use envelope::{Envelope, Key, KeyBuilder};
use ledger::{Error, Ledger, effect::crashes};
use tokio::{sync::OnceCell, time::Instant};

/// So many starts in half an hour may be a crash loop.
const STARTS: i64 = 3;

/// The broker hands a dead process's messages over within this time.
const WARY_FOR: Duration = Duration::from_secs(120);

/// One death among other events, and two alone.
const DEATHS: i64 = 3;

pub(super) const REASON: &str = "the effect's process died three times while it handled this event; give it more memory or change the rule, and then replan";

pub(super) struct Suspects {
    pub process: Key,
    wary_until: OnceCell<Instant>,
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
    pub fn new() -> Self {
        Self { process: Key::new_v4(), wary_until: OnceCell::new() }
    }

    /// How the events are to be claimed, if the process is wary.
    pub async fn lots(&self, ledger: &Ledger, events: &[Envelope]) -> Result<Option<Vec<Lot>>, Error> {
        let start = async {
            let is_wary = crashes::start(ledger, self.process).await? >= STARTS;
            Ok::<_, Error>(Instant::now() + if is_wary { WARY_FOR } else { Duration::ZERO })
        };
        if events.is_empty() || *self.wary_until.get_or_try_init(|| start).await? <= Instant::now() {
            return Ok(None);
        }
        let deaths = crashes::deaths(ledger, self.process, &ledger::column(events, identity)).await?;
        Ok(Some(divide(events, &deaths)))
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
