//! Runs one effect: a claimer that turns batches into actions, and a worker that carries out those left waiting.

mod arbiter;
mod breaker;
mod claimer;
pub(crate) mod lookup;
mod remote;
mod replays;
mod transactional;

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use envelope::Key;
use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use ledger::{
    Guard, Ledger,
    effect::{Action, Heads, Lead, Standing, State, Trace},
};
use provider_api::Api;
use stream::Stream;
use telemetry::{
    Process, Shutdown,
    trace::{self, Traced},
};
use tokio::sync::Notify;
use tracing::Span;

use crate::{
    Definition,
    settings::{Calls, Retries},
};

/// The longest that a worker sleeps. Work that its own process claims wakes it at once; this finds the rest.
const POLL: Duration = Duration::from_secs(1);

/// The least that it sleeps while work is due that it cannot take, because another process has it.
const BUSY_POLL: Duration = Duration::from_millis(50);

const BEFORE_HISTORY: &str = "it arrived longer ago than `retention.history`, so it may have been acted on";

pub(crate) enum Destination {
    Transactional(Arc<dyn transactional::Apply>),
    Remote(Arc<dyn remote::Connect>, Box<Calls>),
}

/// What the claimer and the worker of one effect share.
struct Runtime {
    name: String,
    ledger: Ledger,
    retries: Retries,
    wake: Notify,
    /// Whether a tie, or an unknown outcome, gets a time at which somebody is asked about it.
    reads_ties: bool,
    looks_up: bool,
}

pub(crate) fn start(
    definition: &Definition,
    stream: Arc<dyn Stream>,
    process: &mut Process,
) -> anyhow::Result<Option<SocketAddr>> {
    let consumer = definition.consumer()?;
    let (name, ledger) = (definition.name.name.clone(), consumer.ledger.clone());
    let lookup = match &definition.destination {
        Destination::Remote(_, calls) => calls.lookup.as_ref().map(lookup::Lookup::new).transpose()?,
        Destination::Transactional(_) => None,
    };
    let mut apis = HashMap::new();
    for source in &definition.readable {
        apis.extend(Api::of(source)?.map(|api| (source.scope.source.clone(), api)));
    }
    let (reads_ties, looks_up) = (!apis.is_empty(), lookup.is_some());
    let runtime =
        Arc::new(Runtime { name, ledger, retries: definition.retries, wake: Notify::new(), reads_ties, looks_up });
    if let Some(lookup) = lookup {
        process.spawn(repeat(runtime.clone(), process.shutdown.clone(), lookup, |lookup, runtime| {
            lookup.step(runtime).boxed()
        }));
    }
    if reads_ties {
        let arbiter = arbiter::Arbiter { apis, planner: definition.planner.clone() };
        process.spawn(repeat(runtime.clone(), process.shutdown.clone(), arbiter, |arbiter, runtime| {
            arbiter.step(runtime).boxed()
        }));
    }
    let condition = process.health.condition(format!("{} worker", consumer.name), false);
    let shutdown = process.shutdown.clone();

    let (in_claim, api) = match &definition.destination {
        Destination::Transactional(effect) => {
            let api = effect.serve(&runtime.ledger, process)?;
            process.spawn(transactional::work(runtime.clone(), effect.clone(), condition, shutdown));
            (Some(effect.clone()), api)
        }
        Destination::Remote(effect, calls) => {
            process.spawn(
                remote::Worker::new(runtime.clone(), effect.connect()?, (**calls).clone()).run(condition, shutdown),
            );
            (None, None)
        }
    };
    // An API must keep its traffic while the broker is down, or while the rules are being changed.
    let claimer = claimer::Claimer {
        runtime,
        key: definition.name.key.clone(),
        retention: definition.retention,
        planner: definition.planner.clone(),
        in_claim,
    };
    consumer.start(claimer, stream, api.is_none(), process);
    Ok(api)
}

/// Runs a side task, whose step gives how long to wait. The worker's condition already reports a database that is down.
async fn repeat<T>(
    runtime: Arc<Runtime>,
    shutdown: Shutdown,
    task: T,
    step: for<'a> fn(&'a T, &'a Runtime) -> BoxFuture<'a, Result<Duration, ledger::Error>>,
) {
    let repeat = async {
        loop {
            tokio::time::sleep(consumer::in_time(step(&task, &runtime)).await.unwrap_or(POLL)).await;
        }
    };
    shutdown.run_until_cancelled(repeat).await;
}

impl Runtime {
    /// The span of the action's next attempt, in its delivery's trace.
    fn span(&self, action: &Action) -> Span {
        let Some(Trace { traceparent, source, event_id, event_type }) = &action.content.trace else {
            return Span::none();
        };
        let (name, attempt) = (&self.name, i64::from(action.attempts) + 1);
        let span = telemetry::span!(
            format_args!("attempt {name}"),
            "client",
            effect = name,
            rule = action.rule,
            attempt,
            source,
            event.id = event_id,
            "event.type" = event_type
        );
        span.child_of(traceparent)
    }

    /// Has an action that has just become unknown looked up, if the effect has a lookup.
    fn schedule_lookup(&self, action: &mut Action, now: Timestamp) {
        if self.looks_up && action.state == State::Unknown {
            (action.attempt_at, action.due_at) = (Some(now), Some(now));
        }
    }

    /// Gives what a pending action is to write, or stops it: it is stale, tied, or too late.
    fn judge(&self, action: &mut Action, heads: &HashMap<Key, Heads>, now: Timestamp) -> Option<Lead> {
        let order = action.resource.and_then(|resource| heads.get(&resource)).zip(action.content.claim.as_ref());
        let order = order.filter(|_| !Guard::Position.is_off());
        match order.map_or(Standing::Leads(Lead::default()), |(heads, claim)| heads.standing(action.key, claim)) {
            Standing::Stale(reason) => action.stop(State::Stale, Some(reason), now),
            Standing::Tied(reason) => {
                action.stop(State::Held, Some(reason), now);
                action.due_at = self.reads_ties.then_some(now);
            }
            Standing::Leads(lead) => {
                action.expire(self.retries.policy, now);
                self.schedule_lookup(action, now);
                return (action.state == State::Pending).then_some(lead);
            }
        }
        None
    }

    /// Counts and logs what a committed transaction did. Reasons stay in the ledger, as they can quote a payload.
    fn report<'a>(&self, actions: impl IntoIterator<Item = &'a Action>) {
        let mut counts = HashMap::<_, u64>::new();
        let latency = metrics::histogram!("hooklatch_action_seconds", "effect" => self.name.clone());
        for action in actions {
            let Some(result) = action.result() else { continue };
            *counts.entry(result).or_default() += 1;
            if let (State::Done, Some(finished_at)) = (action.state, action.finished_at) {
                latency.record(finished_at.duration_since(action.created_at).as_secs_f64());
            } else if action.state.needs_a_person() {
                let trace_id = action.content.trace.as_ref().and_then(|trace| trace::id(&trace.traceparent));
                tracing::warn!(trace_id, effect = self.name, rule = action.rule, action = %action.key, state = result, "an action needs a person");
            }
        }
        for (result, count) in counts {
            metrics::counter!("hooklatch_action_results_total", "effect" => self.name.clone(), "result" => result)
                .increment(count);
        }
    }
}

/// How long to sleep, given when the next action is due.
fn until(next_due: Option<Timestamp>) -> Duration {
    let wait = next_due.map(|due| due.duration_since(Timestamp::now()).try_into().unwrap_or_default());
    wait.unwrap_or(POLL).clamp(BUSY_POLL, POLL)
}
