//! What a replay does about an action that it has planned again.

use std::collections::HashSet;

use envelope::Key;
use jiff::Timestamp;
use uuid::Uuid;

use super::{Action, State};
use crate::{Error, Time, Transaction, column, values::brief};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// There was no such action.
    Added,
    /// It was certainly not done, and gets the new plan.
    Replaced,
    /// It was done, and a person asked for it to be done again.
    Redone,
    /// It was certainly not done, and the rules no longer ask for it.
    Closed,
    /// It is planned, but cannot run: it is a dead letter, or too old.
    Blocked,
    Finished,
    InDoubt,
    /// It is running, or waits as another event's.
    Underway,
}

impl Verdict {
    /// `stored` is the action that has the planned one's key, and `is_spent` says that one had it long ago.
    pub fn of(planned: &Action, stored: Option<&Action>, is_spent: bool, is_redo: bool) -> Self {
        let Some(stored) = stored else { return if is_spent { Self::Finished } else { Self::Added } };
        match stored.state {
            _ if stored.is_withdrawn() => Self::Replaced,
            State::Done | State::Dismissed if is_redo => Self::Redone,
            state if state.is_finished() => Self::Finished,
            State::Running => Self::Underway,
            _ if stored.in_doubt => Self::InDoubt,
            _ if stored.event_key != planned.event_key => Self::Underway,
            _ => Self::Replaced,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Replaced => "replaced",
            Self::Redone => "redone",
            Self::Closed => "closed",
            Self::Blocked => "blocked",
            Self::Finished => "finished",
            Self::InDoubt => "in_doubt",
            Self::Underway => "underway",
        }
    }
}

/// Gives the events that this replay has not planned before. Each comes with why it is skipped, if it is.
pub async fn claim(
    tx: &mut Transaction,
    id: Uuid,
    is_preview: bool,
    events: &[(Key, Option<&str>)],
    now: Timestamp,
) -> Result<HashSet<Key>, Error> {
    let query = tx.query_scalar(
        "insert into {schema}.replay_receipts select event_key, $1, $2, $3, skipped from unnest($4, $5) as new (event_key, skipped)
         order by event_key on conflict do nothing returning event_key",
    );
    let query = query.bind(id).bind(Time(now)).bind(is_preview).bind(column(events, |(key, _)| *key));
    Ok(query.bind(column(events, |(_, skipped)| *skipped)).fetch_all(&mut **tx).await?.into_iter().collect())
}

/// The first event to bring an action speaks for it, so that a preview counts no action twice.
pub async fn record(tx: &mut Transaction, id: Uuid, verdicts: &[(Action, Verdict)]) -> Result<(), Error> {
    tx.query("insert into {schema}.replay_actions select $1, * from unnest($2, $3, $4, $5, $6) order by 2 on conflict do nothing")
        .bind(id)
        .bind(column(verdicts, |(action, _)| action.key))
        .bind(column(verdicts, |(action, _)| action.event_key))
        .bind(column(verdicts, |(action, _)| action.rule.as_str()))
        .bind(column(verdicts, |(_, verdict)| verdict.word()))
        .bind(column(verdicts, |(action, _)| action.reason.as_deref().map(brief)))
        .execute(&mut **tx)
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_certainly_not_done_is_replaced() {
        let verdict = |state, in_doubt, is_redo| {
            Verdict::of(&Action::default(), Some(&Action { state, in_doubt, ..Action::default() }), false, is_redo)
        };
        for state in [State::Pending, State::Held, State::Dead] {
            assert_eq!(
                (verdict(state, false, false), verdict(state, true, true)),
                (Verdict::Replaced, Verdict::InDoubt)
            );
        }
        assert_eq!(verdict(State::Unknown, true, false), Verdict::InDoubt);
        assert_eq!(verdict(State::Running, false, true), Verdict::Underway);
        assert_eq!(
            (verdict(State::Done, false, false), verdict(State::Done, false, true)),
            (Verdict::Finished, Verdict::Redone)
        );
        assert_eq!(Verdict::of(&Action::default(), None, true, true), Verdict::Finished);
    }
}
