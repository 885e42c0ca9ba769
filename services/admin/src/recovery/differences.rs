//! The comparisons of a reconciliation. The ledgers may be in different databases, so each goes a page at a time.

use std::sync::Arc;

use envelope::EventKey;
use ledger::{column, manifest};
use providers::Source;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::backfills::Fetch;
use crate::{Admin, Effect, Result, events::Event, query::At, selection::Selection};

pub(super) const LIMIT: usize = 10_000;
const PAGE: i64 = 5000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    NeverArrived,
    NeverSeen,
    Unfinished,
    EntitlementDiffers,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub kind: Kind,
    pub source: String,
    /// The provider's ID of the event, or of the subscription.
    pub id: String,
    pub effect: Option<String>,
    pub event_key: Option<EventKey>,
    pub detail: String,
}

/// It stops soon after [`LIMIT`].
pub(super) async fn find(
    admin: &Admin,
    sources: &[&Arc<Source>],
    window: (At, At),
    listings: &[Fetch],
) -> Result<Vec<Difference>> {
    let mut search = Search { admin, found: Vec::new() };
    for listing in listings.iter().filter(|listing| !listing.objects) {
        search.never_arrived(listing).await?;
    }
    for effect in &admin.effects {
        let manifest = manifest::current(&mut effect.ledger.begin().await?).await?;
        for source in sources {
            let Some(start) = manifest.starts.get(&source.scope.source) else { continue };
            // An effect that was added later is meant to leave the past alone.
            search.never_seen(effect, source, start.map(At::from), window).await?;
            search.unfinished(effect, source, window).await?;
            let listing = listings.iter().find(|listing| listing.objects && listing.source == source.name);
            if let Some(listing) = listing.filter(|_| manifest.schemas.contains_key("entitlement")) {
                search.entitlements(effect, source, listing).await?;
            }
        }
    }
    Ok(search.found)
}

struct Search<'a> {
    admin: &'a Admin,
    found: Vec<Difference>,
}

impl Search<'_> {
    fn add(
        &mut self,
        kind: Kind,
        source: &str,
        effect: Option<&Effect>,
        (event_key, id, detail): (Option<EventKey>, String, String),
    ) {
        let (source, effect) = (source.to_owned(), effect.map(|effect| effect.name.name.clone()));
        self.found.push(Difference { kind, source, id, effect, event_key, detail });
    }

    async fn never_arrived(&mut self, listing: &Fetch) -> Result<()> {
        let mut tx = self.admin.inbox.begin().await?;
        let query = tx.query_as(include_str!("../../sql/never_arrived.sql")).bind(listing.id).bind(LIMIT as i64 + 1);
        for row in query.fetch_all(&mut *tx).await? {
            self.add(Kind::NeverArrived, &listing.source, None, row);
        }
        Ok(())
    }

    async fn never_seen(
        &mut self,
        effect: &Effect,
        source: &Source,
        start: Option<At>,
        (since, until): (At, At),
    ) -> Result<()> {
        let (source_key, window) = (Some(source.scope.source.clone()), (Some(since), Some(until)));
        let (selection, mut after) = (Selection { source: source_key, window, ..Selection::default() }, None);
        while self.found.len() <= LIMIT {
            let mut events = selection.oldest(&mut self.admin.inbox.begin().await?, after, PAGE).await?;
            let Some(last) = events.last() else { break };
            after = Some((last.received_at, *last.event_key));
            events.retain(|event| {
                Some(event.occurred_at.map_or(event.received_at, |at| at.min(event.received_at))) >= start
            });

            let seen = ledger::slot::taken(&mut effect.ledger.begin().await?, &column(&events, Event::slot)).await?;
            for event in events.into_iter().filter(|event| !seen.contains(&event.slot())) {
                let row = (Some(event.event_key), event.event_id, event.event_type.unwrap_or_default());
                self.add(Kind::NeverSeen, &source.name, Some(effect), row);
            }
        }
        Ok(())
    }

    async fn unfinished(&mut self, effect: &Effect, source: &Source, (since, until): (At, At)) -> Result<()> {
        let mut tx = effect.ledger.begin().await?;
        let query =
            tx.query_as(include_str!("../../sql/unfinished.sql")).bind(&source.scope.source).bind(since).bind(until);
        for row in query.bind(LIMIT as i64 + 1).fetch_all(&mut *tx).await? {
            self.add(Kind::Unfinished, &source.name, Some(effect), row);
        }
        Ok(())
    }

    async fn entitlements(&mut self, effect: &Effect, source: &Source, listing: &Fetch) -> Result<()> {
        let mut after = String::new();
        while self.found.len() <= LIMIT {
            let subscriptions: Vec<(String, Value)> = {
                let mut tx = self.admin.inbox.begin().await?;
                let query = tx.query_as(
                    "select id, state from {schema}.listed where fetch_id = $1 and id > $2 order by id limit $3",
                );
                query.bind(listing.id).bind(&after).bind(PAGE).fetch_all(&mut *tx).await?
            };
            let Some((last, _)) = subscriptions.last() else { break };
            after = last.clone();

            let mut tx = effect.ledger.begin().await?;
            let query = tx
                .query_as(include_str!("../../sql/grants_differ.sql"))
                .bind(&source.scope.tenant)
                .bind(listing.created_at);
            let query = query
                .bind(column(&subscriptions, |(id, _)| id.as_str()))
                .bind(column(&subscriptions, |(_, state)| state.clone()));
            for row in query.fetch_all(&mut *tx).await? {
                self.add(Kind::EntitlementDiffers, &source.name, Some(effect), row);
            }
        }
        Ok(())
    }
}
