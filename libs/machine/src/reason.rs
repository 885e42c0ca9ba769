//! Why an action is in its state. Code acts on the variant; the text is only for people, and is never parsed.

use std::fmt;

use envelope::ReplayId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Text from outside, in a form that the ledger can always store: of limited length, and without a NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text(String);

impl<T: AsRef<str>> From<T> for Text {
    fn from(text: T) -> Self {
        let text = text.as_ref();
        Self(text[..text.floor_char_boundary(1000)].replace('\0', "\u{fffd}"))
    }
}

impl Text {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The codes are public: the API, the command line and the ledgers' views show them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumDiscriminants)]
#[serde(tag = "code", rename_all = "snake_case")]
#[strum_discriminants(
    name(Code),
    derive(strum::IntoStaticStr, strum::EnumString, strum::VariantNames),
    strum(serialize_all = "snake_case")
)]
pub enum Reason {
    // Why an event was not planned, or brought nothing new.
    #[strum(to_string = "it arrived longer ago than `retention.history`, so it may have been acted on")]
    BeforeHistory,
    #[strum(to_string = "it occurred before the effect began to read this source, at {start:.0}")]
    BeforeStart { start: Timestamp },
    #[strum(to_string = "this effect claimed another version of the event")]
    OtherVersion,
    #[strum(to_string = "the same action as the event {event}")]
    SameAction { event: Text },
    #[strum(to_string = "the same action as an earlier event, or an imported key")]
    KeySpent,
    #[strum(to_string = "kept for `wait_for` or `cancel_on` of the rule {rules}")]
    Signalled { rules: Text },

    // Why an action waits.
    #[strum(to_string = "waiting for {names}, until {until:.0}")]
    Awaiting { names: Text, until: Timestamp },
    #[strum(to_string = "delayed until {until:.0}")]
    Delayed { until: Timestamp },
    #[strum(to_string = "waiting for the effect to prepare it")]
    Preparing,
    #[strum(to_string = "{detail}")]
    FetchFailed { detail: Text },
    #[strum(to_string = "{detail}")]
    AttemptFailed { detail: Text },
    #[strum(to_string = "paused: {detail}")]
    DestinationPaused { detail: Text },
    #[strum(to_string = "waiting for the action of the event {event}, which is newer and not finished")]
    Outranked { event: Text },
    #[strum(to_string = "waiting for the running attempt of the event {event}, which has the same resource")]
    ResourceBusy { event: Text },
    #[strum(to_string = "waiting for `settle_time`, as an earlier attempt for its resource may still land")]
    QuietPeriod,
    #[strum(to_string = "written; it will be written again, as an earlier write that gave no answer may land late")]
    WriteAgain,
    #[strum(to_string = "waiting for the effect to finish erasing what this person did earlier")]
    AwaitsErasure,

    // Why an action is held.
    #[strum(to_string = "the event is older than `max_age`")]
    TooOld,
    #[strum(to_string = "{names} did not come in time; it goes on when that comes, or on `release` without it")]
    NeverCame { names: Text },
    #[strum(to_string = "the event {event} has the same position and another state")]
    Tie { event: Text },
    #[strum(
        to_string = "another rule has the same `resource` for this event; give each its own, such as ['search', event.object_id]"
    )]
    SharedResource,
    #[strum(
        to_string = "it undoes a terminal state, but a newer event was set aside before it came; the last applied is {event}"
    )]
    NewerSetAside { event: Text },
    #[strum(to_string = "its position is a number, but that of the event {event} is a time; was `position` changed?")]
    PositionChanged { event: Text },
    #[strum(to_string = "it won a tie with the provider's state, and has been planned again")]
    ReadAgain,
    #[strum(to_string = "{tie}; the provider was not read: {detail}")]
    ProviderNotRead { tie: Box<Reason>, detail: Text },

    // Why an action is dead.
    #[strum(to_string = "{detail}")]
    PlanningFailed { detail: Text },
    #[strum(to_string = "{detail}")]
    Rejected { detail: Text },
    #[strum(to_string = "gave up after {attempts} attempts: {detail}")]
    GaveUp { attempts: u32, detail: Text },

    // Why an action is unknown.
    #[strum(to_string = "{detail}")]
    Unconfirmed { detail: Text },
    #[strum(to_string = "an earlier attempt may have arrived; then: {then}")]
    FailedInDoubt { then: Box<Reason> },
    #[strum(to_string = "an attempt may have arrived, and the destination no longer remembers its key")]
    KeyForgotten,
    #[strum(to_string = "an attempt may have arrived, and the effect's destination or guarantee has changed since")]
    DestinationChanged,
    #[strum(to_string = "the ledger was restored, and has forgotten an attempt that may have been made")]
    Forgotten,
    #[strum(to_string = "{doubt} (lookup: {detail})")]
    NotFound { doubt: Box<Reason>, detail: Text },

    // Why an action is finished.
    #[strum(to_string = "{detail}")]
    Note { detail: Text },
    #[strum(to_string = "the outcome was unknown, and the lookup found the result")]
    Found,
    #[strum(to_string = "its key was imported, so another system has done it")]
    Imported,
    #[strum(to_string = "the event {event} is newer")]
    Superseded { event: Text },
    #[strum(to_string = "the event {event} brought a terminal state")]
    Terminated { event: Text },
    #[strum(to_string = "the event {event} brought the same state")]
    SameState { event: Text },
    #[strum(to_string = "the event {event} won the tie")]
    LostTie { event: Text },
    #[strum(to_string = "{actor}: {note}")]
    Decided { actor: Text, note: Text },
    #[strum(to_string = "withdrawn by the replay {replay}, which planned its event again without it")]
    Withdrawn { replay: ReplayId },
    #[strum(to_string = "its redo was cancelled by the replay {replay}, which planned its event again without it")]
    RedoCancelled { replay: ReplayId },
    #[strum(to_string = "cancelled by the event {event}")]
    Cancelled { event: Text },
    #[strum(to_string = "with what was awaited and fetched, its rule asks for nothing")]
    Unwanted,
    #[strum(to_string = "its subject was erased")]
    Erased,
    #[strum(to_string = "the ledger was restored, and has read this state back from the stream")]
    Restored,

    /// Format 1 stored only the text.
    #[strum(to_string = "{detail}")]
    Uncoded { detail: Text },
}

impl Code {
    pub fn all() -> &'static [&'static str] {
        <Self as strum::VariantNames>::VARIANTS
    }
}

impl Reason {
    pub fn code(&self) -> &'static str {
        Code::from(self).into()
    }

    /// The reason without the note about the last lookup or read of the provider, which the next one replaces.
    pub(crate) fn root(&self) -> &Self {
        match self {
            Self::NotFound { doubt: root, .. } | Self::ProviderNotRead { tie: root, .. } => root,
            root => root,
        }
    }

    /// Whether it has text from outside, which can quote an event.
    pub fn may_quote(&self) -> bool {
        use Code::*;
        matches!(
            self.into(),
            AttemptFailed
                | DestinationPaused
                | ProviderNotRead
                | PlanningFailed
                | Rejected
                | GaveUp
                | Unconfirmed
                | FailedInDoubt
                | NotFound
                | Note
                | Decided
                | Uncoded
        )
    }
}
