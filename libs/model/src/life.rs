//! What is generated. A number that picks something counts round those that there are at the time, so that any
//! sequence makes sense, and so does any shorter one that proptest tries.

use machine::{Decision, Guarantee, Role};
use proptest::{collection::vec, prelude::*, sample::select};

#[derive(Clone, Debug)]
pub struct Life {
    pub(crate) guarantee: Guarantee,
    pub(crate) events: Vec<Event>,
    pub(crate) happenings: Vec<Happening>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// It causes one action for each business key.
    Invoice {
        number: u8,
    },
    /// It causes two actions, keyed by the event.
    Order,
    /// It causes one delayed action for each business key. That waits for the invoice's `Address`, then fetches, and is cancelled
    /// by a `Paid` that is not older.
    Failed {
        invoice: u8,
        occurred: i64,
    },
    Paid {
        invoice: u8,
        occurred: i64,
    },
    Address {
        invoice: u8,
    },
    /// It writes some parts of a resource. `parts` has a bit for each.
    State {
        resource: u8,
        position: i64,
        role: Role,
        parts: u8,
        value: u64,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum Happening {
    /// Events arrive in one batch, new or again.
    Deliver(Vec<usize>),
    /// A worker takes an action, and has not yet begun to send.
    Lease(usize),
    /// A worker goes on with an attempt that it has taken, whether or not it still has the lease.
    Go(usize, Fate),
    /// It reports what came of it.
    Report(usize),
    /// All three in a row, for everything that is due.
    Work(Fate),
    Renew(usize),
    GiveBack(usize),
    /// So many seconds pass, and the leases that have ended are closed.
    Wait(u32),
    /// The effect takes the actions whose gate's time has come. It may be behind on the stream.
    Gather {
        is_behind: bool,
    },
    /// It ends the preparation of one of them.
    Prepare(Fetched),
    LookUp(usize),
    AskProvider(usize),
    ProviderAnswers(Option<u64>),
    /// With `twice`, another person confirms the same dialog, and the first request is sent again.
    Decide {
        action: usize,
        decision: Decision,
        twice: bool,
    },
    Pause(bool),
    ChangeRules(RuleChange),
    ChangeDestination(Guarantee, u8),
    /// The events whose bit is set are replayed in pages of this size, after a preview.
    Replay {
        events: u16,
        page: usize,
    },
    /// A changed payload of the event is accepted from quarantine.
    Accept(usize),
    Import(usize),
    Erase(u8),
    /// So many days pass, and the history is pruned.
    Prune(u32),
    Backup,
    /// The ledger goes back to the backup, and recovers. So many of the last outcomes had not reached the stream. If it
    /// `is_blind`, the recovery does not trust the stream to have all marks.
    Restore {
        lost_outcomes: usize,
        is_blind: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Succeeds,
    Busy,
    Rejected,
    DestinationDown,
    /// The destination answers 500, having acted or not.
    Crashes {
        acts: bool,
    },
    /// No answer comes. The request is lost, lands at once, or lands so many seconds later.
    TimesOut {
        lands_after: Option<u32>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fetched {
    Answer,
    Busy,
    NotFound,
    /// With the answer, the rule asks for nothing.
    Unwanted,
    /// With the answer, the rule fails.
    Unusable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum RuleChange {
    RaiseVersion,
    /// The rules no longer want the events whose bit is set.
    Ignore(u16),
    /// The rules fail on the events whose bit is set.
    Break(u16),
    Mend,
}

pub fn lives() -> impl Strategy<Value = Life> {
    let events = prop_oneof![3 => vec(event(), 2..10), 1 => vec(prop_oneof![5 => dunning(), 1 => event()], 2..10)];
    let life = |(guarantee, events, happenings)| Life { guarantee, events, happenings };
    (guarantee(), events, vec(happening(), 1..80)).prop_map(life)
}

fn dunning() -> impl Strategy<Value = Event> {
    let invoice = || prop_oneof![3 => Just(0), 1 => Just(1)];
    prop_oneof![
        3 => (invoice(), 0..4_i64).prop_map(|(invoice, occurred)| Event::Failed { invoice, occurred }),
        1 => (invoice(), 0..4_i64).prop_map(|(invoice, occurred)| Event::Paid { invoice, occurred }),
        2 => invoice().prop_map(|invoice| Event::Address { invoice }),
    ]
}

fn guarantee() -> impl Strategy<Value = Guarantee> {
    select(&[Guarantee::KEYED, Guarantee::UPSERT, Guarantee::Unrepeatable, Guarantee::UnrepeatableOnceMarked])
}

fn event() -> impl Strategy<Value = Event> {
    let role = prop_oneof![4 => Just(Role::Ordinary), 1 => Just(Role::Terminal), 1 => Just(Role::Restoring)];
    let state = (prop_oneof![3 => Just(0), 1 => Just(1)], 0..6_i64, role, 1..4_u8, 0..3_u64);
    prop_oneof![
        2 => (0..2_u8).prop_map(|number| Event::Invoice { number }),
        1 => Just(Event::Order),
        6 => state.prop_map(|(resource, position, role, parts, value)| Event::State { resource, position, role, parts, value }),
    ]
}

fn fate() -> impl Strategy<Value = Fate> {
    prop_oneof![
        4 => Just(Fate::Succeeds),
        1 => Just(Fate::Busy),
        2 => Just(Fate::Rejected),
        1 => Just(Fate::DestinationDown),
        1 => any::<bool>().prop_map(|acts| Fate::Crashes { acts }),
        2 => select(&[None, Some(0), Some(200)]).prop_map(|lands_after| Fate::TimesOut { lands_after }),
    ]
}

fn happening() -> impl Strategy<Value = Happening> {
    use {Decision::*, Happening::*};
    let (pick, some) = (|| 0..16_usize, || prop_oneof![Just(u16::MAX), any::<u16>()]);
    let decision = select(&[Retry, Release, MarkDone, Dismiss, Dismiss, Redo, Replan, Replan, Assign]);
    let failure = select(&[Fetched::Busy, Fetched::NotFound, Fetched::Unwanted, Fetched::Unusable]);
    let fetched = prop_oneof![2 => Just(Fetched::Answer), 1 => failure];
    let change = prop_oneof![
        Just(RuleChange::RaiseVersion),
        some().prop_map(RuleChange::Ignore),
        some().prop_map(RuleChange::Break),
        Just(RuleChange::Mend),
    ];
    prop_oneof![
        14 => vec(pick(), 1..4).prop_map(Deliver),
        8 => pick().prop_map(Lease),
        8 => (pick(), fate()).prop_map(|(worker, fate)| Go(worker, fate)),
        7 => pick().prop_map(Report),
        7 => fate().prop_map(Work),
        1 => pick().prop_map(Renew),
        1 => pick().prop_map(GiveBack),
        8 => select(&[1, 5, 40, 400, 90_000, 300_000]).prop_map(Wait),
        7 => prop::bool::weighted(0.2).prop_map(|is_behind| Gather { is_behind }),
        7 => fetched.prop_map(Prepare),
        2 => pick().prop_map(LookUp),
        3 => pick().prop_map(AskProvider),
        3 => select(&[None, Some(0), Some(7)]).prop_map(ProviderAnswers),
        12 => (pick(), decision, any::<bool>()).prop_map(|(action, decision, twice)| Decide { action, decision, twice }),
        2 => any::<bool>().prop_map(Pause),
        6 => change.prop_map(ChangeRules),
        2 => (guarantee(), 0..2_u8).prop_map(|(guarantee, place)| ChangeDestination(guarantee, place)),
        6 => (some(), select(&[1, 2, 200])).prop_map(|(events, page)| Replay { events, page }),
        3 => pick().prop_map(Accept),
        1 => pick().prop_map(Import),
        1 => (0..3_u8).prop_map(Erase),
        2 => select(&[30, 135]).prop_map(Prune),
        4 => Just(Backup),
        4 => (0..3_usize, prop::bool::weighted(0.2)).prop_map(|(lost_outcomes, is_blind)| Restore { lost_outcomes, is_blind }),
    ]
}
