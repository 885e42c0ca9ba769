use jiff::Timestamp;
use json::Json;

use crate::Refusal;

/// An event's time: RFC 3339, or Unix seconds.
pub(crate) fn event_time(value: Json) -> Option<Timestamp> {
    let text = value.as_id()?;
    text.parse().ok().or_else(|| Timestamp::from_second(text.parse().ok()?).ok())
}

/// A signature's time, in Unix seconds.
pub(crate) fn signed_seconds(text: &str) -> Result<Timestamp, Refusal> {
    let time = text.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok());
    time.ok_or(Refusal::Malformed("its timestamp is not in Unix seconds"))
}
