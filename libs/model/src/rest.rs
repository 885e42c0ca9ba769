//! The end of every life: the destination works again, and people see to whatever asks for them.

use machine::{Decision, Reason, Status};

use crate::{
    Checked, World, ensure,
    life::{Event, Fate, Fetched, Happening},
    rules::PARTS,
};

impl World {
    pub(crate) fn check_at_rest(&mut self) -> Checked {
        self.ledger.is_paused = false;
        while !self.workers.is_empty() {
            self.go(0, Fate::Succeeds)?;
            self.report(0)?;
        }
        // A restore can leave a lease that no worker has.
        self.happen(&Happening::Wait(40))?;
        for _ in 0..100 {
            self.work_off()?;
            let troubled = self.keys(|action| action.status().needs_a_person());
            self.check_nothing_is_stuck_unseen()?;
            let Some(&key) = troubled.first() else { return self.check_resources() };
            let is_unplanned = matches!(self.ledger.actions[&key].0.reason(), Some(Reason::PlanningFailed { .. }));
            let decision = match self.ledger.actions[&key].0.status() {
                Status::Unknown => Decision::Redo,
                Status::Held => Decision::Release,
                _ if !is_unplanned => Decision::Retry,
                _ => Decision::Dismiss,
            };
            self.decide(key, decision, false)?;
        }
        Err("stuck: people's decisions do not bring it to rest".into())
    }

    fn work_off(&mut self) -> Checked {
        for _ in 0..100 {
            let is_gated = !self.keys(|action| action.prepare_at().is_some()).is_empty();
            if !is_gated
                && self.keys(|action| action.status() == Status::Pending && action.due_at().is_some()).is_empty()
            {
                return Ok(());
            }
            self.happen(&Happening::Wait(if is_gated { 90_000 } else { 4000 }))?;
            self.gather(false)?;
            while self.prepare(Fetched::Answer)? {}
            self.happen(&Happening::Work(Fate::Succeeds))?;
        }
        Err("stuck: an action is due for ever".into())
    }

    /// Whatever is unfinished says why, and either needs a person or waits for an action of its resource that does.
    fn check_nothing_is_stuck_unseen(&self) -> Checked {
        for (key, (action, _)) in self.ledger.actions.iter().filter(|(_, (action, _))| !action.status().is_finished()) {
            let resource = action.origin().resource;
            let ahead = self.keys(|other| {
                other.status().needs_a_person()
                    && (other.key() == *key || (resource.is_some() && other.origin().resource == resource))
            });
            ensure(action.reason().is_some() && !ahead.is_empty(), || format!("stuck unseen: {action:?}"))?;
        }
        Ok(())
    }

    fn check_resources(&mut self) -> Checked {
        self.happen(&Happening::Wait(4000))?;
        for number in (0..2).filter(|number| !self.lied_about.contains(number)) {
            for (bit, part) in PARTS.iter().enumerate() {
                let writes = |(_, event): &(usize, Event)| matches!(*event, Event::State { resource, parts, .. } if resource == number && parts >> bit & 1 == 1);
                let writers = self.received.iter().map(|(index, received)| (*index, received.event)).filter(writes);
                let written = self.written.get(&(number, (*part).to_owned())).copied();
                self.reference.check_part(&Vec::from_iter(writers), written)?;
            }
        }
        Ok(())
    }
}
