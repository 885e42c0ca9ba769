//! Breaking a tie by reading the object from the provider, and planning the event again with that.
//!
//! A read counts only if the resource is still as it was before the read began. So a reader that stalls cannot overwrite
//! one that read later: it finds the resource changed, and reads again.

use std::time::Duration;

use envelope::EffectKey;
use jiff::Timestamp;

use crate::{
    Action, Answer, Content, Offer, Plan, Policy, Reason, Refusal, Slice, Text, order::Tiebreak, state::State,
};

/// How long a reader has an action to itself.
const LEASE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum Reading {
    /// The action's event, with what the rules make of its object as it is now. `version` is from [`Answer::Asking`].
    Read {
        offer: Offer,
        version: u64,
    },
    Failed {
        detail: Text,
        may_pass: bool,
    },
}

pub(crate) fn ask(slice: &mut Slice, key: EffectKey, now: Timestamp) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    let is_due = matches!(action.state, State::Tied { read_at: Some(at), .. } if at <= now);
    let version = slice.resources[&action.origin.resource.filter(|_| is_due).ok_or(Refusal::NotDue)?].version;
    read_again(slice, key, Some(now + LEASE), None);
    Ok(Answer::Asking(version))
}

pub(crate) fn read(
    slice: &mut Slice,
    key: EffectKey,
    reading: Reading,
    policy: &Policy,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let action = slice.find(key)?;
    let (&State::Tied { due_at, doubt, .. }, Some(resource)) = (&action.state, action.origin.resource) else {
        return Err(Refusal::NotDue);
    };
    let (offer, version) = match reading {
        Reading::Read { offer, version } => (offer, version),
        Reading::Failed { detail, may_pass } => {
            let since = action.origin.created_at;
            let goes_on = may_pass && now < since + policy.retry_for;
            read_again(slice, key, goes_on.then(|| policy.next_question(since, now)), Some(detail));
            return Ok(Answer::Accepted);
        }
    };
    if version != slice.resources[&resource].version {
        read_again(slice, key, Some(now), None);
        return Ok(Answer::Accepted);
    }
    let plan = offer.plans.into_iter().find(|plan| is_for(plan, action));
    let Some((revision, Ok(work))) = plan.map(|plan| (plan.rule.revision, plan.work)) else {
        read_again(slice, key, None, Some("the rule makes no such action of the object as it is now".into()));
        return Ok(Answer::Accepted);
    };

    let action = slice.edit(key);
    action.origin.rule.revision = revision;
    if let Some(task) = &mut action.task {
        task.position = work.resource.map(|(_, position)| position);
    }
    slice.changes.contents.insert(key, Content { input: Some(work.input), event: offer.event });
    slice.break_tie(key, Tiebreak::Read);
    slice.enter(key, State::pending(due_at, None, doubt));
    Ok(Answer::Accepted)
}

/// The plan has another key if the rule's version was raised while the action waited.
fn is_for(plan: &Plan, action: &Action) -> bool {
    let resource = plan.work.as_ref().ok().and_then(|work| Some(work.resource.as_ref()?.0));
    // Format 1 did not store items.
    let is_same_item = plan.item == action.origin.item || action.origin.item.is_empty();
    let is_successor = plan.rule.name == action.origin.rule.name && is_same_item;
    resource == action.origin.resource && (plan.key == action.key() || is_successor)
}

fn read_again(slice: &mut Slice, key: EffectKey, at: Option<Timestamp>, failure: Option<Text>) {
    let mut state = slice.actions[&key].state.clone();
    if let State::Tied { reason, read_at, .. } = &mut state {
        *read_at = at;
        if let Some(detail) = failure {
            *reason = Reason::ProviderNotRead { tie: Box::new(reason.root().clone()), detail };
        }
    }
    slice.enter(key, state);
}
