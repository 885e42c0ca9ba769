//! With `sync_interval: always`, NATS syncs its disk once per message. So the envelopes that are waiting at the
//! same moment share a message. There is no timer: a lone envelope goes at once.

use std::sync::{Arc, Mutex};

use async_nats::{
    Subject,
    jetstream::{Context, message::PublishMessage},
};
use bytes::Bytes;
use envelope::{Batch, Bundle, Position};
use tokio::sync::{mpsc, oneshot};

use super::unavailable;
use crate::{Error, Outgoing, publisher::DEADLINE};

/// An envelope's tag and length in a bundle take at most this.
const OVERHEAD: usize = 6;

struct Waiting {
    bytes: Bytes,
    acknowledged: oneshot::Sender<Result<(), Error>>,
}

/// Where bundles go, and how large they may be.
#[derive(Clone)]
pub(super) struct Target {
    subject: Subject,
    cap: usize,
}

impl Target {
    pub fn new(subject: &str, max_envelope: usize) -> Self {
        Self { subject: subject.into(), cap: max_envelope.min(Bundle::FULL) }
    }
}

pub(super) struct Bundler {
    queue: mpsc::UnboundedSender<Waiting>,
    target: Arc<Mutex<Target>>,
}

impl Bundler {
    pub fn start(jetstream: Context, target: Target) -> Self {
        // Callers bound the queue: each waits for its answer, and one that gives up has its envelopes skipped.
        let (queue, waiting) = mpsc::unbounded_channel();
        let target = Arc::new(Mutex::new(target));
        tokio::spawn(run(jetstream, waiting, target.clone()));
        Self { queue, target }
    }

    pub fn aim(&self, target: Target) {
        *self.target.lock().unwrap() = target;
    }

    pub async fn publish(&self, envelopes: Vec<Outgoing>) -> Result<(), Error> {
        let enqueue = |Outgoing { bytes, .. }| {
            let (acknowledged, answer) = oneshot::channel();
            let _ = self.queue.send(Waiting { bytes, acknowledged });
            answer
        };
        for answer in Vec::from_iter(envelopes.into_iter().map(enqueue)) {
            answer.await.map_err(unavailable)??;
        }
        Ok(())
    }
}

/// One message at a time. A second would only queue behind the first one's sync, and make both smaller.
async fn run(jetstream: Context, mut queue: mpsc::UnboundedReceiver<Waiting>, target: Arc<Mutex<Target>>) {
    let mut left_over = None;
    loop {
        let first = match left_over.take() {
            Some(waiting) => waiting,
            None => match queue.recv().await {
                Some(waiting) => waiting,
                None => return,
            },
        };
        let rest = std::iter::from_fn(|| queue.try_recv().ok());
        let bundle;
        let Target { subject, cap } = target.lock().unwrap().clone();
        (bundle, left_over) = fill([first].into_iter().chain(rest), cap);
        if bundle.is_empty() {
            continue;
        }
        let (envelopes, callers) =
            bundle.into_iter().map(|waiting| (waiting.bytes, waiting.acknowledged)).unzip::<_, _, _, Vec<_>>();
        let result = send(&jetstream, subject, envelopes).await;
        callers.into_iter().for_each(|caller| drop(caller.send(result.clone())));
    }
}

/// Takes envelopes up to `cap` bytes, and gives back the one that did not fit. A larger one travels alone.
fn fill(queue: impl Iterator<Item = Waiting>, cap: usize) -> (Vec<Waiting>, Option<Waiting>) {
    let (mut bundle, mut size) = (Vec::new(), 0);
    for waiting in queue.filter(|waiting| !waiting.acknowledged.is_closed()) {
        size += waiting.bytes.len() + OVERHEAD;
        if size > cap && !bundle.is_empty() {
            return (bundle, Some(waiting));
        }
        bundle.push(waiting);
    }
    (bundle, None)
}

/// There is no `Nats-Msg-Id`: the broker would then hide duplicates and changed payloads from the inbox.
async fn send(jetstream: &Context, subject: Subject, envelopes: Vec<Bytes>) -> Result<(), Error> {
    let message = PublishMessage::build().payload(Bundle::seal(envelopes).into());
    // The first wait only queues the message; the second is the acknowledgement.
    let publish = async { jetstream.send_publish(subject, message).await?.await };
    tokio::time::timeout(DEADLINE, publish).await.map_err(unavailable)?.map(drop).map_err(unavailable)
}

/// Adds a message's envelopes to the batch.
pub(super) fn unpack(batch: &mut Batch, position: Position, message: &Bytes) {
    match Bundle::open(message.clone()) {
        Ok(envelopes) if !envelopes.is_empty() => envelopes.into_iter().for_each(|bytes| batch.push(position, bytes)),
        _ => batch.push_undecodable(position, "not a bundle of envelopes".into(), message.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_stops_at_its_cap_and_skips_callers_that_gave_up() {
        let (queue, mut answers): (Vec<_>, Vec<_>) = [40, 41, 42, 500, 1]
            .map(|size| {
                let (acknowledged, answer) = oneshot::channel();
                (Waiting { bytes: vec![0; size].into(), acknowledged }, answer)
            })
            .into_iter()
            .unzip();
        answers.remove(1);
        let sizes = |bundle: Vec<Waiting>| Vec::from_iter(bundle.iter().map(|waiting| waiting.bytes.len()));

        let mut queue = queue.into_iter();
        let (bundle, large) = fill(&mut queue, 100);
        assert_eq!(sizes(bundle), [40, 42]);
        let (bundle, small) = fill(large.into_iter().chain(queue), 100);
        assert_eq!((sizes(bundle), small.unwrap().bytes.len()), (vec![500], 1));
    }
}
