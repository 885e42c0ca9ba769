//! Some of the inbox's events, for a search, a replay or a reconciliation.

use envelope::EventKey;
use ledger::{
    Transaction,
    search::{Field, History, Periods, Search, Term},
};
use uuid::Uuid;

use crate::{
    Admin, Result,
    events::{Event, Filter},
    query::{At, Conditions},
};

const COLUMNS: &str =
    "select event_key, event_id, event_type, source, account, object_id, received_at, occurred_at, cause_key, fingerprint,
    coalesce(accepted_id, delivery_id) as payload_id,
    1 + (select count(*) from {schema}.later_deliveries d where d.event_key = e.event_key) as deliveries ";

/// An event is selected if it meets every condition that is given.
#[derive(Default)]
pub(crate) struct Selection {
    pub keys: Vec<EventKey>,
    /// Those of `keys`, if they are known.
    pub slots: Vec<Uuid>,
    /// Only the facts that these events have caused.
    pub causes: Vec<EventKey>,
    pub event_id: Option<String>,
    pub object_id: Option<String>,
    pub account: Option<String>,
    /// `*` is a wildcard.
    pub event_type: Option<String>,
    /// Its name in keys.
    pub source: Option<String>,
    /// When it was received, both ends included.
    pub window: (Option<At>, Option<At>),
}

impl Selection {
    pub fn of(admin: &Admin, filter: &Filter) -> Result<Self> {
        let time = |text: &Option<String>| text.as_deref().map(At::parse).transpose();
        Ok(Self {
            event_id: filter.event_id.clone(),
            object_id: filter.object_id.clone(),
            account: filter.account.clone(),
            event_type: filter.event_type.clone(),
            source: filter.source.as_deref().map(|name| admin.source_key(name)),
            window: (time(&filter.since)?, time(&filter.until)?),
            ..Self::default()
        })
    }

    pub async fn newest(&self, tx: &mut Transaction, after: Option<(At, Uuid)>, limit: i64) -> Result<Vec<Event>> {
        self.page(tx, after, true, limit).await
    }

    pub async fn oldest(&self, tx: &mut Transaction, after: Option<(At, Uuid)>, limit: i64) -> Result<Vec<Event>> {
        self.page(tx, after, false, limit).await
    }

    pub async fn count(&self, tx: &mut Transaction) -> Result<i64> {
        const COUNT: &str = "select count(*) ";
        if !self.slots.is_empty() {
            return Ok(self.by_slot(COUNT, tx).fetch::<(i64,)>(tx).await?[0].0);
        }
        let (mut search, mut count) = (self.search(tx, self.window, false).await?, 0);
        while let Some(periods) = search.next(tx).await? {
            let mut query = self.in_periods(COUNT, tx, periods);
            query.0.push(" offset 0) e");
            count += query.fetch::<(i64,)>(tx).await?[0].0;
        }
        Ok(count)
    }

    async fn page(
        &self,
        tx: &mut Transaction,
        after: Option<(At, Uuid)>,
        is_newest_first: bool,
        limit: i64,
    ) -> Result<Vec<Event>> {
        const ORDER: (&str, &str) = ("received_at", "event_key");
        if !self.slots.is_empty() {
            let mut query = self.by_slot(COLUMNS, tx);
            query.beyond(ORDER, after, is_newest_first, limit);
            return query.fetch(tx).await;
        }
        let ((since, until), reached) = (self.window, after.map(|(at, _)| at));
        let (window, direction) = match is_newest_first {
            true => ((since, [until, reached].into_iter().flatten().min()), "desc"),
            false => ((since.max(reached), until), "asc"),
        };
        let (mut search, mut events) = (self.search(tx, window, is_newest_first).await?, Vec::new());
        while let left @ 1.. = limit - events.len() as i64
            && let Some(periods) = search.next(tx).await?
        {
            let mut query = self.in_periods(COLUMNS, tx, periods);
            query.beyond(ORDER, after, is_newest_first, left);
            query.0.push(format!(") e order by place, received_at {direction}, event_key {direction} limit {left}"));
            events.extend(query.fetch(tx).await?);
        }
        Ok(events)
    }

    /// It goes by the condition that is likely to fit the fewest events.
    async fn search(
        &self,
        tx: &mut Transaction,
        (since, until): (Option<At>, Option<At>),
        is_newest_first: bool,
    ) -> Result<Search> {
        let term = |field, value: &Option<String>| value.as_deref().map(|value| Term::text(field, value));
        let term = (term(Field::EventId, &self.event_id))
            .or(term(Field::ObjectId, &self.object_id))
            .or(term(Field::Account, &self.account))
            .or(term(Field::Type, &self.event_type.clone().filter(|glob| !glob.contains('*'))))
            .or(term(Field::Source, &self.source));
        let keys = self.keys.iter().map(|key| Term::key(**key));
        let keys = Vec::from_iter(keys.chain(self.causes.iter().copied().map(Term::cause)));
        let terms = if keys.is_empty() { term.as_slice() } else { &keys };
        Ok(Search::new(tx, History::Inbox, terms, (since.map(At::time), until.map(At::time)), is_newest_first).await?)
    }

    fn by_slot(&self, select: &'static str, tx: &Transaction) -> Conditions {
        let mut query = Conditions::new(select, tx.schema());
        query.0.push(format!("from {}.claimed_events e where true", tx.schema()));
        query.and("slot = any (?)", Some(self.slots.clone()));
        self.restrict(query)
    }

    /// The caller closes the subquery, and names it `e`.
    fn in_periods(&self, select: &'static str, tx: &Transaction, periods: Periods) -> Conditions {
        let mut query = Conditions::new(select, tx.schema());
        query.0.push("from unnest(").push_bind(periods.starts).push(", ").push_bind(periods.ends).push(format!(
            ") with ordinality as period (start, finish, place),
             lateral (select * from {}.event_history where received_at >= start and received_at < finish",
            tx.schema()
        ));
        self.restrict(query)
    }

    fn restrict(&self, mut query: Conditions) -> Conditions {
        let like = |glob: &str| {
            ledger::clean(glob).replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_").replace('*', "%")
        };
        query.equals("event_id", self.event_id.as_deref()).equals("object_id", self.object_id.as_deref());
        query.equals("account", self.account.as_deref()).equals("source", self.source.as_deref());
        query.and("event_type like ?", self.event_type.as_deref().map(like));
        query.and("event_key = any (?)", Some(self.keys.clone()).filter(|keys| !keys.is_empty()));
        query.and("cause_key = any (?)", Some(self.causes.clone()).filter(|keys| !keys.is_empty()));
        query.and("received_at >= ?", self.window.0).and("received_at <= ?", self.window.1);
        query
    }
}
