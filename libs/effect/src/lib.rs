//! The SDK for effects. The built-in ones use nothing else.
//!
//! The quickest way to write one is a [`Handler`], which has one method. For more control, an effect says how an event
//! becomes actions ([`Effect::plan`]) and how an action is carried out: in the ledger's own database ([`Transactional`])
//! or anywhere else ([`Remote`]). Claims, order, leases, retries and pauses are the runtime's business.

mod attempt;
mod definition;
mod fact;
mod handler;
pub mod http;
mod import;
mod plan;
mod planner;
pub mod program;
mod rule;
mod runtime;
mod settings;
pub mod workflow;

use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

pub use attempt::Attempt;
pub use config::{self, Section};
pub use definition::{Definition, Setup};
pub use envelope::{EffectKey, EventKey, Key, KeyBuilder, Lineage, ResourceKey};
pub use fact::Fact;
pub use handler::Handler;
pub use import::Import;
pub use ledger::{
    Ledger, Schema, Time, Transaction, clean, clean_json, column,
    effect::requests::{Counts, Erasure, ImportRow},
};
pub use machine::{Done, Guarantee, Outcome};
pub use plan::{Action, Event, PlanError};
pub use rule::Rule;
pub use rules::{self, Escape, Expression, Template};
pub use runtime::outcome_of_sql_error;
pub use telemetry::{self, Process};
pub use {anyhow, jiff, json, providers, schemars, serde, serde_json, sqlx};

pub trait Effect: Sized + Send + Sync + 'static {
    /// The effect's own keys in one rule.
    type Rule: Send + Sync + 'static;
    /// All that an attempt needs. It waits in the ledger, perhaps across an upgrade, so only add optional fields.
    type Input: Serialize + DeserializeOwned + Send + Sync + 'static;

    /// Whether a rule must say what its action happens once per, because the event ID is rarely the right answer.
    const NEEDS_ONCE_PER: bool = false;
    /// The default for `max_age`: actions of older events are held for a person.
    const MAX_AGE: Option<Duration> = None;

    /// Whether [`Effect::plan`] names resources itself. The process then needs its sources' `api.key`, for ties.
    const ORDERS: bool = false;

    /// Whether attempts give [`Attempt::result`] their destination's answer, so that rules may have `result.*`.
    const GIVES_ANSWERS: bool = false;

    /// Reads the effect's own keys. Give `None` only after `setup.section` has recorded a fault.
    fn configure(setup: &Setup) -> Option<Self>;

    fn rule(section: &Section) -> Option<Self::Rule>;

    /// Rules that the effect has without the user writing them.
    fn built_in_rules(_setup: &Setup) -> Vec<Rule<Self::Rule>> {
        Vec::new()
    }

    /// Turns an event that a rule matched into actions. It must do no I/O and read no clock: it also runs offline,
    /// and for duplicates. It has no `self`, so that whatever decides a plan is in the rule, whose hash is recorded.
    fn plan(rule: &Self::Rule, event: &Event) -> Result<Vec<Action<Self::Input>>, PlanError>;

    /// Takes out of an input whatever only describes its event. Two actions of a resource ask for the same state if what is
    /// left of their inputs is equal. Nothing means the whole input.
    fn state(_input: &Self::Input) -> Option<Self::Input> {
        None
    }
}

/// An effect in the ledger's database. Its writes commit together with their record, so they happen exactly once.
pub trait Transactional: Effect {
    /// The effect's own tables, made in its ledger's schema.
    const SCHEMA: Option<Schema> = None;

    /// The types of the facts that [`Transactional::announce`] gives. Every effect has `RULE.done` and `RULE.dead` besides.
    const FACTS: &[&str] = &[];

    /// Runs at the end of each `migrate`.
    fn migrate(&self, _tx: &mut Transaction) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }

    /// Gives one outcome for each attempt, in order. Unless all are done, the writes are rolled back and each
    /// attempt is made alone, so there is no need to isolate failures here. A call that takes ten seconds is dropped,
    /// and counts as a failure.
    fn apply(
        &self,
        tx: &mut Transaction,
        attempts: &[Attempt<Self::Input>],
    ) -> impl Future<Output = Result<Vec<Outcome>, sqlx::Error>> + Send;

    /// The same for a batch in which some are likely to fail. It must itself undo each attempt that is not done, and keep the
    /// others. Without it, or after an error, such a batch takes three round trips for each attempt.
    fn apply_apart(
        &self,
        _tx: &mut Transaction,
        _attempts: &[Attempt<Self::Input>],
    ) -> impl Future<Output = Result<Option<Vec<Outcome>>, sqlx::Error>> + Send {
        async { Ok(None) }
    }

    /// Removes what the effect's own tables have about a person, and says how many rows of each kind that was. A dry run
    /// is rolled back. If it fails it is tried again, so it must do no harm the second time.
    fn erase(&self, _tx: &mut Transaction, _erasure: &Erasure) -> impl Future<Output = anyhow::Result<Counts>> + Send {
        async { Ok(Counts::new()) }
    }

    /// Loads the rows of a `hooklatch import` that names no rule, and gives how many were new.
    fn import(&self, _tx: &mut Transaction, _import: &Import) -> impl Future<Output = anyhow::Result<u64>> + Send {
        async { anyhow::bail!(import::REFUSAL) }
    }

    /// Gives facts of the effect's own, which commit with the transaction, and says whether it has more. While a rule follows
    /// one of its [types](Transactional::FACTS), one process at a time calls it after each batch, and every second.
    fn announce(&self, _tx: &mut Transaction) -> impl Future<Output = Result<(Vec<Fact>, bool), sqlx::Error>> + Send {
        async { Ok((Vec::new(), false)) }
    }

    /// After a restore, it gets the facts that it had announced since the backup, in any order, so that it does not announce
    /// them again.
    fn recall(&self, _tx: &mut Transaction, _facts: &[Fact]) -> impl Future<Output = Result<(), sqlx::Error>> + Send {
        async { Ok(()) }
    }

    /// Starts an API of the effect's own, if it has one, and gives its address.
    fn serve(&self, _ledger: &Ledger, _process: &mut Process) -> anyhow::Result<Option<std::net::SocketAddr>> {
        Ok(None)
    }
}

/// An effect at any other destination.
pub trait Remote: Effect {
    /// What attempts share: resolved secrets, an HTTP client.
    type Client: Send + Sync + 'static;

    /// The default for `timeout`, which bounds one attempt.
    const TIMEOUT: Duration = Duration::from_secs(30);
    /// The default for `rate`, as the time between two calls.
    const INTERVAL: Option<Duration> = None;
    /// The most attempts that [`Remote::apply_batch`] takes at once.
    const BATCH: usize = 1;
    /// The effect's keys that say which destination it is. After one has changed, an attempt in doubt is not made again, as
    /// the new destination does not know its idempotency key. By default they are all that [`Effect::configure`] reads.
    const DESTINATION_KEYS: Option<&[&str]> = None;

    fn guarantee(&self) -> Guarantee;

    /// Runs once, when the service starts. It should not need the destination to be up.
    fn client(&self) -> anyhow::Result<Self::Client>;

    fn apply(client: &Self::Client, attempt: &Attempt<Self::Input>) -> impl Future<Output = Outcome> + Send;

    /// For a destination with batched calls. Gives one outcome for each attempt, in order.
    fn apply_batch(
        client: &Self::Client,
        attempts: &[Attempt<Self::Input>],
    ) -> impl Future<Output = Vec<Outcome>> + Send {
        futures_util::future::join_all(attempts.iter().map(|attempt| Self::apply(client, attempt)))
    }

    /// Removes a person at the destination, and says how many things of each kind that was. It is not called for a dry run.
    /// If it fails it is tried again, so it must do no harm the second time.
    fn erase(_client: &Self::Client, _erasure: &Erasure) -> impl Future<Output = anyhow::Result<Counts>> + Send {
        async { Ok(Counts::new()) }
    }
}
