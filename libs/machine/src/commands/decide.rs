//! What a person can decide about an action. Nothing but `redo` can make something happen twice.

use std::collections::BTreeMap;

use envelope::{DecisionId, EffectKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Action, Answer, Reason, Refusal, Slice, Status, Text, order::Tiebreak, state::State};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::EnumString,
    strum::VariantNames,
)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Decision {
    /// Try again now what was certainly not done.
    Retry,
    /// Let a held action go ahead.
    Release,
    /// It did happen.
    MarkDone,
    /// It is not wanted.
    Dismiss,
    /// Do it again, though it was or may have been done.
    Redo,
    /// Plan it again by the rules as they are now.
    Replan,
    /// Only record the owner and the note.
    Assign,
}

/// One person's decision, about one action or several.
#[derive(Clone, Debug)]
pub struct Choice {
    /// A request that is sent again has the same ID, and changes nothing more.
    pub id: DecisionId,
    pub decision: Decision,
    /// The version of each action that the person saw. An action that has changed since is refused.
    pub versions: BTreeMap<EffectKey, u32>,
    pub actor: Text,
    pub note: Text,
    /// Empty text takes the owner away.
    pub owner: Option<Text>,
}

impl Decision {
    /// Whether it needs the action's event to be planned again. A finished action has dropped its content.
    pub fn needs_replay(self, status: Status) -> bool {
        self == Self::Replan || (self == Self::Redo && status.is_finished())
    }
}

pub(crate) fn decide(slice: &mut Slice, key: EffectKey, choice: &Choice, now: Timestamp) -> Result<Answer, Refusal> {
    let (action, decision) = (slice.find(key)?, choice.decision);
    let (status, doubt) = (action.status(), action.state.doubt());
    if action.tally.last_decision == Some(choice.id) {
        return Err(Refusal::Repeat);
    }
    match choice.versions.get(&key) {
        _ if decision == Decision::Assign => {}
        Some(version) if *version != action.tally.version => return Err(Refusal::Changed(status)),
        // Without a version, a second redo cannot be told from the first one sent twice.
        None if decision == Decision::Redo && action.tally.has_redo => return Err(Refusal::NeedsVersion),
        _ => {}
    }
    if let Some(advice) = objection(decision, action) {
        return Err(Refusal::Unsuitable(status, advice));
    }

    let is_overdue = matches!(action.state, State::Overdue { .. });
    let action = slice.edit(key);
    if let Some(owner) = &choice.owner {
        action.tally.owner = Some(owner.clone()).filter(|owner| !owner.as_str().is_empty());
    }
    action.tally.last_decision = Some(choice.id);
    action.tally.version += u32::from(decision != Decision::Assign);
    action.tally.has_redo |= decision == Decision::Redo;
    if decision.needs_replay(status) {
        return Ok(Answer::NeedsReplay(action.tally.version));
    }
    let reason = || Reason::Decided { actor: choice.actor.clone(), note: choice.note.clone() };
    match decision {
        Decision::Assign | Decision::Replan => {}
        Decision::MarkDone => slice.finish(key, Status::Done, reason(), now),
        Decision::Dismiss => slice.finish(key, Status::Dismissed, reason(), now),
        Decision::Retry | Decision::Release | Decision::Redo => {
            // Its time for retries starts over, and its age no longer counts.
            action.tally.first_attempt_at = None;
            if let Some(task) = &mut action.task {
                (task.hold_after, task.lost_leases) = (None, 0);
            }
            if decision == Decision::Release {
                slice.break_tie(key, Tiebreak::Chosen);
            }
            if is_overdue {
                super::prepare::stop_waiting(slice, key, now);
            }
            // Only a deliberate repeat sets doubt aside.
            slice.enter(key, State::pending(now, None, doubt.filter(|_| decision != Decision::Redo)));
        }
    }
    Ok(Answer::Accepted)
}

/// What to do instead, if the decision does not suit the action's state.
fn objection(decision: Decision, action: &Action) -> Option<&'static str> {
    use {Decision::*, Status::*};
    Some(match (decision, action.status()) {
        (Assign, _) | (Redo, Unknown | Done | Dismissed) => return None,
        (_, Running) => "wait for its attempt to end",
        (Retry | Replan | Release, Unknown) => "it may have happened: find out, then use mark-done or redo",
        (Replan, _) if action.state.doubt().is_some() => "an attempt may have arrived, so it keeps its content",
        (Retry | Redo, _) if matches!(action.state, State::Unplanned(_)) => {
            "it was never planned: correct the rule, then use replan"
        }
        (Retry, Pending | Dead) | (Release, Held) | (Replan, Pending | Held | Dead) => return None,
        (MarkDone | Dismiss, status) if !status.is_finished() => return None,
        (_, Held) => "use release",
        (_, Pending | Dead) => "use retry",
        (_, Withdrawn) => "it was never done: replay its event to bring it back",
        _ => "it is finished",
    })
}
