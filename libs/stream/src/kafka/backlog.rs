use std::{collections::HashSet, sync::Mutex, time::Duration};

use jiff::Timestamp;
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::KafkaResult,
};

use super::{PATIENCE, client::Context, offsets};
use crate::{Backlog, Partition};

/// Looks at one group from outside.
pub(super) struct Observer(Mutex<Option<BaseConsumer<Context>>>);

impl Observer {
    pub fn new(consumer: BaseConsumer<Context>) -> Self {
        Self(Mutex::new(Some(consumer)))
    }

    /// Blocks.
    pub fn backlog(&self, topic: &str, topic_id: &str, partitions: &[Partition]) -> KafkaResult<Backlog> {
        let guard = self.0.lock().unwrap();
        let Some(consumer) = &*guard else { return Ok(Backlog::default()) };
        // Connection errors queue up until they are polled.
        while consumer.poll(Duration::ZERO).is_some() {}

        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions.len() as i32 - 1);
        let committed = consumer.committed_offsets(all, PATIENCE)?;

        let (mut backlog, mut behind) = (Backlog::default(), TopicPartitionList::new());
        for partition in partitions {
            let own = committed
                .find_partition(topic, partition.number)
                .filter(|offset| !offsets::is_foreign(offset, topic_id));
            let resumes = match own.map(|element| element.offset()) {
                Some(Offset::Offset(offset)) if (partition.first..=partition.next).contains(&offset) => offset,
                _ => partition.first,
            };
            if resumes < partition.next {
                backlog.messages += (partition.next - resumes) as u64;
                behind.add_partition_offset(topic, partition.number, Offset::Offset(resumes))?;
            }
        }
        if behind.count() > 0 {
            consumer.assign(&behind)?;
            backlog.oldest = oldest(consumer, behind.count());
            consumer.unassign()?;
        }
        Ok(backlog)
    }
}

/// Reads the first record of each assigned partition.
fn oldest(consumer: &BaseConsumer<Context>, partitions: usize) -> Option<Timestamp> {
    let (mut seen, mut oldest) = (HashSet::new(), None::<i64>);
    while seen.len() < partitions
        && let Some(Ok(record)) = consumer.poll(Duration::from_secs(1))
    {
        let mut done = TopicPartitionList::new();
        done.add_partition(record.topic(), record.partition());
        if seen.insert(record.partition()) {
            let _ = consumer.incremental_unassign(&done);
        }
        oldest = oldest.into_iter().chain(record.timestamp().to_millis()).min();
    }
    Timestamp::from_millisecond(oldest?).ok()
}

impl Drop for Observer {
    /// Closing a consumer blocks, for long if the broker is down.
    fn drop(&mut self) {
        let consumer = self.0.get_mut().ok().and_then(Option::take);
        std::thread::spawn(move || drop(consumer));
    }
}
