use std::collections::BTreeMap;

use envelope::Span;
use jiff::Timestamp;
use ledger::{
    Transaction, journal,
    manifest::{self, Manifest},
    names::{Entry, Kind, Names},
};
use providers::Sources;
use stream::{Extent, Stream};

use crate::{Consumer, Error};

/// The names that every ledger records.
pub fn shared_names(sources: &Sources) -> Names {
    let entry =
        |kind, key: &str, name: &str, facts| Entry { kind, key: key.into(), name: name.into(), version: 1, facts };
    let environment = entry(Kind::Environment, &sources.environment.key, &sources.environment.name, BTreeMap::new());
    let source = |source: &std::sync::Arc<providers::Source>| {
        entry(Kind::Source, &source.scope.source, &source.name, source.key_facts())
    };
    Names {
        entries: [environment].into_iter().chain(sources.iter().map(source)).collect(),
        retired: sources.retired.iter().map(|name| (Kind::Source, name.clone())).collect(),
    }
}

/// One run of `migrate`: check every consumer, record each, and provision the stream last. A run that dies halfway
/// then leaves no stream, so the next run still knows that its effects were there from the beginning.
pub struct Migration {
    extent: Option<Extent>,
    /// Whether the system is new, so that its effects have no past to skip.
    is_founding: bool,
}

impl Migration {
    /// Changes nothing. It fails if any consumer's keys would change, and lists every reason.
    pub async fn check(consumers: &[&Consumer], stream: &dyn Stream) -> Result<Self, Error> {
        let (mut refusals, mut is_known) = (Vec::new(), false);
        for consumer in consumers {
            let history = manifest::history(&consumer.ledger).await?;
            refusals.extend(consumer.refusals(&history));
            is_known |= !history.is_empty();
        }
        refuse(refusals)?;
        let extent = match stream.inspect().await {
            Err(stream::Error::Missing(_)) => None,
            extent => Some(extent?),
        };
        let is_founding = extent.as_ref().is_none_or(|extent| !extent.has_history && !is_known);
        Ok(Self { extent, is_founding })
    }

    /// Records the configuration of a consumer whose schema is up to date. The caller commits.
    pub async fn record(&self, consumer: &Consumer) -> Result<Transaction, Error> {
        let mut tx = consumer.ledger.begin().await?;
        let history = manifest::lock(&mut tx).await?;
        refuse(consumer.refusals(&history))?;

        let now = Timestamp::now();
        let next = self.next_manifest(consumer, history.last(), now);
        if history.last() != Some(&next) {
            manifest::record(&mut tx, &next).await?;
        }
        // What expired before there was a ledger is not a gap in it.
        if let (None, Some(extent)) = (history.last(), &self.extent) {
            let before = |partition: &stream::Partition| Span {
                partition: partition.number,
                first: partition.origin - 1,
                last: partition.first - 1,
                first_at: now,
                last_at: now,
            };
            journal::add_spans(&mut tx, &extent.stream_id, &Vec::from_iter(extent.partitions.iter().map(before)))
                .await?;
        }
        consumer.manifest(&mut tx).await?;
        Ok(tx)
    }

    fn next_manifest(&self, consumer: &Consumer, last: Option<&Manifest>, now: Timestamp) -> Manifest {
        let mut next = last.cloned().unwrap_or_default();
        for source in &consumer.sources {
            // A source that arrives together with its first rule has no past.
            let has_past = match last {
                Some(last) => last.names.iter().any(|entry| entry.kind == Kind::Source && entry.key == *source),
                None => !self.is_founding,
            };
            next.starts.entry(source.clone()).or_insert(has_past.then_some(now));
        }
        for schema in &consumer.schemas {
            let applied = next.schemas.entry(schema.kind.to_owned()).or_default();
            *applied = schema.steps.len().max(*applied);
        }
        Manifest { rules_hash: consumer.rules_hash, names: consumer.names.entries.clone(), ..next }
    }
}

impl Consumer {
    fn refusals(&self, history: &[Manifest]) -> Vec<String> {
        self.names.refusals(&Vec::from_iter(history.iter().map(|manifest| manifest.names.as_slice())))
    }
}

fn refuse(mut refusals: Vec<String>) -> Result<(), Error> {
    refusals.sort();
    refusals.dedup();
    if refusals.is_empty() { Ok(()) } else { Err(Error::Refused(refusals)) }
}
