//! What is around the machine: the stream, the workers, the destination and the provider.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use envelope::{EffectKey, Key, LeaseId};
use jiff::Timestamp;
use machine::{
    Action, Answer, Command, Guarantee, Needs, Outcome, Policy, Reading, Refusal, Replay, Replayed, Status, Terms,
};

use crate::{
    Checked, Life, Memory, ensure,
    life::{Event, Fate, Happening},
    reference::Reference,
    restore::Backup,
    rules::{self, Job, Received, Rules},
    workflow::Watch,
};

const DAY: Duration = Duration::from_secs(86_400);

type Answers = Vec<Result<Answer, Refusal>>;

/// One transaction, with the ledger that it left.
#[derive(Clone)]
pub struct Step {
    pub now: Timestamp,
    pub policy: Policy,
    pub commands: Vec<Command>,
    pub answers: Answers,
    /// The history was pruned before the commands.
    pub is_pruned: bool,
    /// The ledger has been restored, and has yet to be compared with the stream.
    pub is_recovering: bool,
    pub after: Memory,
}

#[derive(Default)]
pub struct World {
    /// Each change of status that the machine has made, except in a recovery. A new action comes from none.
    pub moves: BTreeSet<(Option<Status>, Status)>,
    pub commands: u64,
    /// Only if asked for.
    pub steps: Option<Vec<Step>>,

    pub(crate) now: Timestamp,
    pub(crate) policy: Policy,
    pub(crate) ledger: Memory,
    pub(crate) reference: Reference,
    pub(crate) received: BTreeMap<usize, Received>,
    /// By resource and part, the event whose state the destination has.
    pub(crate) written: BTreeMap<(u8, String), usize>,
    /// Resources that a person or another system has said something untrue of, so that their state proves nothing.
    pub(crate) lied_about: BTreeSet<u8>,
    pub(crate) workers: Vec<Call>,
    pub(crate) backup: Option<Backup>,
    /// While it is, the ledger may say what is not so.
    pub(crate) is_recovering: bool,
    pub(crate) events: Vec<Event>,
    pub(crate) rules: Rules,
    pub(crate) watch: Watch,
    on_their_way: Vec<(Timestamp, Call)>,
    /// What has landed: each action, with its idempotency key and where.
    landed: BTreeSet<(EffectKey, EffectKey, Key)>,
    readers: Vec<(EffectKey, usize, u64)>,
    is_pruned: bool,
    last_id: u128,
}

/// An attempt in a worker's hands.
#[derive(Clone)]
pub(crate) struct Call {
    key: EffectKey,
    attempt_key: EffectKey,
    lease: LeaseId,
    terms: Terms,
    started_at: Timestamp,
    job: Job,
    event: usize,
    parts: Vec<String>,
    outcome: Option<Outcome>,
}

impl World {
    /// Lives the life, lets the effect come to rest, and gives the first broken promise.
    pub fn live(&mut self, life: &Life) -> Checked {
        self.now = Timestamp::from_second(1_800_000_000).expect("a time in range");
        (self.events, self.policy.terms) =
            (life.events.clone(), Terms { guarantee: life.guarantee, destination: Key::from_u128(1) });
        self.policy.revisions = [self.rules.revision()].into();
        life.happenings.iter().try_for_each(|happening| self.happen(happening))?;
        self.check_at_rest()
    }

    pub(crate) fn happen(&mut self, happening: &Happening) -> Checked {
        self.now += Duration::from_millis(10);
        match *happening {
            Happening::Deliver(ref picks) => self.deliver(picks)?,
            Happening::Lease(pick) => {
                let key = choose(self.keys(|action| action.status() == Status::Pending), pick);
                key.map_or(Ok(()), |key| self.lease(key))?;
            }
            Happening::Go(pick, fate) if !self.workers.is_empty() => self.go(pick % self.workers.len(), fate)?,
            Happening::Report(pick) if !self.workers.is_empty() => self.report(pick % self.workers.len())?,
            Happening::Go(..) | Happening::Report(_) => {}
            Happening::Work(fate) => {
                for key in self.keys(|action| action.status() == Status::Pending) {
                    self.attempt(key, fate)?;
                }
            }
            Happening::Renew(pick) => {
                let call = choose(self.workers.clone(), pick);
                self.transact(call.map(|call| Command::Renew(call.key, call.lease)))?;
            }
            Happening::GiveBack(pick) => {
                let unsent = self.workers.iter().position(|call| call.outcome.is_none()).filter(|_| pick % 2 == 0);
                let call = unsent.map(|worker| self.workers.remove(worker));
                self.transact(call.map(|call| Command::GiveBack(call.key, call.lease)))?;
            }
            Happening::Wait(seconds) => self.wait(Duration::from_secs(seconds.into()))?,
            Happening::Gather { is_behind } => self.gather(is_behind)?,
            Happening::Prepare(fetched) => _ = self.prepare(fetched)?,
            Happening::LookUp(pick) => {
                let Some(key) = choose(self.keys(|action| action.status() == Status::Unknown), pick) else {
                    return Ok(());
                };
                self.transact([Command::LookUp(key), Command::Found(key, Ok(self.has_landed(key)))])?;
            }
            Happening::AskProvider(pick) => {
                let Some(key) = choose(self.keys(|action| action.status() == Status::Held), pick) else {
                    return Ok(());
                };
                if let [Ok(Answer::Asking(version))] = self.transact([Command::AskProvider(key)])?[..] {
                    self.readers.push((key, self.event_of(key), version));
                }
            }
            Happening::ProviderAnswers(value) => self.answer_reader(value)?,
            Happening::Decide { action, decision, twice } => {
                choose(self.keys(|_| true), action).map_or(Ok(()), |key| self.decide(key, decision, twice))?;
            }
            Happening::Backup => self.back_up(),
            Happening::Restore { lost_outcomes, is_blind } => self.restore(lost_outcomes, is_blind)?,
            Happening::Pause(is_paused) => self.ledger.is_paused = is_paused,
            Happening::ChangeRules(change) => {
                self.rules.change(change);
                self.backup.iter_mut().for_each(|backup| backup.has_other_rules = true);
                self.policy.revisions = [self.rules.revision()].into();
            }
            Happening::ChangeDestination(guarantee, place) => {
                // What is on its way to the old destination cannot disturb the new one.
                self.land_all_until(Timestamp::MAX);
                self.backup = None;
                self.policy.terms = Terms { guarantee, destination: Key::from_u128(u128::from(place) + 1) };
            }
            Happening::Replay { events, page } => {
                // As `retention.payloads` has it, only recent events and those with work left can be replayed.
                let is_there = |index: &usize| {
                    let is_work = |key: &EffectKey| self.event_of(*key) == *index;
                    self.is_recent(*index) || self.keys(|action| !action.status().is_finished()).iter().any(is_work)
                };
                let events = self.received.keys().copied().filter(|index| events >> index & 1 == 1).filter(is_there);
                self.replay(&Vec::from_iter(events), Replay::default(), page)?;
            }
            Happening::Accept(pick) => {
                let Some(index) = choose(self.received.keys().copied().collect(), pick) else { return Ok(()) };
                self.received.entry(index).and_modify(|received| received.edition += 1);
                self.replay(&[index], Replay { replaces_version: true, ..Replay::default() }, 1)?;
            }
            Happening::Import(pick) => self.import(pick % self.events.len())?,
            Happening::Erase(subject) => self.erase(subject.into())?,
            Happening::Prune(days) => {
                self.wait(days * DAY)?;
                self.ledger.prune(self.now - self.policy.history, self.now);
                (self.is_pruned, self.backup, self.watch.may_have_forgotten) = (true, None, true);
                self.transact([])?;
            }
        }
        Ok(())
    }

    pub(crate) fn transact(&mut self, commands: impl IntoIterator<Item = Command>) -> Checked<Answers> {
        Ok(self.transact_replay(commands.into_iter().collect())?.0)
    }

    pub(crate) fn transact_replay(&mut self, commands: Vec<Command>) -> Checked<(Answers, Vec<Replayed>)> {
        let mut needs = Needs::default();
        commands.iter().for_each(|command| command.add_needs(&mut needs));
        let (mut slice, now) = (self.ledger.slice(&needs.resources), self.now);
        slice.is_unverified = self.is_recovering;
        let step = |command: &Command| machine::step(&mut slice, command.clone(), &self.policy, now);
        let answers = Vec::from_iter(commands.iter().map(step));
        self.ledger.store(&slice, now);
        self.commands += commands.len() as u64;
        let moves = slice.changes().moves.iter().filter(|_| !self.is_recovering);
        self.moves.extend(moves.map(|change| (change.from, change.to)));
        self.publish(&commands, &answers, &slice.changes().marks);
        let is_pruned = std::mem::take(&mut self.is_pruned);
        if let Some(steps) = &mut self.steps {
            let (policy, answers, after) = (self.policy.clone(), answers.clone(), self.ledger.clone());
            steps.push(Step { now, policy, commands, answers, is_pruned, is_recovering: self.is_recovering, after });
        }

        self.check_endings(&slice.changes().actions, &slice.changes().facts)?;
        let mut running = BTreeSet::new();
        for (key, (action, _)) in &self.ledger.actions {
            let says_nothing_happened = matches!(action.status(), Status::Dead | Status::Withdrawn);
            ensure(self.is_recovering || !(says_nothing_happened && self.reference.may_have_happened(*key)), || {
                format!("{}, though it may have happened: {key}", action.status())
            })?;
            let resource = action.origin().resource.filter(|_| action.status() == Status::Running);
            ensure(resource.is_none_or(|resource| running.insert(resource)), || "two run on one resource".into())?;
        }
        Ok((answers, slice.changes().replayed.clone()))
    }

    fn deliver(&mut self, picks: &[usize]) -> Checked {
        let mut commands = Vec::new();
        for index in Vec::from_iter(picks.iter().map(|pick| pick % self.events.len())) {
            if !self.received.contains_key(&index) {
                self.received.insert(index, Received { index, event: self.events[index], at: self.now, edition: 0 });
                self.ask_for(index);
            }
            // A late copy comes from a rewound stream, and so has the time of the first.
            let at = if self.is_recent(index) && !self.is_erased(index) { self.now } else { self.received[&index].at };
            commands.push(Command::Plan(self.rules.offer(&Received { at, edition: 0, ..self.received[&index] })));
        }
        self.transact(commands).map(drop)
    }

    /// The rules of today have been given the event, by its delivery or by a plain replay.
    pub(crate) fn ask_for(&mut self, index: usize) {
        let jobs = self.received[&index].jobs();
        if !self.rules.ignores(index) {
            jobs.iter().for_each(|job| self.reference.ask_for(*job, self.rules.version));
        }
        let was_closed = |key: &EffectKey| self.event_of(*key) == index;
        let is_closed = self.keys(|action| action.tally().last_decision.is_some()).iter().any(was_closed);
        if !(self.rules.ignores(index) || self.rules.fails_on(index) || self.is_erased(index) || is_closed) {
            self.reference.wanted.insert(index);
        }
    }

    pub(crate) fn attempt(&mut self, key: EffectKey, fate: Fate) -> Checked {
        let worker = self.workers.len();
        self.lease(key)?;
        if self.workers.len() > worker {
            self.go(worker, fate)?;
            self.report(worker)?;
        }
        Ok(())
    }

    fn lease(&mut self, key: EffectKey) -> Checked {
        let lease = self.new_id().into();
        let Some(Ok(Answer::Leased(leased))) = self.transact([Command::Lease(key, lease)])?.pop() else {
            return Ok(());
        };
        let (action, terms) = (&self.ledger.actions[&key].0, self.policy.terms);
        let event: usize =
            self.ledger.inputs[&key].parse().map_err(|_| format!("attempted without its input: {key}"))?;
        self.check_gate(key, event)?;
        ensure(!self.is_erased(event), || format!("attempted though erased: {key}"))?;
        self.reference.allow_attempt(key, terms, self.now)?;
        let job = self.received[&event].jobs()[action.origin().item.parse::<usize>().expect("an item's number")];
        let (attempt_key, parts, started_at) = (action.attempt_key(), leased.parts, self.now);
        if terms.guarantee == Guarantee::UPSERT {
            self.landed.retain(|landed| landed.0 != key);
        }
        self.workers.push(Call { key, attempt_key, lease, terms, started_at, job, event, parts, outcome: None });
        Ok(())
    }

    pub(crate) fn go(&mut self, worker: usize, fate: Fate) -> Checked {
        let call = self.workers[worker].clone();
        if call.outcome.is_some() {
            return Ok(());
        }
        // A repeatable effect sends without asking. One that stalled past its lease is taken to have died instead.
        let may_send = match call.terms.guarantee {
            Guarantee::Repeatable { .. } => self.transact([Command::Renew(call.key, call.lease)])?[0].is_ok(),
            _ => self.transact([Command::MarkSending(call.key, call.lease)])?[0].is_ok(),
        };
        let (outcome, lands_after) = match if may_send { fate } else { Fate::Busy } {
            Fate::Succeeds => (Outcome::done_as("record"), Some(0)),
            Fate::Busy => (Outcome::retry("busy"), None),
            Fate::Rejected => (Outcome::Rejected("no".into()), None),
            Fate::DestinationDown => (Outcome::pause("down"), None),
            Fate::Crashes { acts } => (Outcome::Inconclusive("500".into()), acts.then_some(0)),
            Fate::TimesOut { lands_after } => (Outcome::Unknown("timed out".into()), lands_after),
        };
        if matches!(outcome.word(), "done" | "unknown") {
            self.reference.note_attempt(call.job, call.key, (call.terms, call.started_at, false))?;
        }
        self.on_their_way.extend(lands_after.map(|seconds| (self.now + Duration::from_secs(seconds.into()), call)));
        self.land_all_until(self.now);
        self.workers[worker].outcome = Some(outcome);
        Ok(())
    }

    pub(crate) fn report(&mut self, worker: usize) -> Checked {
        let Some(outcome) = self.workers[worker].outcome.clone() else { return Ok(()) };
        let (call, is_done) = (self.workers.remove(worker), outcome.word() == "done");
        let answers = self.transact([Command::Report(call.key, call.lease, outcome)])?;
        if is_done && answers[0] == Ok(Answer::Accepted) {
            self.reference.note_attempt(call.job, call.key, (call.terms, call.started_at, true))?;
        }
        Ok(())
    }

    fn land_all_until(&mut self, until: Timestamp) {
        for (_, call) in Vec::from_iter(self.on_their_way.extract_if(.., |(at, _)| *at <= until)) {
            let is_new = self.landed.insert((call.key, call.attempt_key, call.terms.destination));
            if let Event::State { resource, .. } = self.events[call.event]
                && (is_new || call.terms.guarantee != Guarantee::KEYED)
            {
                self.written.extend(call.parts.into_iter().map(|part| ((resource, part), call.event)));
            } else if let Event::State { resource, .. } = self.events[call.event]
                && call.parts.into_iter().any(|part| self.written.get(&(resource, part)) != Some(&call.event))
            {
                // A destination that drops a request for its key cannot write more parts than it did the first time.
                self.lied_about.insert(resource);
            }
        }
    }

    fn wait(&mut self, time: Duration) -> Checked {
        self.now += time;
        self.land_all_until(self.now);
        let running = self.keys(|action| action.status() == Status::Running);
        self.transact(running.into_iter().map(Command::Expire)).map(drop)
    }

    fn answer_reader(&mut self, value: Option<u64>) -> Checked {
        let Some((key, index, version)) = self.readers.pop() else { return Ok(()) };
        let mut received = self.received[&index];
        let reading = match (&mut received.event, value) {
            (Event::State { value, .. }, Some(current)) => {
                *value = current;
                Reading::Read { offer: self.rules.offer(&received), version }
            }
            _ => Reading::Failed { detail: "429".into(), may_pass: true },
        };
        if value.is_some() {
            self.note_tiebreak(key);
        }
        self.transact([Command::ProviderRead(key, reading)]).map(drop)
    }

    /// A restoring event can come after a newer one has given way to a terminal one. The machine then holds it and says
    /// so. Whoever decides about it has chosen a state in the place of that newer event's.
    pub(crate) fn note_tiebreak(&mut self, key: EffectKey) {
        let reason = self.ledger.actions.get(&key).and_then(|(action, _)| action.reason());
        if reason.is_some_and(|reason| reason.to_string().contains("a newer event was set aside")) {
            self.lie_about(self.event_of(key));
        }
    }

    pub(crate) fn lie_about(&mut self, index: usize) {
        if let Event::State { resource, .. } = self.events[index] {
            self.lied_about.insert(resource);
        }
    }

    pub(crate) fn keys(&self, is_wanted: impl Fn(&Action) -> bool) -> Vec<EffectKey> {
        self.ledger.actions.iter().filter(|(_, (action, _))| is_wanted(action)).map(|(key, _)| *key).collect()
    }

    pub(crate) fn event_of(&self, key: EffectKey) -> usize {
        self.ledger.actions[&key].0.origin().event.id["evt_".len()..].parse().expect("an event's number")
    }

    /// Whether the last attempt has landed, as a lookup or a person would find.
    pub(crate) fn has_landed(&self, key: EffectKey) -> bool {
        let attempt_key = self.ledger.actions[&key].0.attempt_key();
        self.landed.iter().any(|landed| (landed.0, landed.1) == (key, attempt_key))
    }

    pub(crate) fn is_recent(&self, index: usize) -> bool {
        self.now < self.received[&index].at + 30 * DAY
    }

    fn is_erased(&self, index: usize) -> bool {
        self.ledger.tombstones.get(&rules::subject(index)).is_some_and(|at| self.received[&index].at <= *at)
    }

    pub(crate) fn new_id(&mut self) -> Key {
        self.last_id += 1;
        Key::from_u128(self.last_id)
    }
}

fn choose<T>(mut all: Vec<T>, pick: usize) -> Option<T> {
    (!all.is_empty()).then(|| all.swap_remove(pick % all.len()))
}
