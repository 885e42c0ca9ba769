//! `migrate`. It first finds out whether everything will work, then adds what running processes do not notice, and last
//! records the configuration in all ledgers together. So a fault in one effect changes nothing for any other.

use anyhow::Context;
use consumer::{Consumer, Migration, Shared};
use ledger::{Ledger, Schema, Step, upgrade};

use crate::Definition;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct MigrateArguments {
    /// Only check the change, and show what it would do
    #[arg(long)]
    dry_run: bool,
}

/// What is migrated together.
#[derive(Default)]
pub struct Installation<'a> {
    pub inbox: Option<Consumer>,
    pub effects: Vec<&'a Definition>,
    pub outboxes: Vec<(Ledger, Schema)>,
}

/// Gives notes for the operator.
pub async fn migrate(
    shared: &Shared,
    parts: Installation<'_>,
    arguments: MigrateArguments,
) -> anyhow::Result<Vec<String>> {
    let stream = stream::open(&shared.stream)?;
    let of_effects: Vec<_> = parts.effects.iter().map(|effect| effect.consumer()).collect::<Result<_, _>>()?;
    // The inbox is last, as an upgrade of an effect asks it about old events.
    let consumers = Vec::from_iter(of_effects.iter().chain(&parts.inbox));
    let migration = Migration::check(&consumers, &*stream).await?;
    let risks = migration.check_durability(&*stream).await?;

    let mut steps = Vec::new();
    let outboxes = parts.outboxes.iter().map(|(ledger, schema)| (ledger, std::slice::from_ref(schema)));
    for (ledger, schemas) in outboxes.chain(consumers.iter().map(|consumer| (&consumer.ledger, &consumer.schemas[..])))
    {
        let missing = ledger::patiently(|| ledger.missing_steps(schemas)).await;
        steps.push((ledger, missing.with_context(|| format!("the ledger {}", ledger.schema()))?));
    }
    // A new installation has nothing that a failure could disturb.
    if arguments.dry_run || !migration.is_founding() {
        for (effect, consumer) in parts.effects.iter().zip(&of_effects) {
            rehearse(effect, &consumer.ledger, &steps).await?;
        }
    }
    if arguments.dry_run {
        return Ok([describe(&migration, &consumers, &steps).await?, risks].concat());
    }

    let mut notes = Vec::new();
    for (ledger, schema) in &parts.outboxes {
        ledger.migrate(&[*schema]).await?;
        notes.push(format!("outbox {}: up to date", ledger.schema()));
    }
    let subjects = parts.inbox.as_ref().map(|inbox| &inbox.ledger);
    for Consumer { ledger, schemas, .. } in &consumers {
        let upgrade = upgrade::run(ledger, schemas, subjects, &|progress| eprintln!("{progress}")).await;
        notes.push(format!("ledger {}: up to date", ledger.schema()));
        notes.extend(upgrade.with_context(|| format!("the ledger {}", ledger.schema()))?);
    }
    // A new stream is made last, so that after a failure the next run still knows that its effects have no past.
    let names = Vec::from_iter(consumers.iter().map(|consumer| consumer.name.clone()));
    let provisioned = if migration.has_stream() { Some(stream.provision(&names).await?) } else { None };
    record(&migration, &consumers, &parts.effects).await?;
    notes.extend(match provisioned {
        Some(notes) => notes,
        None => stream.provision(&names).await?,
    });
    Ok([notes, risks].concat())
}

/// Runs the effect's own part in a transaction that is rolled back. Its statements may use a schema that the same run is
/// to make, such as an outbox, so after a failure it is tried with those of its database too.
async fn rehearse(effect: &Definition, own: &Ledger, steps: &[(&Ledger, Vec<Step>)]) -> anyhow::Result<()> {
    let with = async |is_wanted: &dyn Fn(&Ledger) -> bool| {
        let mut tx = own.begin_with("set local lock_timeout = '1s'").await?;
        for (ledger, steps) in steps.iter().filter(|(ledger, _)| is_wanted(ledger)) {
            tx.rehearse(ledger, steps).await?;
        }
        effect.migrate(&mut tx).await
    };
    if !effect.is_transactional() || with(&|ledger| ledger.schema() == own.schema()).await.is_ok() {
        return Ok(());
    }
    with(&|ledger| ledger.shares_database(own)).await
}

async fn record(migration: &Migration, consumers: &[&Consumer], effects: &[&Definition]) -> anyhow::Result<()> {
    let record_all = || async {
        let mut open = Vec::new();
        for consumer in consumers {
            match migration.record(consumer).await {
                Err(consumer::Error::Ledger(error)) => return Err(error),
                Err(refusal) => return Ok(Err(refusal)),
                Ok(tx) => open.push(tx),
            }
        }
        Ok(Ok(open))
    };
    let mut open = ledger::patiently(record_all).await??;
    for (effect, tx) in effects.iter().zip(&mut open) {
        effect.migrate(tx).await?;
    }
    for tx in open {
        tx.commit().await.context("only some ledgers have the new configuration; run `migrate` again")?;
    }
    Ok(())
}

async fn describe(
    migration: &Migration,
    consumers: &[&Consumer],
    steps: &[(&Ledger, Vec<Step>)],
) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    for (ledger, steps) in steps {
        let mut changes = Vec::from_iter(steps.first().map(|step| match step.is_first_of_ledger() {
            true => "would be created".to_owned(),
            false => "its tables would be upgraded".to_owned(),
        }));
        if let Some(consumer) = consumers.iter().find(|consumer| consumer.ledger.schema() == ledger.schema()) {
            changes.extend(consumer.changes().await?);
        }
        let changes = if changes.is_empty() { "no change of tables or rules".to_owned() } else { changes.join("; ") };
        lines.push(format!("{}: {changes}", ledger.schema()));
    }
    let stream = if migration.has_stream() { "would get the settings that the file gives" } else { "would be created" };
    lines.extend([format!("the stream {stream}"), "Nothing was changed.".to_owned()]);
    Ok(lines)
}
