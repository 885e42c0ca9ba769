use jiff::Timestamp;
use json::Json;
pub(crate) use rules::parse_time;

use crate::Refusal;

pub(crate) fn event_time(value: Json) -> Option<Timestamp> {
    parse_time(&value.as_id()?)
}

/// A signature's time, in Unix seconds.
pub(crate) fn signed_seconds(text: &str) -> Result<Timestamp, Refusal> {
    let time = text.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok());
    time.ok_or(Refusal::Malformed("its timestamp is not in Unix seconds"))
}

pub(crate) fn signed_milliseconds(text: &str) -> Result<Timestamp, Refusal> {
    let time = text.parse().ok().and_then(|milliseconds| Timestamp::from_millisecond(milliseconds).ok());
    time.ok_or(Refusal::Malformed("its timestamp is not in Unix milliseconds"))
}
