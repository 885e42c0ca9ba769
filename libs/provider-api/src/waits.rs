//! How long a server asks to be left alone.

use std::time::Duration;

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::header::{HeaderMap, RETRY_AFTER};

const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Providers renew their quotas at least hourly.
const MAX_FETCH_WAIT: Duration = Duration::from_secs(3600);

pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let date = || DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(now).try_into().ok();
    let wait = text.trim().parse().ok().map(Duration::from_secs).or_else(date)?;
    (!wait.is_zero()).then(|| wait.min(MAX_RETRY_AFTER))
}

/// Instead of `Retry-After`, GitHub gives the time at which its quota is renewed.
pub(crate) fn before_fetching(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let number = |name| headers.get(name)?.to_str().ok()?.trim().parse::<u64>().ok();
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let until_reset = reset.map(|reset| Duration::from_secs(reset.saturating_sub(now.as_second().unsigned_abs())));
    Some(retry_after(headers, now).or(until_reset)?.clamp(Duration::from_secs(1), MAX_FETCH_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_has_a_cap() {
        let seconds = |text: &str| {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            retry_after(&headers, "2026-12-31T10:00:00Z".parse().unwrap()).map(|wait| wait.as_secs())
        };
        assert_eq!(
            (seconds("7"), seconds("Thu, 31 Dec 2026 10:01:00 GMT"), seconds("99999999")),
            (Some(7), Some(60), Some(86_400))
        );
        assert_eq!((seconds("soon"), seconds("Thu, 31 Dec 2026 09:00:00 GMT")), (None, None));
    }
}
