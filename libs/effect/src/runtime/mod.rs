//! Runs one effect. Each of its tasks only builds commands for the machine, and does the I/O that the answers call for.
//!
//! The claimer turns batches from the stream into actions, and a worker attempts those that are left waiting. Side tasks
//! prepare actions that have waited, relay facts, look up unknown outcomes, ask providers about ties, and carry out erasures and imports.

mod breaker;
mod claimer;
pub(crate) mod lookup;
mod preparer;
mod reading;
mod recall;
mod relay;
mod remote;
mod requests;
mod suspects;
mod ties;
mod transactional;
mod turns;
mod worker;

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use envelope::{EffectKey, KeyBuilder, Lineage};
use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use ledger::{
    Error, Ledger, Transaction,
    effect::{Answers, Trace, Turn, queue},
};
use machine::{Action, Answer, Command, Policy, Slice, Status};
use provider_api::Api;
use providers::Source;
use stream::{Publisher, Stream};
use telemetry::{
    Process,
    trace::{self, Traced},
};
use tokio::sync::Notify;
use tracing::Span;

use crate::{
    Definition,
    attempt::{Lease, Raw},
    planner::Plan,
    settings::Calls,
};

pub use self::transactional::outcome_of_sql_error;

/// The longest that a worker sleeps. Work that its own process claims wakes it at once; this finds the rest.
const POLL: Duration = Duration::from_secs(1);

/// The same for a side task that the rules give nothing to do. Earlier rules may have left it some work.
const RARE_POLL: Duration = Duration::from_secs(10);

/// The least that it sleeps while work is due that it cannot take, because another process has it.
const BUSY_POLL: Duration = Duration::from_millis(50);

pub(crate) enum Destination {
    Transactional(Arc<dyn transactional::Apply>),
    Remote(Arc<dyn remote::Connect>, Box<Calls>),
}

/// What the tasks of one effect share.
pub(crate) struct Runtime {
    name: String,
    ledger: Ledger,
    policy: Policy,
    marks: Arc<consumer::Marks>,
    suspects: suspects::Suspects,
    /// Wakes the worker.
    wake: Notify,
    /// One for the actions that do not fetch, and one for those that do.
    wake_preparer: [Notify; 2],
    wake_relay: Notify,
    planner: Arc<dyn Plan>,
    /// The name in keys of the source that its facts come from.
    facts_source: String,
    /// The types of its own facts that a rule follows.
    announced: Vec<&'static str>,
}

/// What a task got when it asked for actions that are due.
enum Taken<'a> {
    Nothing {
        wait: Duration,
    },
    /// The turn has an answer for each key.
    Some(Box<Turn<'a>>, Vec<EffectKey>),
}

pub(crate) fn start(
    definition: &Definition,
    stream: Arc<dyn Stream>,
    process: &mut Process,
) -> anyhow::Result<Option<SocketAddr>> {
    let (consumer, mut policy) = (definition.consumer()?, definition.policy.clone());
    if let Destination::Remote(_, calls) = &definition.destination {
        policy.terms.destination = KeyBuilder::new("destination").part(calls.destination.resolve().expose()).finish();
    }
    let (name, ledger) = (definition.name.name.clone(), consumer.ledger.clone());
    let marks = consumer.marks(&stream);
    let suspects = suspects::Suspects::new(&ledger);
    let runtime = Arc::new(Runtime {
        name,
        ledger,
        policy,
        marks: marks.clone(),
        suspects,
        wake: Notify::new(),
        wake_preparer: Default::default(),
        wake_relay: Notify::new(),
        planner: definition.planner.clone(),
        facts_source: Source::facts_of(&definition.name.key),
        announced: definition.announced.clone(),
    });

    let apis = open_apis(&definition.readable)?;
    let rules_hash = definition.rules_hash;
    if !apis.is_empty() {
        let reader = ties::Reader { apis, rules_hash };
        repeat(process, &runtime, reader, |reader, runtime| reader.step(runtime).boxed());
    }

    let (condition, shutdown) =
        (process.health.condition(format!("{} worker", consumer.name), false), process.shutdown.clone());
    let (hooks, api) = match &definition.destination {
        Destination::Transactional(effect) => {
            let api = effect.serve(&runtime.ledger, process)?;
            process.spawn(transactional::work(runtime.clone(), effect.clone(), condition, shutdown));
            (requests::Hooks::Transactional(effect.clone()), api)
        }
        Destination::Remote(effect, calls) => {
            if let Some(lookup) = &calls.lookup {
                repeat(process, &runtime, lookup::Lookup::new(lookup)?, |lookup, runtime| lookup.step(runtime).boxed());
            }
            let client = effect.connect()?;
            process.spawn(
                worker::Worker::new(runtime.clone(), client.clone(), (**calls).clone()).run(condition, shutdown),
            );
            (requests::Hooks::Remote(client), None)
        }
    };
    let in_claim = if let requests::Hooks::Transactional(effect) = &hooks { Some(effect.clone()) } else { None };
    start_workflows(definition, &runtime, (&stream, in_claim.clone()), process)?;
    let key = definition.name.key.clone();
    let requests = requests::Requests { hooks, effect: key.clone(), sources: definition.sources.clone() };
    repeat(process, &runtime, requests, |requests, runtime| requests.step(runtime).boxed());

    let retention = definition.retention;
    let claimer = claimer::Claimer {
        runtime,
        key,
        retention,
        rules_hash,
        in_claim,
        is_careful: false.into(),
        expects_failures: 0.into(),
        next_count: std::time::Instant::now().into(),
    };
    // An API must keep its traffic while the broker is down, or while the rules are being changed.
    consumer.start(claimer, (stream, marks), api.is_none(), process);
    Ok(api)
}

fn start_workflows(
    definition: &Definition,
    runtime: &Arc<Runtime>,
    (stream, effect): (&Arc<dyn Stream>, Option<Arc<dyn transactional::Apply>>),
    process: &mut Process,
) -> anyhow::Result<()> {
    let (consumer, poll) = (consumer::effect_name(&definition.name), |is_used| if is_used { POLL } else { RARE_POLL });
    let relay = relay::Relay {
        runtime: runtime.clone(),
        publisher: Publisher::new(stream.clone()),
        announcer: effect.filter(|_| !definition.announced.is_empty()),
        poll: poll(definition.followers.values().any(|lines| !lines.is_empty())),
    };
    let condition = process.health.condition(format!("{consumer} facts"), false);
    process.spawn(relay.run(condition, process.shutdown.clone()));
    let preparer = Arc::new(preparer::Preparer {
        runtime: runtime.clone(),
        apis: open_apis(&definition.fetched)?,
        stream: stream.clone(),
        consumer,
        rules_hash: definition.rules_hash,
        poll: poll(definition.has_gates),
        reading: Default::default(),
    });
    for fetches in [false, true] {
        process.spawn(preparer.clone().run(fetches, process.shutdown.clone()));
    }
    Ok(())
}

/// By the source's name in keys.
fn open_apis(sources: &[Arc<Source>]) -> Result<HashMap<String, Api>, config::Fault> {
    let open = |source: &Arc<Source>| Ok(Api::of(source)?.map(|api| (source.scope.source.clone(), api)));
    sources.iter().map(open).filter_map(Result::transpose).collect()
}

/// Runs a side task, whose step gives how long to wait. The worker's condition already reports a database that is down.
fn repeat<T: Send + Sync + 'static>(
    process: &mut Process,
    runtime: &Arc<Runtime>,
    task: T,
    step: for<'a> fn(&'a T, &'a Runtime) -> BoxFuture<'a, Result<Duration, Error>>,
) {
    let (runtime, shutdown) = (runtime.clone(), process.shutdown.clone());
    process.spawn(async move {
        let repeat = async {
            loop {
                tokio::time::sleep(consumer::in_time(step(&task, &runtime)).await.unwrap_or(POLL)).await;
            }
        };
        shutdown.run_until_cancelled(repeat).await;
    });
}

impl Runtime {
    /// Has the machine take the commands, in a transaction of their own.
    pub(crate) async fn transact(&self, commands: Vec<Command>) -> Result<Answers, Error> {
        ledger::retry_races(|| async {
            let tx = self.ledger.begin().await?;
            let (answers, slice) =
                ledger::transact(tx, commands.clone(), &self.policy, Timestamp::now()).await?.commit().await?;
            self.report(&slice).await;
            Ok(answers)
        })
        .await
    }

    /// Gives the machine a command for each of up to `limit` actions with this status that are due.
    async fn take(
        &self,
        status: Status,
        limit: usize,
        command: impl Fn(EffectKey) -> Command,
    ) -> Result<Taken<'_>, Error> {
        let mut tx = self.ledger.begin().await?;
        let keys = queue::due(&mut tx, status, limit, Timestamp::now()).await?;
        self.take_keys(tx, status, keys, command).await
    }

    /// The same for actions that `tx` has found due, and locked.
    async fn take_keys(
        &self,
        mut tx: Transaction,
        status: Status,
        keys: Vec<EffectKey>,
        command: impl Fn(EffectKey) -> Command,
    ) -> Result<Taken<'_>, Error> {
        if keys.is_empty() {
            let next = queue::next_due(&mut tx, status).await?;
            let wait = next.map(|due| due.duration_since(Timestamp::now()).try_into().unwrap_or_default());
            return Ok(Taken::Nothing { wait: wait.unwrap_or(POLL).clamp(BUSY_POLL, POLL) });
        }
        let turn =
            ledger::transact(tx, keys.iter().copied().map(command).collect(), &self.policy, Timestamp::now()).await?;
        Ok(if turn.answers.iter().all(Result::is_err) {
            Taken::Nothing { wait: POLL }
        } else {
            Taken::Some(Box::new(turn), keys)
        })
    }

    /// The attempts for those of `keys` that were leased. `answers` are the machine's, one for each key.
    async fn attempts(
        &self,
        turn: &mut Turn<'_>,
        keys: &[EffectKey],
        answers: Answers,
        lease: impl Fn(&Action) -> Option<Lease>,
    ) -> Result<Vec<Raw>, Error> {
        let leased = |(key, answer): (&EffectKey, _)| {
            if let Ok(Answer::Leased(leased)) = answer { Some((*key, leased)) } else { None }
        };
        let leased = Vec::from_iter(keys.iter().zip(answers).filter_map(leased));
        let keys = ledger::column(&leased, |(key, _)| *key);
        let mut inputs = turn.inputs(&keys).await?;
        let events = turn.events(if self.announced.is_empty() { &[] } else { &keys }).await?;
        let attempt = |(key, leased)| {
            let (action, input) = (turn.slice().action(key)?, inputs.remove(&key));
            let span = self.span(action, input.as_ref().and_then(|input| input.trace.as_ref()));
            Some(Raw {
                lineage: events.get(&key).map(|event| Lineage::of(event)),
                results: action.is_followed().then(|| self.planner.results(&action.origin().rule.name)).flatten(),
                ..Raw::of(action, leased, input.map(|input| input.json).unwrap_or_default(), lease(action), span)
            })
        };
        Ok(leased.into_iter().filter_map(attempt).collect())
    }

    /// The span of the action's next attempt, in its delivery's trace.
    fn span(&self, action: &Action, trace: Option<&Trace>) -> Span {
        let Some(Trace { traceparent, source, event_id, event_type }) = trace else { return Span::none() };
        let (name, attempt) = (&self.name, i64::from(action.tally().attempts) + 1);
        let span = telemetry::span!(
            format_args!("attempt {name}"),
            "client",
            effect = name,
            rule = action.origin().rule.name,
            attempt,
            source,
            event.id = event_id,
            "event.type" = event_type
        );
        span.child_of(traceparent)
    }

    /// Counts and logs what a committed transaction did, and wakes the tasks that it has left work for. A reason's text stays in
    /// the ledger, as it can quote a payload.
    async fn report(&self, slice: &Slice) {
        let (mut counts, mut troubled) = (HashMap::<_, u64>::new(), Vec::new());
        let latency = metrics::histogram!("hooklatch_action_seconds", "effect" => self.name.clone());
        for (action, result) in slice.changes().results().filter_map(|(key, result)| Some((slice.action(key)?, result)))
        {
            *counts.entry(result).or_default() += 1;
            match action.ending() {
                Some(ending) if ending.status == Status::Done => {
                    latency.record(ending.at.duration_since(action.origin().created_at).as_secs_f64());
                }
                _ => troubled.extend(action.status().needs_a_person().then_some(action)),
            }
        }
        for (result, count) in counts {
            metrics::counter!("hooklatch_action_results_total", "effect" => self.name.clone(), "result" => result)
                .increment(count);
        }
        for action in slice.changes().actions.iter().filter_map(|key| slice.action(*key)) {
            match (action.prepare_at(), action.status()) {
                (Some(_), _) => self.wake_preparer[usize::from(action.fetches())].notify_one(),
                (_, Status::Pending) => self.wake.notify_one(),
                _ => {}
            }
        }
        let may_announce = !self.announced.is_empty() && !slice.changes().moves.is_empty();
        if may_announce || !slice.changes().facts.is_empty() {
            self.wake_relay.notify_one();
        }
        if !slice.changes().marks.is_empty() {
            self.marks.wake();
        }

        let keys = ledger::column(&troubled, |action| action.key());
        let read = async { queue::traces(&mut self.ledger.begin().await?, &keys).await };
        let traces =
            if trace::is_on() && !keys.is_empty() { read.await.unwrap_or_default() } else { Default::default() };
        for action in troubled {
            tracing::warn!(
                trace_id = traces.get(&action.key()).and_then(|trace| trace::id(&trace.traceparent)),
                effect = self.name,
                rule = action.origin().rule.name,
                action = %action.key(),
                state = action.status().word(),
                reason_code = action.reason().map(machine::Reason::code),
                "an action needs a person"
            );
        }
    }
}
