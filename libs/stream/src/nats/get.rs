//! Reading messages by their sequence. It needs no consumer, and so no permission to make one.

use std::{collections::BTreeSet, ops::Range};

use async_nats::jetstream::stream::{RawMessageErrorKind, Stream};
use bytes::Bytes;
use envelope::{Batch, Position};
use futures_util::{StreamExt, TryStreamExt};

use super::{bundle::unpack, timestamp, unavailable};
use crate::{Error, Times};

/// Each can be as large as the largest event.
const AT_ONCE: usize = 3;

pub(super) async fn message(stream: &Stream, offset: i64) -> Result<Option<(Position, Bytes)>, Error> {
    match stream.get_raw_message(offset as u64).await {
        Ok(message) => {
            let stored_at = timestamp(message.time.unix_timestamp_nanos());
            Ok(Some((Position { partition: 0, offset, stored_at }, message.payload)))
        }
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        Err(error) => Err(unavailable(error)),
    }
}

pub(super) async fn times(stream: &Stream, offsets: BTreeSet<i64>) -> Result<Times, Error> {
    let messages = futures_util::stream::iter(offsets).map(|offset| message(stream, offset)).buffered(AT_ONCE);
    messages.try_filter_map(async |found| Ok(found.map(|(at, _)| (at.offset, at.stored_at)))).try_collect().await
}

pub(super) async fn batch(stream: &Stream, stream_id: &str, offsets: Range<i64>) -> Result<Batch, Error> {
    let (mut batch, first) = (Batch::new(stream_id), stream.cached_info().state.first_sequence as i64);
    let get = |offset| async move { Ok::<_, Error>((offset, message(stream, offset).await?)) };
    let mut messages = futures_util::stream::iter(offsets.start.max(first)..offsets.end).map(get).buffered(AT_ONCE);
    while let Some((offset, message)) = messages.try_next().await? {
        match message {
            Some((position, bytes)) => unpack(&mut batch, position, &bytes),
            // It has just expired, which must show as a gap.
            None if offset < stream.get_info().await.map_err(unavailable)?.state.first_sequence as i64 => {}
            None => batch.pass(0, offset),
        }
        if batch.is_full() {
            break;
        }
    }
    Ok(batch)
}
