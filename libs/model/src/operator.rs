//! What operators do: decisions, replays, imports and erasures.

use std::{collections::BTreeMap, sync::Arc};

use envelope::{EffectKey, SubjectKey};
use jiff::Timestamp;
use machine::{Answer, Choice, Command, Decision, Guarantee, Replay, Replayed, Status};

use crate::{
    Checked, Memory, World, ensure,
    life::Fate,
    restore::Message,
    rules::{self, Received},
};

impl World {
    pub(crate) fn decide(&mut self, key: EffectKey, decision: Decision, twice: bool) -> Checked {
        let (action, index) = (self.ledger.actions[&key].0.clone(), self.event_of(key));
        if decision == Decision::Redo && action.status().is_finished() && !self.is_recent(index) {
            return Ok(());
        }
        let mut choice = || {
            let (id, versions) = (self.new_id().into(), [(key, action.tally().version)].into());
            Arc::new(Choice { id, decision, versions, actor: "ada".into(), note: "why".into(), owner: None })
        };
        let (first, second) = (choice(), choice());
        // Marking a pending action done also cancels the second write that would have mended a late one.
        let is_true = self.has_landed(key) && action.status() == Status::Unknown;
        if matches!(decision, Decision::Release | Decision::MarkDone | Decision::Dismiss) {
            self.note_tiebreak(key);
        }
        if decision == Decision::Redo && matches!(action.status(), Status::Unknown | Status::Done | Status::Dismissed) {
            self.reference.redo(key, &self.received[&index].jobs());
        }
        let Some(Ok(answer)) = self.transact([Command::Decide(key, first.clone())])?.pop() else { return Ok(()) };
        self.watch.overruled.extend(matches!(decision, Decision::Release | Decision::Redo).then_some(key));
        if twice && decision != Decision::Assign {
            let answers = self.transact([first, second].map(|choice| Command::Decide(key, choice)))?;
            ensure(answers.iter().all(Result::is_err), || format!("decided twice: {answers:?}"))?;
        }
        match (decision, answer) {
            (Decision::Dismiss, _) => _ = self.reference.wanted.remove(&index),
            (Decision::MarkDone, _) if !is_true => self.lie_about(index),
            (_, Answer::NeedsReplay(version)) => {
                let redo = BTreeMap::from_iter((decision == Decision::Redo).then_some((key, Some(version))));
                self.replay(&[index], Replay { only: vec![key], redo, ..Replay::default() }, 1)?;
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn replay(&mut self, events: &[usize], replay: Replay, page: usize) -> Checked {
        let is_plain = replay.only.is_empty() && !replay.replaces_version;
        let run = |world: &mut Self, is_preview, page| {
            let id = world.new_id().into();
            let (replay, mut verdicts) =
                (Arc::new(Replay { id, is_preview, began_at: world.now, ..replay.clone() }), Vec::new());
            for page in events.chunks(page) {
                let command = |index| Command::Replay(world.rules.offer(&world.received[index]), replay.clone());
                for Replayed { event, skipped, rulings, .. } in
                    world.transact_replay(page.iter().map(command).collect())?.1
                {
                    verdicts.push((
                        event,
                        skipped,
                        Vec::from_iter(rulings.iter().map(|ruling| (ruling.action, ruling.verdict))),
                    ));
                }
                // A transactional effect carries out a page's new actions before the next page comes.
                if !is_preview && world.policy.terms.guarantee == Guarantee::UPSERT {
                    let now = world.now;
                    for key in world.keys(|action| action.origin().is_replayed && action.origin().created_at == now) {
                        world.attempt(key, Fate::Succeeds)?;
                    }
                }
            }
            Checked::Ok(verdicts)
        };
        let work = |ledger: &Memory| (ledger.actions.clone(), ledger.receipts.clone(), ledger.resources.clone());
        let before = work(&self.ledger);
        let (whole, paged) = (run(self, true, usize::MAX)?, run(self, true, 1)?);
        ensure(work(&self.ledger) == before, || "a preview changed something".into())?;

        for &index in events {
            if self.rules.ignores(index) {
                self.reference.wanted.remove(&index);
            } else if is_plain && self.now < self.received[&index].at + self.policy.history {
                self.ask_for(index);
            } else if self.keys(|action| action.origin().item.is_empty()).iter().any(|key| self.event_of(*key) == index)
            {
                // The rule failed on the event, so this is the first time that it can ask for anything.
                self.received[&index].jobs().iter().for_each(|job| self.reference.ask_for(*job, self.rules.version));
            }
        }
        let real = run(self, false, page)?;
        ensure(whole == real && paged == real, || format!("a preview differs: {whole:?} {paged:?} {real:?}"))
    }

    pub(crate) fn import(&mut self, index: usize) -> Checked {
        let jobs = Received { index, event: self.events[index], at: self.now, edition: 0 }.jobs();
        let Some(&job) = jobs.first() else { return Ok(()) };
        let key = self.rules.key(job);
        self.lie_about(index);
        if self.transact([Command::Import(key)])?[0].is_ok() {
            self.reference.forbidden.insert(key);
        }
        Ok(())
    }

    pub(crate) fn erase(&mut self, number: usize) -> Checked {
        let subject = rules::subject(number);
        self.reference.wanted.retain(|index| rules::subject(*index) != subject);
        self.backup.iter_mut().for_each(|backup| backup.stream.push(Message::Erased(subject, self.now)));
        self.erase_at(subject, self.now)
    }

    pub(crate) fn erase_at(&mut self, subject: SubjectKey, at: Timestamp) -> Checked {
        self.ledger.tombstones.insert(subject, at);
        self.watch.may_have_forgotten = true;
        let actions = self.keys(|action| action.origin().event.subject == Some(subject));
        self.transact(actions.into_iter().map(Command::Erase).chain([Command::EraseValues(rules::resource(0))]))
            .map(drop)
    }
}
