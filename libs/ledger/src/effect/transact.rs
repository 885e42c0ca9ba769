//! The one writer: lock and read the slice for a batch of commands, have the machine step through them, store the changes.

use std::{collections::HashMap, sync::Arc};

use envelope::{Batch, EffectKey, Envelope, Key};
use jiff::Timestamp;
use machine::{Answer, Command, Needs, Policy, Refusal, Slice};

use super::{Input, Stored, Trace, facts, queue, read, write};
use crate::{Error, Statement, Transaction, journal, marks::Mark};

/// One for each command, in order.
pub type Answers = Vec<Result<Answer, Refusal>>;

/// An open transaction in which the machine has taken some commands. Dropping it takes them back.
#[must_use]
pub struct Turn<'p> {
    pub tx: Transaction,
    pub answers: Answers,
    policy: &'p Policy,
    now: Timestamp,
    slice: Slice,
    stored: Stored,
    write: Statement,
}

#[derive(Clone, Copy, Default)]
pub struct Caution<'a> {
    /// The rules that planned the commands. The transaction fails unless they are those on record.
    pub rules_hash: Option<Key>,
    /// Do not look for keys that are unlikely to exist. If one does, the commit fails as a lost race.
    pub is_hasty: bool,
    /// For actions that the commands name by key, the ID that their event has if they exist. This spares a search.
    pub event_ids: &'a [(EffectKey, Arc<str>)],
}

pub async fn transact(
    tx: Transaction,
    commands: Vec<Command>,
    policy: &Policy,
    now: Timestamp,
) -> Result<Turn<'_>, Error> {
    transact_with(tx, commands, policy, now, Caution::default()).await
}

pub async fn transact_with<'p>(
    mut tx: Transaction,
    commands: Vec<Command>,
    policy: &'p Policy,
    now: Timestamp,
    caution: Caution<'_>,
) -> Result<Turn<'p>, Error> {
    let mut needs = Needs::default();
    needs.event_ids.extend(caution.event_ids.iter().map(|(key, id)| (**key, id.clone())));
    commands.iter().for_each(|command| command.add_needs(&mut needs));
    if !caution.is_hasty || !needs.replays.is_empty() {
        needs.actions.append(&mut needs.unlikely_actions);
    }
    let (mut slice, stored) = read::slice(&mut tx, needs, caution.rules_hash).await?;
    let answers = commands.into_iter().map(|command| machine::step(&mut slice, command, policy, now)).collect();
    Ok(Turn { tx, answers, policy, now, slice, stored, write: Statement::default() })
}

impl Turn<'_> {
    pub fn slice(&self) -> &Slice {
        &self.slice
    }

    /// A further command, for an action that is in the slice already.
    pub fn step(&mut self, command: Command, now: Timestamp) -> Result<Answer, Refusal> {
        machine::step(&mut self.slice, command, self.policy, now)
    }

    /// For a caller that publishes the marks itself, after the commit.
    pub fn take_marks(&mut self) -> Vec<Mark> {
        self.slice.take_marks().into_iter().map(Mark::Action).collect()
    }

    /// What attempts of these actions need. It takes a round trip only for those that were planned before this turn.
    pub async fn inputs(&mut self, keys: &[EffectKey]) -> Result<HashMap<EffectKey, Input>, Error> {
        let (mut inputs, mut stored) = (HashMap::with_capacity(keys.len()), Vec::new());
        for key in keys {
            match self.slice.changes().contents.get(key) {
                Some(content) => {
                    let json = content.input.clone().unwrap_or_default();
                    inputs.insert(*key, Input { json, trace: Trace::of(&content.event) });
                }
                None => stored.push(*key),
            }
        }
        inputs.extend(queue::inputs(&mut self.tx, &stored).await?);
        Ok(inputs)
    }

    /// The events of these actions, which were unfinished at some time in this turn. Like [`Turn::inputs`], it reads only those
    /// that were planned before it.
    pub async fn events(&mut self, keys: &[EffectKey]) -> Result<HashMap<EffectKey, Arc<Envelope>>, Error> {
        let planned = &self.slice.changes().contents;
        let stored = Vec::from_iter(keys.iter().copied().filter(|key| !planned.contains_key(key)));
        let stored = queue::envelopes(&mut self.tx, &stored).await?.into_iter().map(|(key, event)| (key, event.into()));
        Ok(keys.iter().filter_map(|key| Some((*key, planned.get(key)?.event.clone()))).chain(stored).collect())
    }

    /// Notes, with the same commit, that every message of the batch is handled.
    pub fn record(&mut self, batch: &Batch) {
        journal::record(&mut self.write, batch);
    }

    /// Stores the changes and leaves the transaction open, for a further turn. The history must have its partition.
    pub async fn store(mut self) -> Result<(Answers, Transaction), Error> {
        self.add_changes().await?;
        self.write.fetch(&mut self.tx).await?;
        Ok((self.answers, self.tx))
    }

    pub async fn commit(mut self) -> Result<(Answers, Slice), Error> {
        self.add_changes().await?;
        self.write.commit(self.tx, self.now).await?;
        Ok((self.answers, self.slice))
    }

    async fn add_changes(&mut self) -> Result<(), Error> {
        let causes = self.events(&crate::column(&self.slice.changes().facts, |fact| fact.action)).await?;
        facts::write(&mut self.write, facts::of(&self.slice, &causes, self.now));
        write(&mut self.write, &self.tx.ledger, &self.slice, &self.stored, self.now);
        Ok(())
    }
}
