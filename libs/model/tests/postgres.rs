//! The generated lives again, through `ledger::transact` on PostgreSQL. Every answer, and the ledger after every
//! transaction, must be those of the ledger in memory. `MODEL_LIVES` and `MODEL_SEED` make the test longer, or different.

use std::{collections::BTreeMap, env};

use envelope::{EffectKey, EventKey, Key, ResourceKey};
use hooklatch_model::{Memory, Step, World, lives};
use ledger::{
    Error, Ledger, Retention, Schema,
    effect::{Answers, Caution, pauses, transact_with},
    erasures,
    manifest::{self, Manifest},
    restores, transact,
};
use machine::{Command, Resource};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};
use sqlx::{Executor, PgPool, types::Json};

#[tokio::test]
async fn postgres_agrees_with_the_ledger_in_memory() {
    let setting = |name, usual: u64| env::var(name).map_or(usual, |text| text.parse().expect(name));
    let folder = tempfile::tempdir().unwrap();
    let postgres = testkit::local::Postgres::start(&testkit::tools(), &folder.path().join("postgres")).await.unwrap();
    let pool = PgPool::connect(&postgres.url).await.unwrap();
    let mut runner =
        TestRunner::new(Config { rng_seed: RngSeed::Fixed(setting("MODEL_SEED", 1)), ..Config::default() });

    let mut transactions = 0;
    for number in 0..setting("MODEL_LIVES", 40) {
        let (life, mut world) = (lives().new_tree(&mut runner).unwrap().current(), World::default());
        world.steps = Some(Vec::new());
        world.live(&life).unwrap();

        let (ledger, mut before) = (empty_ledger(&pool).await, &Memory::default());
        for (index, step) in world.steps.iter().flatten().enumerate() {
            let place = format!("life {number}, transaction {index}: {:#?}", step.commands);
            assert_eq!(run(&ledger, step, before).await.expect(&place), step.answers, "{place}");
            if step.after != *before {
                compare(&ledger, step, &place).await.unwrap();
            }
            (before, transactions) = (&step.after, transactions + 1);
        }
    }
    println!("{transactions} transactions");
}

async fn empty_ledger(pool: &PgPool) -> Ledger {
    pool.execute("drop schema if exists model cascade").await.unwrap();
    let ledger = Ledger::new(pool.clone(), "model");
    ledger::upgrade::run(&ledger, &[Schema::JOURNAL, Schema::EFFECT], None, &|_| ()).await.unwrap();
    let mut tx = ledger.begin().await.unwrap();
    manifest::record(&mut tx, &Manifest::default()).await.unwrap();
    tx.commit().await.unwrap();
    ledger.on_own_connection()
}

async fn run(ledger: &Ledger, step: &Step, before: &Memory) -> Result<Answers, Error> {
    let Step { now, policy, after, .. } = step;
    if (&after.tombstones, after.is_paused) != (&before.tombstones, before.is_paused) {
        let mut tx = ledger.begin().await?;
        pauses::set(&mut tx, "operator", after.is_paused.then_some("why")).await?;
        for (subject, at) in &after.tombstones {
            erasures::add(&mut tx, *subject, *at).await?;
        }
        tx.commit().await?;
    }
    let mut tx = ledger.begin().await?;
    match (restores::unverified(&mut tx).await?, step.is_recovering) {
        (None, true) => restores::suspect(&mut tx).await?,
        (Some(incarnation), false) => restores::verify(&mut tx, &incarnation, 0).await?,
        _ => {}
    }
    tx.commit().await?;
    let retention = Retention { payloads: policy.history, history: policy.history, keys: None };
    while step.is_pruned && retention.prune_effect(ledger, *now).await? {}

    // As a claim does, it tries in haste first.
    let mut is_hasty = true;
    ledger::retry_races(|| {
        let caution = Caution { is_hasty: std::mem::take(&mut is_hasty), ..Caution::default() };
        async move {
            let turn = transact_with(ledger.begin().await?, step.commands.clone(), policy, *now, caution).await?;
            Ok(turn.commit().await?.0)
        }
    })
    .await
}

async fn compare(ledger: &Ledger, Step { now, policy, after, .. }: &Step, place: &str) -> Result<(), Error> {
    // Nobody has this lease, so each command only reads its action.
    let keys = after.actions.keys().chain(&after.spent);
    let commands = keys.map(|key| Command::Renew(*key, Key::nil().into())).collect();
    let turn = transact(ledger.begin().await?, commands, policy, *now).await?;
    for (key, (action, _)) in &after.actions {
        assert_eq!(turn.slice().action(*key), Some(action), "{place}");
    }
    for key in after.spent.iter().filter(|key| !after.actions.contains_key(key)) {
        assert!(turn.slice().spent.contains(key), "{key} is not spent after {place}");
    }
    let mut tx = turn.tx;

    let listed = tx.query_as::<(EffectKey, String)>("select effect_key, state from {schema}.actions order by 1");
    let expected = after.actions.iter().map(|(key, (action, _))| (*key, action.status().to_string()));
    assert_eq!(listed.fetch_all(&mut *tx).await?, Vec::from_iter(expected), "{place}");

    let listed = tx.query_as::<(EventKey, String, Vec<EffectKey>)>(
        "select event_key, outcome, actions from {schema}.receipts order by 1",
    );
    let expected = (after.receipts.iter())
        .map(|(key, (receipt, _))| (*key, <&str>::from(receipt.outcome).to_owned(), receipt.actions.clone()));
    assert_eq!(listed.fetch_all(&mut *tx).await?, Vec::from_iter(expected), "{place}");

    let listed = tx.query_as::<(EffectKey, String)>(
        "select effect_key, input::text from {schema}.contents where input is not null order by 1",
    );
    let expected = after.inputs.iter().map(|(key, input)| (*key, input.to_string()));
    assert_eq!(listed.fetch_all(&mut *tx).await?, Vec::from_iter(expected), "{place}");

    let listed = tx.query_as::<(ResourceKey, Json<Resource>)>("select resource, state from {schema}.resources");
    let listed = listed.fetch_all(&mut *tx).await?.into_iter().map(|(key, state)| (key, state.0));
    let used = |all: BTreeMap<_, _>| Vec::from_iter(all.into_iter().filter(|(_, state)| *state != Resource::default()));
    assert_eq!(used(listed.collect()), used(after.resources.clone()), "{place}");
    tx.commit().await
}
