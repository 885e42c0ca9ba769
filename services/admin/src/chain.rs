//! The chain that an event belongs to: its first event, and the facts that have followed from that.

use envelope::EventKey;
use ledger::{Transaction, column};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Result, events::Event, explain::Answer, selection::Selection};

/// Each event of a chain costs some queries in every ledger.
const LONGEST: usize = 30;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub event: Event,
    /// How many facts lie between it and the first event, itself included.
    pub depth: usize,
    /// The effects that have something to say about it.
    pub effects: Vec<Answer>,
}

/// Each event with its depth, and after it those that it has caused. Also gives whether that is the whole chain. An event that
/// neither is a fact nor has caused one has no chain.
pub(crate) async fn of(inbox: &mut Transaction, event: &Event) -> Result<(Vec<(usize, Event)>, bool)> {
    let mut events = vec![event.clone()];
    while let Some(cause) = events[0].cause_key.filter(|_| events.len() < LONGEST)
        && let Some(cause) =
            (Selection { keys: vec![cause], ..Selection::default() }).newest(inbox, None, 1).await?.pop()
    {
        events.insert(0, cause);
    }
    let mut causes = column(&events, |event| event.event_key);
    while !causes.is_empty() && events.len() <= LONGEST {
        let mut facts = Selection { causes, ..Selection::default() }.oldest(inbox, None, 2 * LONGEST as i64).await?;
        facts.retain(|fact| events.iter().all(|known| known.event_key != fact.event_key));
        causes = column(&facts, |fact| fact.event_key);
        events.extend(facts);
    }
    let is_whole = events.len() <= LONGEST;
    events.truncate(LONGEST);
    Ok((if events.len() > 1 { as_tree(events) } else { Vec::new() }, is_whole))
}

/// The first of `events` is the root.
fn as_tree(mut events: Vec<Event>) -> Vec<(usize, Event)> {
    let (mut tree, mut next) = (Vec::new(), vec![(0, events.remove(0))]);
    while let Some((depth, event)) = next.pop() {
        let cause: Option<EventKey> = Some(event.event_key);
        let facts = Vec::from_iter(events.extract_if(.., |fact| fact.cause_key == cause));
        next.extend(facts.into_iter().rev().map(|fact| (depth + 1, fact)));
        tree.push((depth, event));
    }
    tree
}
