//! Brings back what a restored ledger has forgotten. The broker is the witness: it has the events, the ledger's marks, and
//! the consumer's acknowledgements, each of which was sent only after a commit.
//!
//! A recovery runs whenever the ledger is unverified, which is after every start of PostgreSQL. It reads the marks in
//! whatever the ledger has not read. If the ledger knows them all, and lacks nothing that was acknowledged, that is the end.
//! Otherwise it claims those messages, and reads the batches with its marks once more, for the actions that this has made.
//!
//! Every step can be repeated. After an error a recovery goes on where it was, and after a crash of the process or of
//! PostgreSQL it starts over. Replicas take turns only to save work: two recoveries at once do no harm.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use envelope::{Batch, Span};
use jiff::Timestamp;
use ledger::{
    Transaction, journal,
    manifest::{self, Manifest},
    marks::{self, Mark},
    restores::{self, Recovered, Stretch},
};
use stream::{Extent, Stream};
use telemetry::Condition;

use crate::{Claim, Consumer, Error, gaps, in_time, rewrites};

const CHECK_EVERY: Duration = Duration::from_millis(500);

/// What a recovery has found out, for the actions that are still unfinished at its end.
#[derive(Clone, Copy)]
pub struct Findings {
    /// The ledger was restored to about this time, if it was.
    pub restored_to: Option<Timestamp>,
    /// The messages from before this time have left the stream, though the ledger has forgotten some of them.
    pub blind_until: Option<Timestamp>,
}

pub(crate) async fn run(consumer: &Consumer, claim: &impl Claim, stream: &dyn Stream, condition: &Condition) {
    // The turn has a connection of its own, as the pool may have only one.
    let turns = consumer.ledger.on_spare_connection();
    let mut interrupted = None;
    loop {
        let check = async {
            let unverified = in_time(async { restores::unverified(&mut consumer.ledger.begin().await?).await }).await;
            // Another condition reports a ledger that cannot be used.
            let Ok(unverified) = unverified else { return Ok(()) };
            let turn = async {
                let mut turn = turns.begin().await?;
                Ok::<_, ledger::Error>(restores::take_turn(&mut turn).await?.then_some(turn))
            };
            let Some(mut turn) = (if unverified.is_some() { in_time(turn).await? } else { None }) else {
                interrupted = None;
                return Ok(());
            };
            tokio::select! {
                result = Box::pin(recover(consumer, claim, stream, &mut interrupted)) => result,
                error = keep(&mut turn) => Err(error.into()),
            }
        };
        match check.await {
            Ok(()) => condition.ok(),
            Err(error) => condition.failing(error.to_string()),
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

/// If it fails, it leaves in `recovery` how far it has got.
async fn recover<'a, C: Claim>(
    consumer: &'a Consumer,
    claim: &'a C,
    stream: &'a dyn Stream,
    recovery: &mut Option<(String, Recovery<'a, C>)>,
) -> Result<(), Error> {
    // The replica that had the turn before may have finished.
    let unverified = in_time(async { restores::unverified(&mut consumer.ledger.begin().await?).await }).await?;
    recovery.take_if(|(incarnation, _)| Some(&*incarnation) != unverified.as_ref());
    if let (None, Some(incarnation)) = (&recovery, unverified) {
        *recovery = in_time(Recovery::begin(consumer, claim, stream)).await?.map(|begun| (incarnation, begun));
    }
    if let Some((incarnation, recovery)) = recovery {
        Box::pin(recovery.run()).await?;
        recovery.finish(incarnation).await?;
    }
    *recovery = None;
    Ok(())
}

/// Keeps the transaction from being ended as idle, which frees the turn of a process that has frozen.
async fn keep(turn: &mut Transaction) -> ledger::Error {
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        if let Err(error) = in_time(restores::take_turn(turn)).await {
            return error;
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// First, so that an erasure or an import is in force when the events come.
    MarksBefore,
    Events,
    MarksAfter,
}

struct Recovery<'a, C> {
    consumer: &'a Consumer,
    claim: &'a C,
    stream: &'a dyn Stream,
    /// What the stream has and the ledger has not read, with what an earlier recovery has claimed and not finished with.
    stretches: Vec<Stretch>,
    /// What is left to do, in order.
    readings: VecDeque<(Reading, Stretch)>,
    /// How many have been claimed again.
    events: i64,
    restored_to: Timestamp,
    blind_until: Option<Timestamp>,
    is_restored: bool,
    /// The broker has lost data, which explains why acknowledged messages are unread. A gap reports that.
    is_brokers_loss: bool,
    rules_changed_at: Option<Timestamp>,
}

impl<'a, C: Claim> Recovery<'a, C> {
    /// Nothing while a dump is still being loaded.
    async fn begin(consumer: &'a Consumer, claim: &'a C, stream: &'a dyn Stream) -> Result<Option<Self>, Error> {
        // In this order, so that whatever was acknowledged has been recorded, unless it was lost.
        let acknowledged = stream.acknowledged(&consumer.name).await?;
        let mut tx = consumer.ledger.begin().await?;
        if !restores::is_whole(&mut tx).await? {
            return Ok(None);
        }
        consumer.own_manifest(&mut tx).await?;
        let (mut recorded, began) = (journal::spans(&mut tx).await?, manifest::began(&mut tx).await?);
        let (earlier, rules_changed_at) =
            (restores::unfinished(&mut tx).await?, manifest::rules_changed_at(&mut tx).await?);
        let was_truncated = journal::has_lately_been_truncated(&mut tx).await?;
        drop(tx);

        // The broker may have been restored too, and have other messages where the ledger says that it has read. The
        // ledger keeps those spans, so the regular check finds them too, and records the gap.
        let extent = stream.inspect().await?;
        rewrites::find((stream, &consumer.name), &extent, &mut recorded, &mut Default::default()).await?;
        let is_brokers_loss = earlier.is_none() && was_truncated;

        let Comparison { unread, has_forgotten, expired } = compare(&recorded, &extent, &acknowledged);
        let mut blind_until = None;
        for Stretch { partition, offsets } in expired {
            let mut oldest = stream.stored_at(&consumer.name, partition, [offsets.end].into()).await?;
            blind_until = blind_until.max(oldest.remove(&offsets.end).or(Some(Timestamp::now())));
        }
        let newest_read = recorded.iter().map(|(_, span)| span.last_at).max().unwrap_or(began);
        let is_restored = has_forgotten || earlier.is_some();
        let (restored_to, mut stretches) = earlier.unwrap_or((newest_read, Vec::new()));
        stretches.extend(unread.iter().cloned());
        let stretches = merge(stretches);
        let readings = [(Reading::MarksBefore, &stretches), (Reading::Events, &unread)];
        let each = |(reading, stretches): (Reading, &Vec<Stretch>)| {
            ledger::column(stretches, |stretch| (reading, stretch.clone()))
        };
        Ok(Some(Self {
            readings: readings.into_iter().flat_map(each).collect(),
            stretches,
            events: 0,
            consumer,
            claim,
            stream,
            restored_to,
            blind_until,
            is_restored,
            is_brokers_loss,
            rules_changed_at,
        }))
    }

    async fn run(&mut self) -> Result<(), Error> {
        self.note(Recovered::default()).await?;
        let (consumer, mut manifest) = (self.consumer, None);
        while let Some((reading, mut stretch)) = self.readings.front().cloned() {
            if reading != Reading::MarksBefore && !self.is_restored {
                break;
            }
            let Some(batch) = self.next(&mut stretch).await? else {
                self.readings.pop_front();
                continue;
            };
            if reading == Reading::Events {
                // Only now, as the marks may have moved the time from which the effect reads a source.
                let read = async { consumer.own_manifest(&mut consumer.ledger.begin().await?).await };
                let manifest = match &manifest {
                    Some(manifest) => manifest,
                    None => manifest.insert(in_time(read).await?),
                };
                self.claim_again(batch, manifest).await?;
            } else if self.recall(&batch, reading == Reading::MarksAfter).await? && reading == Reading::MarksBefore {
                let offsets = self.readings[0].1.offsets.start..stretch.offsets.start;
                self.readings.push_back((Reading::MarksAfter, Stretch { offsets, ..stretch }));
            }
            self.readings[0].1 = stretch;
        }
        Ok(())
    }

    async fn claim_again(&mut self, mut batch: Batch, manifest: &Manifest) -> Result<(), Error> {
        // A person asked for a replay under the rules of that time, and has not seen what today's would do.
        let is_outdated = |replay: &envelope::Replay| replay.began_at() < self.rules_changed_at;
        batch.envelopes.retain(|envelope| !envelope.replay.as_ref().is_some_and(is_outdated));
        ledger::retry_races(|| in_time(Box::pin(self.claim.claim(&self.consumer.ledger, &batch, manifest)))).await?;
        let events = self.events + batch.envelopes.len() as i64;
        self.note(Recovered { events, ..Recovered::default() }).await?;
        self.events = events;
        Ok(())
    }

    /// Gives whether the batch has any marks of this consumer.
    async fn recall(&mut self, batch: &Batch, is_last_reading: bool) -> Result<bool, Error> {
        let mut marks = Vec::<Mark>::new();
        for envelope in batch.marks.iter().filter(|envelope| envelope.marks_of == self.consumer.name) {
            marks.extend(marks::decode(&envelope.payload().unwrap_or_default())?);
        }
        for marks in marks.chunks(marks::PER_MESSAGE) {
            let recall = || in_time(Box::pin(self.claim.recall(&self.consumer.ledger, marks, is_last_reading)));
            let recovered = ledger::patiently(recall).await?;
            self.note(recovered).await?;
        }
        Ok(!marks.is_empty())
    }

    /// Takes a batch off the front of the stretch.
    async fn next(&self, stretch: &mut Stretch) -> Result<Option<Batch>, Error> {
        if stretch.offsets.is_empty() {
            return Ok(None);
        }
        let batch = self.stream.read(&self.consumer.name, stretch.partition, stretch.offsets.clone()).await?;
        let Some(last) = batch.spans.last() else { return Ok(None) };
        stretch.offsets.start = last.last + 1;
        Ok(Some(batch))
    }

    async fn note(&mut self, recovered: Recovered) -> Result<(), Error> {
        self.is_restored |= recovered.has_forgotten;
        self.is_brokers_loss &= !recovered.has_forgotten;
        if !self.is_restored || self.is_brokers_loss {
            return Ok(());
        }
        let note = async {
            let mut tx = self.consumer.ledger.begin().await?;
            if restores::hold(&mut tx).await? {
                restores::note(&mut tx, (self.restored_to, self.blind_until), &self.stretches, recovered).await?;
            }
            tx.commit().await
        };
        Ok(in_time(note).await?)
    }

    async fn finish(&self, incarnation: &str) -> Result<(), Error> {
        let (ledger, is_restored) = (&self.consumer.ledger, self.is_restored && !self.is_brokers_loss);
        let blind_until = in_time(async { restores::blind_until(&mut ledger.begin().await?).await }).await?;
        let findings = Findings { restored_to: is_restored.then_some(self.restored_to), blind_until };
        let in_doubt = Box::pin(self.claim.doubt(ledger, findings)).await?;
        let verify = async {
            let mut tx = ledger.begin().await?;
            restores::verify(&mut tx, incarnation, in_doubt).await?;
            tx.commit().await
        };
        in_time(verify).await?;
        if is_restored {
            let (consumer, restored_to) = (&self.consumer.name, self.restored_to.to_string());
            tracing::error!(
                consumer,
                restored_to,
                in_doubt,
                "the ledger was restored, and has recovered from the stream"
            );
        }
        Ok(())
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Comparison {
    pub unread: Vec<Stretch>,
    /// Whether the consumer has acknowledged a message that the ledger has no record of.
    pub has_forgotten: bool,
    /// Such messages that the stream no longer has.
    pub expired: Vec<Stretch>,
}

pub(crate) fn compare(recorded: &[(String, Span)], extent: &Extent, acknowledged: &BTreeMap<i32, i64>) -> Comparison {
    let mut found = Comparison::default();
    for &stream::Partition { number: partition, origin, first, next } in &extent.partitions {
        let is_own = |(id, span): &&(String, Span)| *id == extent.stream_id && span.partition == partition;
        let spans = gaps::merge(recorded.iter().filter(is_own).map(|(_, span)| span.clone()).collect());
        let starts = [origin].into_iter().chain(spans.iter().map(|span| span.last + 1));
        let ends = spans.iter().map(|span| span.first.min(next)).chain([next]);
        for (start, end) in starts.zip(ends).filter(|(start, end)| start < end) {
            let is_forgotten = acknowledged.get(&partition).is_some_and(|acknowledged| start < *acknowledged);
            found.has_forgotten |= is_forgotten;
            found
                .expired
                .extend((is_forgotten && start < first).then_some(Stretch { partition, offsets: start..first }));
            found.unread.extend((first < end).then(|| Stretch { partition, offsets: start.max(first)..end }));
        }
    }
    found
}

fn merge(mut stretches: Vec<Stretch>) -> Vec<Stretch> {
    stretches.sort_by_key(|stretch| (stretch.partition, stretch.offsets.start));
    stretches.dedup_by(|later, kept| {
        let touches = later.partition == kept.partition && later.offsets.start <= kept.offsets.end;
        if touches {
            kept.offsets.end = kept.offsets.end.max(later.offsets.end);
        }
        touches
    });
    stretches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stream has the offsets from `first` to 19.
    fn found(read: &[(i64, i64)], first: i64, acknowledged: i64) -> (Vec<(i64, i64)>, bool, usize) {
        let at = Timestamp::UNIX_EPOCH;
        let span = |&(first, last)| ("s".to_owned(), Span { partition: 0, first, last, first_at: at, last_at: at });
        let partitions = vec![stream::Partition { number: 0, origin: 1, first, next: 20 }];
        let extent = Extent { stream_id: "s".into(), partitions, ..Extent::default() };
        let found = compare(&Vec::from_iter(read.iter().map(span)), &extent, &[(0, acknowledged)].into());
        let unread = found.unread.iter().map(|stretch| (stretch.offsets.start, stretch.offsets.end));
        (unread.collect(), found.has_forgotten, found.expired.len())
    }

    #[test]
    fn a_backlog_is_no_restore_but_an_acknowledged_hole_is() {
        assert_eq!(found(&[(1, 5), (8, 9)], 1, 6), (vec![(6, 8), (10, 20)], false, 0));
        assert_eq!(found(&[(1, 5), (8, 9)], 1, 7), (vec![(6, 8), (10, 20)], true, 0));
        assert_eq!(found(&[(1, 5)], 12, 20), (vec![(12, 20)], true, 1));
        assert_eq!(found(&[(1, 19)], 12, 20), (vec![], false, 0));
    }
}
