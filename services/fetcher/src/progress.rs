//! Where a fetch goes next, and when. Nothing here does I/O.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::Timestamp;
use ledger::{
    Time,
    inbox::fetches::{Fetch, Purpose, State},
};
use provider_api::Failure;

/// A schedule leaves the newest events to their own deliveries.
const HEAD_START: Duration = Duration::from_secs(60);

/// Each round looks this far back into the last, as providers list some events late.
const OVERLAP: Duration = Duration::from_secs(600);

pub(crate) struct Plan {
    pub lanes: Vec<String>,
    pub every: Option<Duration>,
    pub pace: Duration,
    pub is_log: bool,
}

impl Plan {
    pub fn begin(&self, fetch: &mut Fetch, now: Timestamp) {
        if fetch.until.is_none() && !self.is_log {
            fetch.until = Some(Time((now - HEAD_START).max(fetch.since.0)));
        }
        // A lane that is no longer configured cannot say where the others stand.
        if fetch.lane.as_ref().is_none_or(|lane| !self.lanes.contains(lane)) {
            (fetch.lane, fetch.cursor) = (self.lanes.first().cloned(), None);
        }
    }

    pub fn advance(&self, fetch: &mut Fetch, next: Option<String>, now: Timestamp) {
        (fetch.failures, fetch.error, fetch.due_at) = (0, None, Time(now + self.pace));
        let next_lane = self.lanes.iter().skip_while(|lane| Some(*lane) != fetch.lane.as_ref()).nth(1);
        match (next, next_lane, self.every.filter(|_| fetch.purpose == Purpose::Schedule)) {
            (Some(cursor), ..) => fetch.cursor = Some(cursor),
            (_, Some(lane), _) => (fetch.lane, fetch.cursor) = (Some(lane.clone()), None),
            (.., None) => fetch.state = State::Done,
            (.., Some(every)) => {
                (fetch.rounds, fetch.due_at) = (fetch.rounds + 1, Time(now + every));
                if let Some(until) = fetch.until.take() {
                    (fetch.since, fetch.lane) = (Time(until.0 - OVERLAP).max(fetch.created_at), None);
                }
            }
        }
    }

    /// Only a listing gives up, as someone waits for it. For the others, a wrong key can be replaced.
    pub fn fail(&self, fetch: &mut Fetch, failure: Failure, now: Timestamp) {
        let mut delays = ExponentialBuilder::new().with_max_delay(Duration::from_secs(900)).with_max_times(12).build();
        let delay = delays.nth(fetch.failures.min(11) as usize).unwrap_or_default();
        fetch.due_at = Time(now + failure.wait.unwrap_or_default().max(delay).max(self.pace));
        (fetch.failures, fetch.error) = (fetch.failures + 1, Some(failure.reason));
        if fetch.purpose == Purpose::Listing && fetch.failures >= 5 {
            fetch.state = State::Cancelled;
        }
        // An API's cursors can expire, and reading a lane again repeats nothing.
        if fetch.failures % 10 == 0 {
            fetch.cursor = None;
        }
    }
}
