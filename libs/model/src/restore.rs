//! A backup of the ledger, the stream since then, and the recovery as `libs/consumer/src/recovery.rs` makes it.

use std::sync::Arc;

use envelope::{EffectKey, SubjectKey};
use jiff::Timestamp;
use machine::{Answer, Command, Forgotten, Mark, Offer, Refusal, Replay};

use crate::{Checked, Memory, World, rules::Received};

pub(crate) struct Backup {
    ledger: Memory,
    steps: usize,
    at: Timestamp,
    version: u32,
    pub stream: Vec<Message>,
    pub has_other_rules: bool,
    /// A tie was broken by a read from the provider, which leaves no mark.
    has_read: bool,
}

#[derive(Clone)]
pub(crate) enum Message {
    Event(Received, Option<Arc<Replay>>),
    /// The flag says that it is of an outcome, which is relayed a moment after its commit.
    Mark(Mark, bool),
    Imported(EffectKey),
    Erased(SubjectKey, Timestamp),
}

impl World {
    pub(crate) fn back_up(&mut self) {
        let (ledger, steps) = (self.ledger.clone(), self.steps.as_ref().map_or(0, Vec::len));
        self.backup = Some(Backup {
            ledger,
            steps,
            at: self.now,
            version: self.rules.version,
            stream: Vec::new(),
            has_other_rules: false,
            has_read: false,
        });
    }

    /// Notes what a transaction has read from the stream, or put on it.
    pub(crate) fn publish(&mut self, commands: &[Command], answers: &[Result<Answer, Refusal>], marks: &[Mark]) {
        let Some(backup) = &mut self.backup else { return };
        let received = |offer: &Offer| {
            let index = offer.event.event_id["evt_".len()..].parse().expect("an event's number");
            Received {
                at: offer.event.received(),
                edition: offer.event.fingerprint().as_u128() as u8,
                ..self.received[&index]
            }
        };
        for (command, answer) in commands.iter().zip(answers) {
            backup.has_read |= matches!(command, Command::ProviderRead(..));
            backup.stream.extend(match command {
                Command::Plan(offer) => Some(Message::Event(received(offer), None)),
                Command::Replay(offer, replay) => Some(Message::Event(received(offer), Some(replay.clone()))),
                Command::Import(key) if answer.is_ok() => Some(Message::Imported(*key)),
                _ => None,
            });
        }
        let is_outcome = !commands.iter().any(|command| matches!(command, Command::Lease(..) | Command::Decide(..)));
        backup.stream.extend(marks.iter().map(|mark| Message::Mark(mark.clone(), is_outcome)));
    }

    pub(crate) fn restore(&mut self, lost_outcomes: usize, is_blind: bool) -> Checked {
        let guarantee = self.policy.terms.guarantee;
        // Only an attempt that cannot be repeated is marked before it is made.
        while guarantee.is_repeatable() && self.backup.is_some() && !self.workers.is_empty() {
            self.go(0, crate::life::Fate::Succeeds)?;
            self.report(0)?;
        }
        let Some(Backup { ledger, steps, at, version, mut stream, has_other_rules, has_read }) = self.backup.take()
        else {
            return Ok(());
        };
        let is_last_outcome = |message: &Message| matches!(message, Message::Mark(_, true));
        for _ in 0..if guarantee.is_repeatable() { 0 } else { lost_outcomes } {
            stream.iter().rposition(is_last_outcome).map(|last| stream.remove(last));
        }
        // With other rules or a forgotten read, other events are wanted than the reference knows of.
        if has_other_rules || has_read {
            self.lied_about.extend(0..2);
        }
        self.ledger = Memory { is_paused: self.ledger.is_paused, ..ledger };
        self.steps.iter_mut().for_each(|all| all.truncate(steps));
        self.is_recovering = true;
        self.forget_preparations();

        for message in &stream {
            if let Message::Erased(subject, at) = message {
                self.erase_at(*subject, *at)?;
            }
        }
        self.recall(&stream, false)?;
        for message in &stream {
            let Message::Event(received, replay) = message else { continue };
            received.jobs().into_iter().for_each(|job| self.reference.allow_once(job, self.rules.version));
            let offer = self.rules.offer(received);
            match replay {
                None => _ = self.transact([Command::Plan(offer)])?,
                Some(replay) if !has_other_rules => _ = self.transact([Command::Replay(offer, replay.clone())])?,
                Some(_) => {}
            }
        }
        self.recall(&stream, true)?;

        let forgotten = Forgotten {
            since: Some(at),
            blind_until: is_blind.then_some(self.now),
            rekeyed_at: (version != self.rules.version).then_some(self.now),
        };
        let unfinished = self.keys(|action| !action.status().is_finished());
        self.transact(unfinished.into_iter().map(|key| Command::Doubt(key, forgotten)))?;
        self.is_recovering = false;
        // With no command, this only checks the ledger.
        self.transact([]).map(drop)
    }

    /// Partitions are read one after the other, so the marks come in another order than they were made in.
    fn recall(&mut self, stream: &[Message], is_last_reading: bool) -> Checked {
        let partitions = (0..3).rev().flat_map(|partition| stream.iter().skip(partition).step_by(3));
        let commands = partitions.filter_map(|message| match message {
            Message::Mark(mark, _) => Some(Command::Recall { mark: Box::new(mark.clone()), is_last_reading }),
            Message::Imported(key) => Some(Command::Import(*key)),
            Message::Event(..) | Message::Erased(..) => None,
        });
        self.transact(commands).map(drop)
    }
}
