//! A topic's ID. It is the only sure sign that a topic was deleted and made again, and rdkafka does not wrap the
//! call that gives it.

#![allow(unsafe_code)]

use std::{ffi::CString, ptr, time::Duration};

use rdkafka::{bindings::*, client::NativeClient, error::RDKafkaErrorCode};

/// Blocks, and gives the topic's ID and its number of partitions.
pub(super) fn topic(client: &NativeClient, name: &str, timeout: Duration) -> Result<(u128, i32), RDKafkaErrorCode> {
    let name = CString::new(name).map_err(|_| RDKafkaErrorCode::InvalidTopic)?;
    let milliseconds = timeout.as_millis() as i32;
    // SAFETY: the client outlives the call. librdkafka copies the name, the collection and the options, and counts
    // its own references to the queue. Each object made here is destroyed once, and the event only after `read`.
    unsafe {
        let queue = rd_kafka_queue_new(client.ptr());
        let topics = rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
        let options = rd_kafka_AdminOptions_new(client.ptr(), rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        rd_kafka_AdminOptions_set_request_timeout(options, milliseconds, ptr::null_mut(), 0);
        rd_kafka_DescribeTopics(client.ptr(), topics, options, queue);

        let event = rd_kafka_queue_poll(queue, milliseconds + 1000);
        let mut answer = Err(RDKafkaErrorCode::OperationTimedOut);
        if !event.is_null() {
            answer = read(event);
            rd_kafka_event_destroy(event);
        }
        rd_kafka_AdminOptions_destroy(options);
        rd_kafka_TopicCollection_destroy(topics);
        rd_kafka_queue_destroy(queue);
        answer
    }
}

/// # Safety
///
/// `event` must be a live event from librdkafka.
unsafe fn read(event: *mut rd_kafka_event_t) -> Result<(u128, i32), RDKafkaErrorCode> {
    // SAFETY: every pointer below belongs to the event, and is checked before it is followed.
    unsafe {
        let (code, result, mut count) =
            (rd_kafka_event_error(event).into(), rd_kafka_event_DescribeTopics_result(event), 0);
        if code != RDKafkaErrorCode::NoError || result.is_null() {
            return Err(code);
        }
        let topics = rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count == 0 {
            return Err(RDKafkaErrorCode::UnknownTopicOrPartition);
        }
        let error = rd_kafka_TopicDescription_error(*topics);
        if !error.is_null() {
            return Err(rd_kafka_error_code(error).into());
        }
        rd_kafka_TopicDescription_partitions(*topics, &mut count);
        let id = rd_kafka_TopicDescription_topic_id(*topics);
        let (high, low) =
            (rd_kafka_Uuid_most_significant_bits(id) as u64, rd_kafka_Uuid_least_significant_bits(id) as u64);
        Ok((u128::from(high) << 64 | u128::from(low), count as i32))
    }
}
