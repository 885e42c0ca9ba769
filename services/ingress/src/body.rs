use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyDataStream, BodyExt};
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{budget::Share, rejection::Rejection};

/// Each of these that arrives buys another second, so a large body may take long but may not trickle.
const BYTES_PER_SECOND: f64 = (256 << 10) as f64;

/// A request's body. If it is dropped unread, the rest is read and thrown away for a while: closing the connection
/// on a client that is still sending would reset it before the client saw the answer.
pub(crate) struct Upload {
    chunks: Option<BodyDataStream<Incoming>>,
    announced: usize,
    read_timeout: Duration,
}

impl Upload {
    pub fn new(body: Incoming, read_timeout: Duration) -> Self {
        let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
        Self { announced, chunks: Some(body.into_data_stream()), read_timeout }
    }

    pub async fn read(mut self, limit: usize, share: &mut Share<'_>) -> Result<Bytes, Rejection> {
        if self.announced > limit {
            return Err(Rejection::TooLarge { limit });
        }
        let (started, mut body) = (Instant::now(), Vec::new());
        while let Some(chunks) = &mut self.chunks {
            let earned = Duration::from_secs_f64(body.len() as f64 / BYTES_PER_SECOND);
            let deadline = (started + earned).min(Instant::now()) + self.read_timeout;
            match timeout_at(deadline, chunks.next()).await {
                Ok(Some(Ok(chunk))) if body.len() + chunk.len() > limit => return Err(Rejection::TooLarge { limit }),
                Ok(Some(Ok(chunk))) if !share.grow(chunk.len()) => return Err(Rejection::Overloaded),
                // Most bodies come in one piece, which needs no copy.
                Ok(Some(Ok(chunk))) if chunk.len() == self.announced && self.announced > 0 => {
                    self.chunks = None;
                    return Ok(chunk);
                }
                Ok(Some(Ok(chunk))) => {
                    body.reserve(self.announced.saturating_sub(body.len()));
                    body.extend_from_slice(&chunk);
                }
                Ok(None) => self.chunks = None,
                Ok(Some(Err(_))) | Err(_) => {
                    self.chunks = None;
                    return Err(Rejection::Incomplete);
                }
            }
        }
        Ok(body.into())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut chunks) = self.chunks.take() {
            tokio::spawn(timeout(self.read_timeout, async move { while let Some(Ok(_)) = chunks.next().await {} }));
        }
    }
}
