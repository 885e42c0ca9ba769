//! An attempt: a worker takes a lease, calls the destination, and reports. Only the holder of the lease can report. If it
//! dies, the lease expires: as a retry if "sending" was never committed, and otherwise in doubt.

use std::{collections::BTreeMap, time::Duration};

use envelope::{EffectKey, LeaseId};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    Action, Answer, Done, Effect, Ending, Guarantee, Guard, Outcome, Policy, Reason, Refusal, Slice, Status, Terms,
    Text,
    order::Standing,
    policy::Doubt,
    resource::QuietPeriod,
    state::{Cancellation, Running, State},
};

pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(30 * 60);

/// An action whose attempt has outlived so many workers is taken to kill them, and is given up.
const MOST_LOST_LEASES: u32 = 8;

/// What a worker needs to know of the attempt that it may now make.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Leased {
    /// The parts of the resource to write.
    pub parts: Vec<String>,
    /// The newest value of every part that keeps one.
    pub kept: BTreeMap<String, Value>,
}

/// An attempt that has ended. A first one that succeeded has no record but its action.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub action: EffectKey,
    pub number: u32,
    pub lease: Option<LeaseId>,
    pub terms: Option<Terms>,
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
    pub outcome: &'static str,
    pub detail: Option<Text>,
    /// Whether another attempt is to follow.
    pub is_retried: bool,
}

impl Attempt {
    /// The record that a first success needs once its action is planned again.
    pub(super) fn first_success(action: &Action) -> Option<Self> {
        let ending = action.ending().filter(|ending| ending.status == Status::Done && !ending.in_doubt)?;
        let has_no_record = action.tally.attempts == 1 && matches!(ending.reason, None | Some(Reason::Note { .. }));
        Some(Self {
            action: action.key(),
            number: 1,
            lease: None,
            terms: None,
            started_at: action.tally.first_attempt_at.filter(|_| has_no_record)?,
            finished_at: ending.at,
            outcome: "done",
            detail: ending.effect.destination_id.clone(),
            is_retried: false,
        })
    }
}

pub(crate) fn lease(
    slice: &mut Slice,
    key: EffectKey,
    lease: LeaseId,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    let State::Pending(pending) = &action.state else { return Err(Refusal::NotDue) };
    if action.due_at().is_none_or(|at| at > now) {
        return Err(Refusal::NotDue);
    } else if slice.is_paused {
        return Err(Refusal::Paused);
    }
    let doubt = pending.doubt;
    if slice.spent.contains(&key) && !action.tally.has_redo {
        // Its key was imported just as its event was claimed.
        return super::import::import(slice, key, now).map(|_| Answer::NotLeased);
    }
    if super::signal::withdraw_if_cancelled(slice, key, now) {
        return Ok(Answer::NotLeased);
    }
    let action = &slice.actions[&key];
    let leased = match slice.contest(key).map(|contest| (contest.standing(action), contest)) {
        None => Leased::default(),
        Some((Standing::Leads(parts), contest)) => Leased { kept: contest.values(action, &parts), parts },
        Some(_) => return Err(Refusal::NotDue),
    };
    if let Some(state) = obstacle(slice, action, policy, now) {
        slice.enter(key, state);
        return Ok(Answer::NotLeased);
    }
    let running = Running {
        lease,
        started_at: now,
        lease_ends_at: now + policy.lease,
        terms: policy.terms,
        // Doubt costs a repeatable effect so little that it is not worth a second write to narrow it.
        is_sending: policy.terms.guarantee.is_repeatable(),
        parts: leased.parts.clone(),
        doubt,
        cancelled: None,
    };
    slice.enter(key, State::Running(running));
    Ok(Answer::Leased(leased))
}

/// The state that a due action has to take instead of running, if any.
fn obstacle(slice: &Slice, action: &Action, policy: &Policy, now: Timestamp) -> Option<State> {
    let doubt = action.state.doubt();
    if let Some(doubt) = doubt.filter(|doubt| !doubt.allows(&policy.terms, now)) {
        let gist = |terms: Terms| (terms.destination, terms.guarantee.word());
        let is_same = doubt.terms.is_none_or(|terms| gist(terms) == gist(policy.terms));
        return Some(State::unknown(
            if is_same { Reason::KeyForgotten } else { Reason::DestinationChanged },
            doubt,
            now,
        ));
    }
    if action.is_too_old(now) {
        return Some(State::TooOld);
    }
    if action.origin.event.subject.is_some_and(|subject| slice.being_erased.contains(&subject)) {
        return Some(State::pending(now + policy.retry_delay, Some(Reason::AwaitsErasure), doubt));
    }
    let quiet = slice.resources[&action.origin.resource?].quiet_period?;
    let has_to_wait = now < quiet.until && quiet.of.is_some_and(|key| key != action.attempt_key());
    has_to_wait.then(|| State::pending(quiet.until, Some(Reason::QuietPeriod), doubt))
}

fn held(slice: &Slice, key: EffectKey, lease: LeaseId) -> Result<Running, Refusal> {
    match &slice.find(key)?.state {
        State::Running(running) if running.lease == lease => Ok(running.clone()),
        _ => Err(Refusal::LeaseLost),
    }
}

pub(crate) fn mark_sending(slice: &mut Slice, key: EffectKey, lease: LeaseId) -> Result<Answer, Refusal> {
    match held(slice, key, lease) {
        Ok(running) => slice.enter(key, State::Running(Running { is_sending: !Guard::Sending.is_off(), ..running })),
        Err(_) if Guard::Fence.is_off() => {}
        Err(refusal) => return Err(refusal),
    }
    Ok(Answer::Accepted)
}

pub(crate) fn renew(
    slice: &mut Slice,
    key: EffectKey,
    lease: LeaseId,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let running = held(slice, key, lease)?;
    slice.enter(key, State::Running(Running { lease_ends_at: now + policy.lease, ..running }));
    Ok(Answer::Accepted)
}

pub(crate) fn give_back(slice: &mut Slice, key: EffectKey, lease: LeaseId, now: Timestamp) -> Result<Answer, Refusal> {
    let running = held(slice, key, lease)?;
    slice.enter(key, State::pending(now, None, running.doubt));
    cancel(slice, key, running.cancelled, now);
    Ok(Answer::Accepted)
}

pub(crate) fn expire(slice: &mut Slice, key: EffectKey, policy: &Policy, now: Timestamp) -> Result<Answer, Refusal> {
    let (lease, is_sending) = match &slice.find(key)?.state {
        State::Running(running) if running.lease_ends_at <= now => (running.lease, running.is_sending),
        _ => return Err(Refusal::NotDue),
    };
    slice.edit(key).task.iter_mut().for_each(|task| task.lost_leases += 1);
    report(slice, key, lease, Outcome::of_silence(is_sending, "the worker stopped"), policy, now)
}

pub(crate) fn report(
    slice: &mut Slice,
    key: EffectKey,
    lease: LeaseId,
    mut outcome: Outcome,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let Ok(running) = held(slice, key, lease) else {
        let detail = outcome.detail().filter(|_| slice.action(key).and_then(Action::reason) != Some(&Reason::Erased));
        let text = format!("{} {}", outcome.word(), detail.unwrap_or_default());
        slice.changes.late_reports.push((key, lease, text.trim_end().into()));
        return Ok(Answer::TooLate);
    };
    let result = if let Outcome::Done(done) = &mut outcome { done.result.take() } else { None };
    let state = match outcome {
        // It spends no attempt, and goes to the back of the queue, so that probes take different actions in turn.
        Outcome::Pause { reason, .. } | Outcome::PauseLane { reason, .. } => {
            State::pending(now, Some(Reason::DestinationPaused { detail: reason.into() }), running.doubt)
        }
        outcome => record_outcome(slice, key, &running, outcome, policy, now),
    };
    slice.enter(key, state);
    if let Some(fact) = slice.changes.facts.last_mut().filter(|fact| fact.action == key) {
        fact.result = result.map(|result| *result).unwrap_or_default();
    }
    cancel(slice, key, running.cancelled, now);
    Ok(Answer::Accepted)
}

/// Carries out an import or erasure that had to wait for the end of an attempt.
pub(super) fn cancel(slice: &mut Slice, key: EffectKey, cancellation: Option<Cancellation>, now: Timestamp) {
    match cancellation {
        Some(Cancellation::Imported) => super::import::end(slice, key, now),
        Some(Cancellation::Erased) => super::erase::end(slice, key, now),
        None => {}
    }
}

/// Counts the attempt, notes it on the resource, and gives the action's next state.
fn record_outcome(
    slice: &mut Slice,
    key: EffectKey,
    running: &Running,
    outcome: Outcome,
    policy: &Policy,
    now: Timestamp,
) -> State {
    let tally = &mut slice.edit(key).tally;
    tally.attempts += 1;
    let (number, first_at) = (tally.attempts, *tally.first_attempt_at.get_or_insert(running.started_at));
    let (word, detail) = (outcome.word(), outcome.detail().map(Text::from));

    let quiet_period = update_resource(slice, key, running, &outcome, policy, now);
    let since = running.doubt.map_or(running.started_at, |doubt| doubt.since);
    let this_doubt = Doubt { since, terms: Some(running.terms) };
    let is_fatal = slice.actions[&key].task.as_ref().is_some_and(|task| task.lost_leases >= MOST_LOST_LEASES);
    let is_out_of_time = now >= first_at + policy.retry_for || is_fatal;
    let backoff = || policy.delay(number - 1, LONGEST_BACKOFF, key.as_u64_pair().0 ^ u64::from(number));
    // Doubt is sticky: "dead" would tell a person that nothing happened.
    let give_up = |reason, doubt: Option<Doubt>| match doubt {
        Some(doubt) => State::unknown(Reason::FailedInDoubt { then: Box::new(reason) }, doubt, now),
        None => State::Dead(reason),
    };
    let retry = |detail: String, after: Option<Duration>, doubt| match is_out_of_time {
        true => give_up(Reason::GaveUp { attempts: number, detail: detail.into() }, doubt),
        false => {
            let due_at = now + backoff().max(after.unwrap_or_default());
            State::pending(due_at, Some(Reason::AttemptFailed { detail: detail.into() }), doubt)
        }
    };
    let state = match outcome {
        Outcome::Done(done) => match quiet_period.filter(|quiet| running.started_at < quiet.until) {
            // It has had its effect, so it must not end as dead or be withdrawn, whatever comes of the second write.
            Some(quiet) if running.terms.guarantee == Guarantee::UPSERT => {
                State::pending(quiet.until, Some(Reason::WriteAgain), Some(this_doubt))
            }
            _ => success(done, now),
        },
        Outcome::Rejected(detail) => give_up(Reason::Rejected { detail: detail.into() }, running.doubt),
        Outcome::Retry { reason, after } | Outcome::Pause { reason, after } | Outcome::PauseLane { reason, after } => {
            retry(reason, after, running.doubt)
        }
        Outcome::Unknown(detail) | Outcome::Inconclusive(detail) => match this_doubt.allows(&policy.terms, now) {
            true => retry(detail, None, Some(this_doubt)),
            false => State::unknown(Reason::Unconfirmed { detail: detail.into() }, this_doubt, now),
        },
    };

    if number > 1 || state.status() != Status::Done {
        slice.changes.attempts.push(Attempt {
            action: key,
            number,
            lease: Some(running.lease),
            terms: Some(running.terms),
            started_at: running.started_at,
            finished_at: now,
            outcome: word,
            detail: detail.filter(|_| running.cancelled != Some(Cancellation::Erased)),
            is_retried: state.status() == Status::Pending,
        });
    }
    state
}

fn success(Done { id, change, note, .. }: Done, now: Timestamp) -> State {
    let effect = Effect {
        destination_id: id.map(Text::from),
        change: change.map(|(before, after)| json!({ "before": before, "after": after }).to_string()),
    };
    let reason = note.map(|note| Reason::Note { detail: note.into() });
    State::Finished(Ending { status: Status::Done, at: now, reason, in_doubt: false, effect })
}

/// Gives the resource's quiet period as it is after this attempt.
fn update_resource(
    slice: &mut Slice,
    key: EffectKey,
    running: &Running,
    outcome: &Outcome,
    policy: &Policy,
    now: Timestamp,
) -> Option<QuietPeriod> {
    let action = &slice.actions[&key];
    let (resource, attempt_key, guarantee) = (action.origin.resource?, action.attempt_key(), running.terms.guarantee);
    let before = slice.resources[&resource].quiet_period;
    let position = action.position().cloned()?;
    if matches!(outcome, Outcome::Unknown(_) | Outcome::Inconclusive(_)) {
        slice.edit_resource(resource).doubt(&position, &running.parts);
    }
    let after = match outcome {
        Outcome::Unknown(_) => Some(QuietPeriod {
            until: before.map_or(Timestamp::MIN, |quiet| quiet.until).max(now + policy.settle_time),
            of: (guarantee != Guarantee::UPSERT).then_some(attempt_key),
        }),
        Outcome::Done(_) => {
            // A person may have marked a newer action as done meanwhile.
            let open = slice.contest(key).map(|contest| contest.open_parts(&slice.actions[&key])).unwrap_or_default();
            let is_applied = |part: &&String| position.is_terminal() || open.contains(part);
            slice.apply(key, &Vec::from_iter(running.parts.iter().filter(is_applied).cloned()));
            // A destination that deduplicates now knows the key, so a late copy does nothing.
            let is_known = |quiet: &QuietPeriod| quiet.of == Some(attempt_key) && running.doubt.is_some();
            before.filter(|quiet| !is_known(quiet) && running.started_at < quiet.until)
        }
        _ => return before,
    };
    slice.edit_resource(resource).quiet_period = after;
    after
}
