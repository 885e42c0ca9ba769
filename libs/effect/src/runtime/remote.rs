//! The calls to a remote destination.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use machine::{Guarantee, Outcome};
use telemetry::trace::Traced;
use tracing::Instrument;

use crate::{Counts, Erasure, Remote, attempt::Raw};

pub(crate) trait Connect: Send + Sync {
    fn connect(&self) -> anyhow::Result<Arc<dyn Call>>;
}

#[async_trait]
pub(crate) trait Call: Send + Sync {
    async fn call(&self, attempts: &[Raw], guarantee: Guarantee) -> Vec<Outcome>;
    async fn erase(&self, erasure: &Erasure) -> anyhow::Result<Counts>;
}

impl<E: Remote> Connect for E {
    fn connect(&self) -> anyhow::Result<Arc<dyn Call>> {
        Ok(Arc::new(Client::<E>(self.client()?)))
    }
}

struct Client<E: Remote>(E::Client);

#[async_trait]
impl<E: Remote> Call for Client<E> {
    async fn call(&self, attempts: &[Raw], guarantee: Guarantee) -> Vec<Outcome> {
        let (mut ready, mut stopped) = (Vec::new(), Vec::new());
        for attempt in attempts {
            let prepare = async {
                let attempt = attempt.decode()?;
                if guarantee == Guarantee::Unrepeatable {
                    attempt.point_of_no_return().await?;
                }
                Ok(attempt)
            };
            stopped.push(prepare.await.map(|attempt| ready.push(attempt)).err());
        }
        let mut outcomes =
            if ready.is_empty() { Vec::new() } else { E::apply_batch(&self.0, &ready).await }.into_iter();
        let missing = || Outcome::Unknown("the effect gave no outcome".into());
        stopped.into_iter().map(|stopped| stopped.or_else(|| outcomes.next()).unwrap_or_else(missing)).collect()
    }

    async fn erase(&self, erasure: &Erasure) -> anyhow::Result<Counts> {
        E::erase(&self.0, erasure).await
    }
}

/// Makes one call, and gives an outcome for each of its attempts whatever happens.
pub(super) async fn call(client: &dyn Call, attempts: &[Raw], guarantee: Guarantee, timeout: Duration) -> Vec<Outcome> {
    let silence = |cause| {
        let is_sending = |attempt: &Raw| attempt.lease.as_ref().is_some_and(|lease| lease.sending.load(SeqCst));
        attempts.iter().map(|attempt| Outcome::of_silence(is_sending(attempt), cause)).collect()
    };
    // The destination gets this span as its `traceparent`.
    let span = match attempts {
        [only] => only.span.clone(),
        _ => telemetry::span!("batched call", "client").linked_to(
            Vec::from_iter(attempts.iter().map(|attempt| attempt.span.traceparent())).iter().map(String::as_str),
        ),
    };
    let call = AssertUnwindSafe(client.call(attempts, guarantee).instrument(span)).catch_unwind();
    let outcomes: Vec<_> = match tokio::time::timeout(timeout, call).await {
        Ok(Ok(outcomes)) => outcomes,
        Ok(Err(_)) => silence("the effect panicked"),
        Err(_) => silence("the attempt timed out"),
    };
    for (attempt, outcome) in attempts.iter().zip(&outcomes) {
        attempt.span.outcome(outcome.word(), !matches!(outcome, Outcome::Done(_)));
    }
    outcomes
}
