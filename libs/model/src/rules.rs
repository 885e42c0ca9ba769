//! The effect's rules, as a user could have written them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use envelope::{EffectKey, Envelope, Key, KeyBuilder, ResourceKey, SignalKey, SubjectKey};
use jiff::Timestamp;
use machine::{Conditions, Followed, Offer, Plan, Position, Rule, Signal, Stage, Work};

use crate::life::{Event, RuleChange};

pub(crate) const PARTS: [&str; 2] = ["email", "name"];

pub(crate) const DELAY: Duration = Duration::from_secs(30);
const WAIT: Duration = Duration::from_secs(86_400);
const MAX_AGE: Duration = Duration::from_secs(3 * 86_400);

#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub version: u32,
    ignored: u16,
    broken: u16,
}

/// One version of an event, as it was received.
#[derive(Clone, Copy)]
pub(crate) struct Received {
    pub index: usize,
    pub event: Event,
    pub at: Timestamp,
    /// How many changed payloads of it were accepted.
    pub edition: u8,
}

/// A piece of business work, whatever version of its rule asks for it.
pub(crate) type Job = (&'static str, usize, usize);

pub(crate) fn subject(number: usize) -> SubjectKey {
    Key::from_u128(number as u128 % 3 + 1).into()
}

pub(crate) fn resource(number: u8) -> ResourceKey {
    Key::from_u128(u128::from(number) + 100).into()
}

pub(crate) fn signal(name: &str, invoice: u8) -> SignalKey {
    KeyBuilder::new(name).part([invoice]).finish().into()
}

impl Received {
    pub fn jobs(&self) -> Vec<Job> {
        match self.event {
            Event::Invoice { number } => vec![("receipt", number.into(), 0)],
            Event::Order => vec![("line", self.index, 0), ("line", self.index, 1)],
            Event::State { .. } => vec![("state", self.index, 0)],
            Event::Failed { invoice, .. } => vec![("reminder", invoice.into(), 0)],
            Event::Paid { .. } | Event::Address { .. } => Vec::new(),
        }
    }

    fn envelope(&self) -> Envelope {
        let bytes = |key: Key| key.as_bytes().to_vec().into();
        let occurred_at = match self.event {
            Event::Failed { occurred, .. } | Event::Paid { occurred, .. } => Some(occurred),
            _ => None,
        };
        Envelope {
            occurred_at,
            delivery_id: bytes(Key::max()),
            event_key: bytes(KeyBuilder::new("event").part([self.index as u8]).finish()),
            event_id: format!("evt_{}", self.index),
            source: "shop".into(),
            received_at: envelope::nanoseconds(self.at).unwrap_or_default(),
            fingerprint: bytes(Key::from_u128(self.edition.into())),
            subject_key: bytes(*subject(self.index)),
            ..Envelope::default()
        }
    }
}

impl Rules {
    pub fn change(&mut self, change: RuleChange) {
        match change {
            RuleChange::RaiseVersion => self.version += 1,
            RuleChange::Ignore(events) => self.ignored = events,
            RuleChange::Break(events) => self.broken = events,
            RuleChange::Mend => (self.ignored, self.broken) = (0, 0),
        }
    }

    pub fn revision(&self) -> String {
        format!("{}-{}-{}", self.version, self.ignored, self.broken)
    }

    pub fn ignores(&self, index: usize) -> bool {
        self.ignored >> index & 1 == 1
    }

    pub fn fails_on(&self, index: usize) -> bool {
        !self.ignores(index) && self.broken >> index & 1 == 1
    }

    pub fn key(&self, job: Job) -> EffectKey {
        KeyBuilder::new("action").part(format!("{job:?} {}", self.version)).finish().into()
    }

    pub fn offer(&self, received: &Received) -> Offer {
        let (index, mut jobs) = (received.index, received.jobs());
        jobs.truncate(if self.ignores(index) {
            0
        } else if self.fails_on(index) {
            1
        } else {
            usize::MAX
        });
        let plan = |job: Job| {
            let failure_key = KeyBuilder::new("dead letter").part([index as u8]).finish().into();
            let rule = Rule { name: job.0.into(), version: self.version, revision: self.revision() };
            let (key, item, work) = match self.fails_on(index) {
                true => (failure_key, String::new(), Err("a field is missing".into())),
                false => (self.key(job), job.2.to_string(), Ok(work(received))),
            };
            let has_business_key = ["receipt", "reminder"].contains(&job.0) && work.is_ok();
            let followed = Followed { done: true, dead: true };
            Plan { key, failure_key, rule, item, once_per: None, has_business_key, followed, work }
        };
        let key = match received.event {
            Event::Paid { invoice, .. } => Some(signal("paid", invoice)),
            Event::Address { invoice } => Some(signal("address", invoice)),
            _ => None,
        };
        let signals = Vec::from_iter(key.map(|key| Signal { key, rule: "reminder".into(), body: None }));
        Offer {
            event: Arc::new(received.envelope()),
            plans: jobs.into_iter().map(plan).collect(),
            signals,
            start: None,
        }
    }
}

/// The input names the event, which is all that the destination needs.
fn work(received: &Received) -> Work {
    let mut work = Work {
        input: received.index.to_string().into(),
        lane: Default::default(),
        resource: None,
        not_before: None,
        hold_after: None,
        conditions: None,
    };
    match received.event {
        Event::Invoice { .. } => work.hold_after = Some(received.at + MAX_AGE),
        Event::Order => work.not_before = Some(received.at + Duration::from_secs(3)),
        Event::Failed { invoice, .. } => {
            let (awaited, cancelled_by) =
                (vec![("address".into(), signal("address", invoice), WAIT)], signal("paid", invoice));
            work.conditions = Some(Conditions { awaited, fetches: true, cancelled_by: Some(cancelled_by) });
            (work.input, work.not_before) = ("null".into(), Some(received.at + DELAY));
        }
        Event::Paid { .. } | Event::Address { .. } => {}
        Event::State { resource: number, position, role, parts, value } => {
            let names = (0..).zip(PARTS).filter(|(bit, _)| parts >> bit & 1 == 1).map(|(_, name)| name.to_owned());
            let parts = BTreeMap::from_iter(names.map(|name| (name, value + u64::from(received.edition))));
            let values = parts.iter().map(|(name, value)| (name.clone(), (*value).into())).collect();
            let id = format!("evt_{}", received.index);
            work.resource =
                Some((resource(number), Position::new(&id, (position, Stage::Updated, role), parts, values)));
        }
    }
    work
}
