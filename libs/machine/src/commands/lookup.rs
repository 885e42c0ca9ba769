//! Asking the destination about an unknown action. Finding the result means done. Finding nothing proves nothing, as an
//! index may lag, so the action stays unknown.

use envelope::EffectKey;
use jiff::Timestamp;

use crate::{Answer, Policy, Reason, Refusal, Slice, Status, Text, state::State};

/// Asking twice does no harm, so the time of the next lookup serves as a lease.
pub(crate) fn begin(slice: &mut Slice, key: EffectKey, policy: &Policy, now: Timestamp) -> Result<Answer, Refusal> {
    let mut state = slice.find(key)?.state.clone();
    match &mut state {
        State::Unknown { lookups_since, look_up_at, .. } if look_up_at.is_some_and(|at| at <= now) => {
            let since = *lookups_since.get_or_insert(now);
            *look_up_at = (now < since + policy.lookup_for).then(|| policy.next_question(since, now));
        }
        _ => return Err(Refusal::NotDue),
    }
    slice.enter(key, state);
    Ok(Answer::Accepted)
}

pub(crate) fn end(
    slice: &mut Slice,
    key: EffectKey,
    found: Result<bool, Text>,
    now: Timestamp,
) -> Result<Answer, Refusal> {
    let mut state = slice.find(key)?.state.clone();
    let State::Unknown { reason, .. } = &mut state else { return Err(Refusal::NotDue) };
    if found == Ok(true) {
        slice.finish(key, Status::Done, Reason::Found, now);
    } else {
        let detail = found.err().unwrap_or_else(|| "not found, which proves nothing".into());
        *reason = Reason::NotFound { doubt: Box::new(reason.root().clone()), detail };
        slice.enter(key, state);
    }
    Ok(Answer::Accepted)
}
