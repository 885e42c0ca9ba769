//! Looks at one group, and at the records that it reads, from outside.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ops::Range,
    sync::Mutex,
    time::{Duration, Instant},
};

use envelope::Batch;
use jiff::Timestamp;
use rdkafka::{
    Message, Offset, TopicPartitionList,
    client::Client,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    message::BorrowedMessage,
};

use super::{PATIENCE, client::Context, group, offsets};
use crate::{Backlog, Partition, Times};

/// Reading so many records that are not wanted is quicker than starting again after them.
const READ_ACROSS: i64 = 16;

/// Its questions block.
pub(super) struct Observer {
    /// It is only taken when the observer is dropped.
    consumer: Option<BaseConsumer<Context>>,
    /// The consumer has one assignment, so it answers one question at a time. It keeps that only after a read that has
    /// more to come, as starting again costs far more than a batch does.
    turn: Mutex<Option<Bookmark>>,
}

/// A topic's ID, a partition and the next offset.
type Bookmark = (String, i32, i64);

impl Observer {
    pub fn new(consumer: BaseConsumer<Context>) -> Self {
        Self { consumer: Some(consumer), turn: Mutex::default() }
    }

    fn consumer(&self) -> &BaseConsumer<Context> {
        self.consumer.as_ref().expect("an observer has its consumer until it is dropped")
    }

    pub fn client(&self) -> &Client<Context> {
        self.consumer().client()
    }

    fn with<T>(&self, work: impl FnOnce(&BaseConsumer<Context>) -> KafkaResult<T>) -> KafkaResult<T> {
        self.resuming(None, |consumer, _| Ok((work(consumer)?, None)))
    }

    /// `work` is told whether the consumer is still at `place`, and gives the place at which to leave it.
    fn resuming<T>(
        &self,
        place: Option<Bookmark>,
        work: impl FnOnce(&BaseConsumer<Context>, bool) -> KafkaResult<(T, Option<Bookmark>)>,
    ) -> KafkaResult<T> {
        let (mut bookmark, consumer) = (self.turn.lock().unwrap(), self.consumer());
        let is_there = bookmark.take().is_some_and(|bookmark| Some(bookmark) == place);
        if !is_there {
            consumer.unassign()?;
            // Connection errors queue up until they are polled.
            while consumer.poll(Duration::ZERO).is_some() {}
        }
        let result = work(consumer, is_there).map(|(result, next)| {
            *bookmark = next;
            result
        });
        if bookmark.is_none() {
            consumer.unassign()?;
        }
        result
    }

    /// The group's offsets, for the partitions that have one.
    pub fn committed(&self, topic: &str, topic_id: &str, partitions: i32) -> KafkaResult<BTreeMap<i32, i64>> {
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions - 1);
        let committed = self.with(|consumer| consumer.committed_offsets(all, PATIENCE))?;
        let own = committed.elements().into_iter().filter(|offset| !offsets::is_foreign(offset, topic_id));
        Ok(own
            .filter_map(
                |own| if let Offset::Offset(next) = own.offset() { Some((own.partition(), next)) } else { None },
            )
            .collect())
    }

    pub fn backlog(&self, topic: &str, topic_id: &str, partitions: &[Partition]) -> KafkaResult<Backlog> {
        let committed = self.committed(topic, topic_id, partitions.len() as i32)?;
        let (mut backlog, mut behind) = (Backlog::default(), TopicPartitionList::new());
        for Partition { number, first, next, .. } in partitions {
            let resumes = committed.get(number).filter(|offset| (first..=next).contains(offset)).unwrap_or(first);
            if resumes < next {
                backlog.messages += (next - resumes) as u64;
                behind.add_partition_offset(topic, *number, Offset::Offset(*resumes))?;
            }
        }
        if behind.count() > 0 {
            backlog.oldest =
                self.with(|consumer| consumer.assign(&behind).map(|()| oldest(consumer, behind.count())))?;
        }
        Ok(backlog)
    }

    pub fn read(&self, topic: &str, topic_id: &str, partition: i32, offsets: Range<i64>) -> KafkaResult<Batch> {
        self.resuming(Some((topic_id.into(), partition, offsets.start)), |consumer, is_there| {
            let (first, end) = consumer.fetch_watermarks(topic, partition, PATIENCE)?;
            let (mut batch, mut next, end) = (Batch::new(topic_id), offsets.start.max(first), offsets.end.min(end));
            if !is_there || next != offsets.start {
                start_at(consumer, topic, partition, next)?;
            }
            while next < end && !batch.is_full() {
                let record = next_record(consumer)?.filter(|record| record.offset() < end);
                // Another producer's transactions leave offsets without a record.
                let found = record.as_ref().map_or(end, Message::offset);
                (next..found).for_each(|offset| batch.pass(partition, offset));
                record.iter().for_each(|record| group::add(&mut batch, record));
                next = found + 1;
            }
            Ok((batch, (next < end).then(|| (topic_id.into(), partition, next))))
        })
    }

    pub fn stored_at(&self, topic: &str, partition: i32, offsets: &BTreeSet<i64>) -> KafkaResult<Times> {
        self.with(|consumer| {
            let (first, end) = consumer.fetch_watermarks(topic, partition, PATIENCE)?;
            let (mut times, mut next) = (Times::new(), None);
            for &wanted in offsets.iter().filter(|offset| (first..end).contains(offset)) {
                if next.is_none_or(|next| wanted - next > READ_ACROSS) {
                    start_at(consumer, topic, partition, wanted)?;
                }
                while next.is_none_or(|next| next <= wanted) {
                    let record = next_record(consumer)?;
                    next = Some(record.as_ref().map_or(end, |record| record.offset() + 1));
                    let record = record.filter(|record| offsets.contains(&record.offset()));
                    times.extend(record.map(|record| (record.offset(), group::stored_at(&record))));
                }
            }
            Ok(times)
        })
    }
}

fn start_at(consumer: &BaseConsumer<Context>, topic: &str, partition: i32, offset: i64) -> KafkaResult<()> {
    let mut start = TopicPartitionList::new();
    start.add_partition_offset(topic, partition, Offset::Offset(offset))?;
    consumer.assign(&start)
}

/// Nothing at the end of the partition.
fn next_record(consumer: &BaseConsumer<Context>) -> KafkaResult<Option<BorrowedMessage<'_>>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let polled = consumer.poll(deadline.saturating_duration_since(Instant::now()));
        match polled.ok_or(KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut))? {
            Err(KafkaError::PartitionEOF(_)) => return Ok(None),
            Err(error) if group::is_passing(&error) => {}
            record => return record.map(Some),
        }
    }
}

/// Reads the first record of each assigned partition.
fn oldest(consumer: &BaseConsumer<Context>, partitions: usize) -> Option<Timestamp> {
    let (mut seen, mut oldest) = (HashSet::new(), None::<i64>);
    while seen.len() < partitions {
        let record = match consumer.poll(Duration::from_secs(1)) {
            Some(Ok(record)) => record,
            Some(Err(KafkaError::PartitionEOF(_))) => continue,
            _ => break,
        };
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
        let consumer = self.consumer.take();
        std::thread::spawn(move || drop(consumer));
    }
}
