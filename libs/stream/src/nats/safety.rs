//! The settings under which JetStream drops messages without telling anyone.

use async_nats::jetstream::{
    consumer::{self, AckPolicy},
    stream::{Config, DiscardPolicy, PersistenceMode, RetentionPolicy, StorageType},
};

use crate::Error;

const OLDEST_SERVER: [u32; 3] = [2, 10, 23];

pub(super) fn check_server(version: &str) -> Result<(), Error> {
    let numbers: Vec<u32> = version.split(['.', '-']).take(3).filter_map(|number| number.parse().ok()).collect();
    let too_old = numbers.as_slice() < OLDEST_SERVER.as_slice();
    refuse(&format!("NATS {version}"), &[(too_old, "a crash can lose a whole stream; upgrade to 2.10.23 or later")])
}

pub(super) fn check_stream(stream: &Config) -> Result<(), Error> {
    let has_size_limit = stream.max_bytes > 0 || stream.max_messages > 0;
    let drops_idle_consumers =
        stream.consumer_limits.as_ref().is_some_and(|limits| !limits.inactive_threshold.is_zero());
    refuse(
        &format!("the stream {}", stream.name),
        &[
            (stream.storage != StorageType::File, "it is kept in memory; make it again with file storage"),
            (
                stream.persist_mode == Some(PersistenceMode::Async),
                "it acknowledges before it writes; make it again without `persist_mode: async`",
            ),
            (
                stream.retention != RetentionPolicy::Limits,
                "it deletes what consumers have acknowledged; make it again with `retention: limits`",
            ),
            (
                has_size_limit && stream.discard != DiscardPolicy::New,
                "when full it deletes unread messages; set `discard: new`",
            ),
            (stream.max_messages_per_subject > 0, "it keeps only the last messages; remove `max_msgs_per_subject`"),
            (stream.no_ack, "it acknowledges nothing; turn `no_ack` off"),
            (drops_idle_consumers, "it deletes idle consumers; remove `inactive_threshold` from its consumer limits"),
        ],
    )
}

pub(super) fn check_consumer(name: &str, consumer: &consumer::Config) -> Result<(), Error> {
    let is_filtered = !consumer.filter_subject.is_empty() || !consumer.filter_subjects.is_empty();
    refuse(
        &format!("the consumer {name}"),
        &[
            (
                consumer.ack_policy != AckPolicy::Explicit,
                "it needs no acknowledgement of each message; delete it and migrate",
            ),
            (consumer.max_deliver > 0, "it gives up on a message; set `max_deliver` to -1"),
            (!consumer.inactive_threshold.is_zero(), "it is deleted when idle; remove `inactive_threshold`"),
            (is_filtered || consumer.headers_only, "it does not get every message whole; delete it and migrate"),
        ],
    )
}

fn refuse(what: &str, checks: &[(bool, &str)]) -> Result<(), Error> {
    let faults: Vec<_> = checks.iter().filter(|(found, _)| *found).map(|(_, fault)| *fault).collect();
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Error::Unfit(format!("{what} can lose events: {}", faults.join(". Also, "))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        for (version, fit) in
            [("2.9.10", false), ("2.10.22", false), ("2.10.23", true), ("2.14.0-RC.1", true), ("3.0.0", true)]
        {
            assert_eq!(check_server(version).is_ok(), fit, "{version}");
        }
    }
}
