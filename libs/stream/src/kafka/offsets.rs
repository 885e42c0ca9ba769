//! A group's offsets. Kafka files them under the topic's name, so one that is committed just after the topic was made
//! again would pass over the new topic's first records. Each therefore carries the ID of the topic that it counts in.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use envelope::Span;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance},
    error::{KafkaError, KafkaResult},
    topic_partition_list::TopicPartitionListElem,
};

use super::{PATIENCE, client::Context};

const LABEL: &str = "hooklatch topic ";

/// The offset that follows the span.
pub(super) fn after(span: &Span, topic: &str, topic_id: &str) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    let mut element = list.add_partition(topic, span.partition);
    element.set_offset(Offset::Offset(span.last + 1))?;
    element.set_metadata(format!("{LABEL}{topic_id}"));
    Ok(list)
}

/// An offset that was set with Kafka's own tools has no label, and stands.
pub(super) fn is_foreign(committed: &TopicPartitionListElem, topic_id: &str) -> bool {
    committed.metadata().strip_prefix(LABEL).is_some_and(|id| id != topic_id)
}

/// Starts each partition that a member is given from its beginning, if its offset is another topic's.
pub(super) struct Resumer {
    context: Context,
    topic_id: String,
    failure: Mutex<Option<KafkaError>>,
    is_leaving: AtomicBool,
}

impl Resumer {
    pub fn new(context: Context, topic_id: String) -> Self {
        Self { context, topic_id, failure: Mutex::default(), is_leaving: AtomicBool::default() }
    }

    /// A closing consumer reads nothing of an assignment that was still queued, and gets no answer about offsets.
    pub fn leave(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    /// A member whose offsets could not be looked at must leave, without acknowledging anything more.
    pub fn check(&self) -> KafkaResult<()> {
        self.failure.lock().unwrap().clone().map_or(Ok(()), Err)
    }

    /// Blocks.
    fn resume(&self, consumer: &BaseConsumer<Self>, assigned: &TopicPartitionList) -> KafkaResult<()> {
        let committed = consumer.committed_offsets(assigned.clone(), PATIENCE)?;
        for offset in committed.elements() {
            offset.error()?;
            if is_foreign(&offset, &self.topic_id)
                && let Some(mut partition) = assigned.find_partition(offset.topic(), offset.partition())
            {
                partition.set_offset(Offset::Beginning)?;
            }
        }
        Ok(())
    }
}

impl ConsumerContext for Resumer {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance) {
        if let Rebalance::Assign(assigned) = rebalance
            && assigned.count() > 0
            && !self.is_leaving.load(Relaxed)
            && let Err(error) = tokio::task::block_in_place(|| self.resume(consumer, assigned))
        {
            // rdkafka would call it a failure to fetch metadata.
            *self.failure.lock().unwrap() = Some(error.rdkafka_error_code().map_or(error, KafkaError::OffsetFetch));
        }
    }
}

impl ClientContext for Resumer {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}
