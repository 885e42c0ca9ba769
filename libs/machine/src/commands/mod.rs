//! Everything that can happen to an action. Each module has the rules of one kind of command.

pub(crate) mod attempt;
pub(crate) mod decide;
pub(crate) mod erase;
pub(crate) mod import;
pub(crate) mod lookup;
pub(crate) mod plan;
pub(crate) mod prepare;
pub(crate) mod replay;
pub(crate) mod restore;
pub(crate) mod signal;
pub(crate) mod tie;

use std::sync::Arc;

use envelope::{EffectKey, LeaseId, ResourceKey};
use jiff::Timestamp;

use crate::{
    Choice, Erased, Forgotten, Gathered, Leased, Mark, Needs, Offer, Outcome, Preparation, Reading, Reception, Replay,
    Status, Text,
};

#[derive(Clone, Debug)]
pub enum Command {
    /// An event has come from the stream, and the rules have made these plans of it.
    Plan(Offer),
    /// The same for an event that a replay brings again.
    Replay(Offer, Arc<Replay>),

    /// The time of an action's gate has come, and the ledger has read the stream up to this time.
    Gather(EffectKey, Timestamp),
    /// The effect has made the input of an action that had this version, or has failed to.
    Prepare(EffectKey, u32, Preparation),

    /// A worker wants to attempt a pending action.
    Lease(EffectKey, LeaseId),
    /// The attempt is about to pass its point of no return.
    MarkSending(EffectKey, LeaseId),
    /// The attempt is still under way.
    Renew(EffectKey, LeaseId),
    /// The attempt has ended.
    Report(EffectKey, LeaseId, Outcome),
    /// The worker has not made the attempt, and will not.
    GiveBack(EffectKey, LeaseId),
    /// The lease has ended, and its worker has not been heard from.
    Expire(EffectKey),

    /// The effect is about to ask the destination whether an unknown action happened.
    LookUp(EffectKey),
    /// Whether the destination has the result, or why it could not be asked.
    Found(EffectKey, Result<bool, Text>),
    /// The effect is about to read the object of a tied action from its provider.
    AskProvider(EffectKey),
    ProviderRead(EffectKey, Reading),

    /// A person has decided what is to become of the action.
    Decide(EffectKey, Arc<Choice>),
    /// Another system has done the work that has this key.
    Import(EffectKey),
    /// The action is about a person who is being erased.
    Erase(EffectKey),
    /// So is the resource.
    EraseValues(ResourceKey),

    /// A ledger that may have been restored has read a mark from the stream.
    Recall {
        mark: Box<Mark>,
        is_last_reading: bool,
    },
    /// It has read them all, and this action is still unfinished.
    Doubt(EffectKey, Forgotten),
}

impl Command {
    pub fn add_needs(&self, needs: &mut Needs) {
        match self {
            Self::Plan(offer) => {
                needs.claims.push(offer.event_key());
                for plan in &offer.plans {
                    let keys = if plan.has_business_key { &mut needs.actions } else { &mut needs.unlikely_actions };
                    keys.push(plan.key);
                }
                offer.add_needs(needs);
            }
            Self::Replay(offer, replay) => {
                needs.receipts.push(offer.event_key());
                needs.actions.extend(offer.plans.iter().flat_map(|plan| [plan.key, plan.failure_key]));
                let id = || offer.event.event_id.as_str().into();
                needs.event_ids.extend(offer.plans.iter().map(|plan| (*plan.failure_key, id())));
                if !needs.replays.contains(&replay.id) {
                    needs.replays.push(replay.id);
                }
                offer.add_needs(needs);
            }
            Self::Recall { mark, is_last_reading } => mark.add_needs(*is_last_reading, needs),
            Self::Prepare(key, _, preparation) => {
                needs.actions.push(*key);
                if let Preparation::Planned { work: Ok(work), .. } = preparation {
                    needs.resources.extend(work.resource.as_ref().map(|(key, _)| *key));
                }
            }
            Self::EraseValues(key) => needs.resources.push(*key),
            _ => needs.actions.extend(self.action()),
        }
    }

    /// The action that the command is about, if it names one by its key.
    pub(crate) fn action(&self) -> Option<EffectKey> {
        match self {
            Self::Gather(key, _)
            | Self::Prepare(key, ..)
            | Self::Lease(key, _)
            | Self::MarkSending(key, _)
            | Self::Renew(key, _)
            | Self::Report(key, ..)
            | Self::GiveBack(key, _)
            | Self::Expire(key)
            | Self::LookUp(key)
            | Self::Found(key, _)
            | Self::AskProvider(key)
            | Self::ProviderRead(key, _)
            | Self::Decide(key, _)
            | Self::Import(key)
            | Self::Erase(key)
            | Self::Doubt(key, _) => Some(*key),
            Self::Plan(_) | Self::Replay(..) | Self::EraseValues(_) | Self::Recall { .. } => None,
        }
    }
}

/// What the sender of a command needs to know. What the command changed is in the slice.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Accepted,
    Planned(Reception),
    Gathered(Gathered),
    Leased(Leased),
    /// The action turned out to be too old, or not safe to attempt now, and its state says so.
    NotLeased,
    /// The lease had been lost, so the outcome is kept only as evidence.
    TooLate,
    /// The version of the resource before the provider is read.
    Asking(u64),
    /// The decision needs the action's event to be replayed. The action then has this version.
    NeedsReplay(u32),
    Erased(Erased),
    /// The ledger had forgotten the mark, and has nothing to apply it to.
    NotYet,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it has been handled before")]
    Repeat,
    #[error("there is no such action")]
    NoSuchAction,
    #[error("it is not due")]
    NotDue,
    #[error("the effect is paused")]
    Paused,
    #[error("PostgreSQL has restarted or been restored, and the effect has yet to compare its ledger with the stream")]
    Unverified,
    #[error("the lease is lost")]
    LeaseLost,
    #[error("it has changed since you looked at it, and is now {0}; look again before you decide")]
    Changed(Status),
    #[error("it has had a redo before, so another must give the action's `version`")]
    NeedsVersion,
    #[error("it is {0}; {1}")]
    Unsuitable(Status, &'static str),
}
