//! The effect's preparer, and what must be true of actions that wait, are cancelled, or are followed by others.

use std::{collections::BTreeSet, time::Duration};

use envelope::EffectKey;
use jiff::Timestamp;
use machine::{Answer, Command, Fact, Preparation, Reason, Status};

use crate::{
    Checked, World, ensure,
    life::{Event, Fetched},
};

/// What the reference knows of workflows.
#[derive(Default)]
pub(crate) struct Watch {
    /// The actions that are being prepared, each with its version and event.
    preparing: Vec<(EffectKey, u32, usize)>,
    /// Those that a person has let go on, and so need not wait or be cancelled.
    pub overruled: BTreeSet<EffectKey>,
    told: BTreeSet<(EffectKey, Status)>,
    /// Pruning or an erasure may have made the ledger forget a signal, or drop a fact.
    pub may_have_forgotten: bool,
}

impl World {
    pub(crate) fn gather(&mut self, is_behind: bool) -> Checked {
        let read_until = if is_behind { Timestamp::UNIX_EPOCH } else { self.now };
        for key in self.keys(|action| action.prepare_at().is_some()) {
            if let [Ok(Answer::Gathered(gathered))] = &self.transact([Command::Gather(key, read_until)])?[..] {
                ensure(!is_behind, || format!("prepared while its cancellation could be on the stream: {key}"))?;
                self.watch.preparing.push((key, gathered.version, self.event_of(key)));
            }
        }
        Ok(())
    }

    /// Gives whether there was anything to prepare.
    pub(crate) fn prepare(&mut self, fetched: Fetched) -> Checked<bool> {
        let Some((key, version, index)) = self.watch.preparing.pop() else { return Ok(false) };
        let offer = crate::rules::Rules::default().offer(&self.received[&index]);
        let work =
            offer.plans[0].work.clone().map(|work| Box::new(machine::Work { input: index.to_string().into(), ..work }));
        let planned = |work| Preparation::Planned { event: offer.event, revision: self.rules.revision(), work };
        let preparation = match fetched {
            Fetched::Answer => planned(work),
            Fetched::Unusable => planned(Err("a field is missing".into())),
            Fetched::Unwanted => Preparation::Unwanted,
            Fetched::Busy => Preparation::NotFetched { detail: "429".into(), retry_after: Some(Duration::ZERO) },
            Fetched::NotFound => Preparation::NotFetched { detail: "404".into(), retry_after: None },
        };
        self.transact([Command::Prepare(key, version, preparation)]).map(|_| true)
    }

    /// A restored ledger gives its versions out again, and its process is taken to have been restarted.
    pub(crate) fn forget_preparations(&mut self) {
        self.watch.preparing.clear();
    }

    /// A reminder is attempted only with its address, and not once it is known to be paid.
    pub(crate) fn check_gate(&self, key: EffectKey, index: usize) -> Checked {
        let (Event::Failed { invoice, .. }, action) = (self.events[index], &self.ledger.actions[&key].0) else {
            return Ok(());
        };
        if self.watch.overruled.contains(&key) {
            return Ok(());
        }
        let received = || self.received.values().map(|received| received.event);
        let has_address = received().any(|event| matches!(event, Event::Address { invoice: its } if its == invoice));
        ensure(has_address, || format!("attempted before what it waits for: {key}"))?;
        let (mut failed, mut paid) = (None, None);
        for event in received() {
            match event {
                Event::Failed { invoice: its, occurred } if its == invoice => failed = failed.max(Some(occurred)),
                Event::Paid { invoice: its, occurred } if its == invoice => paid = paid.max(Some(occurred)),
                _ => {}
            }
        }
        let is_excused = action.is_in_doubt() || self.watch.may_have_forgotten;
        ensure(paid < failed || is_excused, || format!("attempted though cancelled: {key}"))
    }

    /// An action is cancelled only by a payment that is not older than its event, and its success is always told.
    pub(crate) fn check_endings(&mut self, changed: &BTreeSet<EffectKey>, facts: &[Fact]) -> Checked {
        self.watch.told.extend(facts.iter().map(|fact| (fact.action, fact.status)));
        for key in changed {
            let action = &self.ledger.actions[key].0;
            if let (Some(Reason::Cancelled { event }), Event::Failed { occurred, .. }) =
                (action.reason(), self.events[self.event_of(*key)])
            {
                let by = self.events[event.as_str()["evt_".len()..].parse::<usize>().expect("an event's number")];
                let is_right = matches!(by, Event::Paid { occurred: paid, .. } if paid >= occurred);
                ensure(is_right, || format!("cancelled by an older event: {key}"))?;
            }
            let is_own_success = action.status() == Status::Done && action.reason().is_none();
            let is_told = self.watch.told.contains(&(*key, Status::Done));
            ensure(is_told || !is_own_success || self.watch.may_have_forgotten, || {
                format!("done, and not told: {key}")
            })?;
        }
        Ok(())
    }
}
