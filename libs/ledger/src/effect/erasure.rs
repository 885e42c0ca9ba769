//! Erases a person from an effect's ledger. Their tombstone must be there first, so that nothing new about them appears.

use std::collections::BTreeSet;

use envelope::{EffectKey, EventKey, ResourceKey, SubjectKey};
use jiff::Timestamp;
use machine::{Answer, Command, Policy, Reason, Status};

use super::{Caution, Turn, transact_with, write::to_json};
use crate::{Error, Transaction, column, slot};

/// What the ledger had about the person.
#[derive(Default)]
pub struct Found {
    pub actions: usize,
    /// Those whose attempt could no longer be stopped. Each is erased when it ends.
    pub running: usize,
    pub may_have_arrived: usize,
    pub resources: Vec<ResourceKey>,
    pub destination_ids: Vec<String>,
}

/// `events` are those of the person that the inbox still has, each with its ID. The caller commits the turn.
pub async fn erase<'p>(
    mut tx: Transaction,
    subject: SubjectKey,
    events: &[(EventKey, String)],
    policy: &'p Policy,
    now: Timestamp,
) -> Result<(Turn<'p>, Found), Error> {
    let find = tx.query_as::<(EffectKey, EventKey, String, Option<ResourceKey>)>(include_str!(
        "../../sql/effect/subject_find.sql"
    ));
    let actions = find.bind(subject).bind(column(events, |(key, id)| slot::of(id, **key))).fetch_all(&mut *tx).await?;
    let noted = tx.query_scalar("select resource from {schema}.subjects where subject_key = $1");
    let mut resources = BTreeSet::<ResourceKey>::from_iter(noted.bind(subject).fetch_all(&mut *tx).await?);
    resources.extend(actions.iter().filter_map(|action| action.3));

    let keys = column(&actions, |action| action.0);
    let commands = keys.iter().copied().map(Command::Erase).chain(resources.iter().copied().map(Command::EraseValues));
    let event_ids = &column(&actions, |action| (action.0, action.2.as_str().into()));
    let mut turn =
        transact_with(tx, commands.collect(), policy, now, Caution { event_ids, ..Caution::default() }).await?;
    let scrub = turn.tx.query(include_str!("../../sql/effect/subject_scrub.sql")).bind(subject);
    let scrub = scrub.bind([column(events, |event| event.0), column(&actions, |action| action.1)].concat()).bind(&keys);
    scrub.bind(Reason::Erased.to_string()).bind(to_json(&Reason::Erased)).execute(&mut *turn.tx).await?;
    super::facts::erase(&mut turn.tx, subject).await?;

    let is_running =
        |key: &&EffectKey| turn.slice().action(**key).is_some_and(|action| action.status() == Status::Running);
    let (running, resources) = (keys.iter().filter(is_running).count(), resources.into_iter().collect());
    let mut found = Found { actions: keys.len(), running, resources, ..Found::default() };
    for answer in &turn.answers {
        if let Ok(Answer::Erased(erased)) = answer {
            found.may_have_arrived += usize::from(erased.may_have_arrived);
            found.destination_ids.extend(erased.destination_id.as_ref().map(ToString::to_string));
        }
    }
    Ok((turn, found))
}
