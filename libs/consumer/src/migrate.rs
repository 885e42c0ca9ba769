use std::collections::BTreeMap;

use envelope::Span;
use jiff::Timestamp;
use ledger::{
    Transaction, journal,
    manifest::{self, Manifest},
    marks::{self, Mark},
    names::{Entry, Kind, Names},
    restores,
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

/// What one run of `migrate` has found before it changes anything.
pub struct Migration {
    extent: Option<Extent>,
    /// Whether the system is new, so that its effects have no past to skip.
    is_founding: bool,
    /// Whether no ledger has been migrated before.
    is_new: bool,
    has_inbox: bool,
    /// The consumers that have read the stream and have no ledger, as after a restore from before they were added.
    lost: Vec<String>,
}

impl Migration {
    /// Changes nothing. It fails if any consumer's keys would change, and lists every reason.
    pub async fn check(consumers: &[&Consumer], stream: &dyn Stream) -> Result<Self, Error> {
        let (mut refusals, mut without_ledger) = (Vec::new(), Vec::new());
        for consumer in consumers {
            let history = manifest::history(&consumer.ledger).await?;
            refusals.extend(consumer.refusals(&history));
            without_ledger.extend(history.is_empty().then(|| consumer.name.clone()));
        }
        refuse(refusals)?;
        let extent = match stream.inspect().await {
            Err(stream::Error::Missing(_)) => None,
            extent => Some(extent?),
        };
        let (is_known, mut lost) = (without_ledger.len() < consumers.len(), Vec::new());
        for name in without_ledger.into_iter().filter(|_| extent.as_ref().is_some_and(|extent| extent.has_history)) {
            // If the broker does not say, the consumer finds out within seconds of its start.
            let acknowledged = stream.acknowledged(&name).await.unwrap_or_default();
            let has_read = |partition: &stream::Partition| acknowledged.get(&partition.number) > Some(&partition.first);
            lost.extend(extent.iter().flat_map(|extent| &extent.partitions).any(has_read).then_some(name));
        }
        let is_founding = extent.as_ref().is_none_or(|extent| !extent.has_history && !is_known);
        let has_inbox = consumers.iter().any(|consumer| consumer.name == "inbox");
        Ok(Self { extent, is_founding, is_new: !is_known, has_inbox, lost })
    }

    pub fn is_founding(&self) -> bool {
        self.is_founding
    }

    pub fn has_stream(&self) -> bool {
        self.extent.is_some()
    }

    /// Refuses a new installation on a broker that can lose what it has acknowledged. One that is running goes on, with notes.
    pub async fn check_durability(&self, stream: &dyn Stream) -> Result<Vec<String>, Error> {
        // An external effect's own `migrate` leaves this to that of hooklatch.
        let risks = if self.has_inbox { stream.risks().await? } else { Vec::new() };
        if self.is_new && !risks.is_empty() {
            return Err(stream::Error::Unfit(format!("the broker can lose events: {}", risks.join(". Also, "))).into());
        }
        Ok(risks.into_iter().map(|risk| format!("`status --check` fails until this is mended: {risk}")).collect())
    }

    /// Records the configuration of a consumer whose schema is up to date. The caller commits.
    pub async fn record(&self, consumer: &Consumer) -> Result<Transaction, Error> {
        let (history, now) = (manifest::history(&consumer.ledger).await?, Timestamp::now());
        let mut tx = consumer.ledger.begin_with("set local lock_timeout = '1s'").await?;
        // The lock holds claims up, so it is taken only for a change.
        let is_same = history.last() == Some(&self.next_manifest(consumer, history.last(), now));
        let history = if is_same { history } else { manifest::lock(&mut tx).await? };
        refuse(consumer.refusals(&history))?;

        let next = self.next_manifest(consumer, history.last(), now);
        if history.last() != Some(&next) {
            manifest::record(&mut tx, &next).await?;
        }
        let is_new = |source: &&String| history.last().is_none_or(|last| !last.starts.contains_key(*source));
        let start = |source: &String| Some(Mark::Start(source.clone(), next.starts[source]?));
        marks::add(&mut tx, &Vec::from_iter(next.starts.keys().filter(is_new).filter_map(start))).await?;
        if self.lost.contains(&consumer.name) {
            restores::suspect(&mut tx).await?;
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
    /// How the configuration differs from the one on record, for people.
    pub async fn changes(&self) -> Result<Vec<String>, Error> {
        let Some(last) = manifest::history(&self.ledger).await?.pop() else { return Ok(Vec::new()) };
        let only_in = |one: &[Entry], other: &[Entry], verb| {
            let is_same = |a: &Entry, b: &Entry| (a.kind, &a.key, a.version) == (b.kind, &b.key, b.version);
            let describe = |entry: &Entry| match entry.kind {
                Kind::Rule => format!("version {} of the rule {} would be {verb}", entry.version, entry.name),
                kind => format!("the {} {} would be {verb}", format!("{kind:?}").to_lowercase(), entry.name),
            };
            Vec::from_iter(one.iter().filter(|entry| !other.iter().any(|other| is_same(entry, other))).map(describe))
        };
        let (new, old) = (&self.names.entries, &last.names);
        let mut changes = [only_in(new, old, "added"), only_in(old, new, "removed")].concat();
        if last.rules_hash != self.rules_hash {
            changes
                .push("its rules would change, so its processes would stop claiming until they are restarted".into());
        }
        Ok(changes)
    }

    fn refusals(&self, history: &[Manifest]) -> Vec<String> {
        self.names.refusals(&Vec::from_iter(history.iter().map(|manifest| manifest.names.as_slice())))
    }
}

fn refuse(mut refusals: Vec<String>) -> Result<(), Error> {
    refusals.sort();
    refusals.dedup();
    if refusals.is_empty() { Ok(()) } else { Err(Error::Refused(refusals)) }
}
