//! Moves replays on, a page at a time. The next page goes only once every effect has planned the last, so a live
//! event never waits behind more than one page. All state is in the replay's row, so any replica can take any step,
//! and a page that goes twice meets the replay's own receipts.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use envelope::{Envelope, EventKey, Origin, ReplayId};
use jiff::Timestamp;
use ledger::{Transaction, effect::queue, inbox::payloads};
use serde::{Deserialize, Serialize};
use stream::Publisher;
use telemetry::{Shutdown, trace::Traced};
use uuid::Uuid;

use super::{Powers, Replay, Sample};
use crate::{Admin, Effect, Error, Result, error::promptly, events::Event, query::At};

const PAGE: i64 = 200;
/// A page has one deadline at the broker, and one that always missed it would be sent for ever.
const PAGE_BYTES: usize = 1 << 20;
const SAMPLES: usize = 20;

/// After this, a page that an effect has not planned and is not going to get is sent again.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Place {
    powers: Powers,
    /// The last event of the last page that every effect has planned.
    after: Option<(At, Uuid)>,
    page: Option<Page>,
}

#[derive(Serialize, Deserialize)]
struct Page {
    /// Each event's key and ID.
    sent: BTreeMap<EventKey, String>,
    sent_at: Timestamp,
    expired: i64,
    last: (At, Uuid),
}

impl Place {
    pub fn new(powers: Powers) -> Self {
        Self { powers, ..Self::default() }
    }
}

pub(crate) async fn run(admin: Arc<Admin>, shutdown: Shutdown) {
    let publisher = Publisher::new(admin.stream.clone());
    let run = async {
        loop {
            // A ledger that is down shows in the status.
            tokio::time::sleep(consumer::in_time(step(&admin, &publisher)).await.unwrap_or(Duration::from_secs(1)))
                .await;
        }
    };
    shutdown.run_until_cancelled(run).await;
}

/// Gives how long to wait.
async fn step(admin: &Admin, publisher: &Publisher) -> Result<Duration> {
    let mut tx = admin.inbox.begin().await?;
    let next = tx.query_as::<Replay>(
        "select id, created_at, finished_at, state, actor, request, progress from {schema}.replays
         where state = 'running' order by stepped_at limit 1 for update skip locked",
    );
    let Some(mut replay) = next.fetch_optional(&mut *tx).await? else { return Ok(Duration::from_millis(300)) };

    replay.progress.waiting =
        promptly(advance(admin, publisher, &mut tx, &mut replay)).await.err().map(|error| error.to_string());
    let save = tx.query("update {schema}.replays set state = $2, finished_at = $3, progress = $4, stepped_at = clock_timestamp() where id = $1");
    let progress = ledger::clean_json(serde_json::json!(replay.progress));
    save.bind(replay.id).bind(&replay.state).bind(replay.finished_at).bind(progress).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok(Duration::from_millis(if replay.progress.waiting.is_some() { 250 } else { 20 }))
}

async fn advance(admin: &Admin, publisher: &Publisher, inbox: &mut Transaction, replay: &mut Replay) -> Result<()> {
    // While the inbox is being upgraded, it does not show all of its events.
    ledger::manifest::current(inbox).await?;
    // A name that this replica does not know must stop it: left out, it could leave none, which means every effect.
    let names = &replay.request.effects;
    names.iter().try_for_each(|name| admin.effect(name).map(drop))?;
    let effects =
        Vec::from_iter(admin.effects.iter().filter(|effect| names.is_empty() || names.contains(&effect.name.name)));
    if let Some(page) = &replay.progress.place.page {
        let (keys, is_late) = (Vec::from_iter(page.sent.keys().copied()), Timestamp::now() > page.sent_at + PATIENCE);
        let mut results = Vec::new();
        for effect in effects.iter().copied() {
            match read_page(effect, replay.id, &keys).await? {
                Some(result) => results.push((effect, result)),
                None if !is_late => return Ok(()),
                None if admin.stream.backlog(&effect.consumer()).await.is_ok_and(|backlog| backlog.messages == 0) => {
                    replay.progress.place.page = None;
                    return Ok(());
                }
                None => {
                    return Err(Error::Unavailable(format!("the effect {} is behind or stopped", effect.name.name)));
                }
            }
        }
        results.into_iter().for_each(|(effect, result)| add_result(replay, effect, result));
        let progress = &mut replay.progress;
        if let Some(page) = progress.place.page.take() {
            (progress.handled, progress.expired) =
                (progress.handled + page.sent.len() as i64, progress.expired + page.expired);
            progress.place.after = Some(page.last);
        }
    }

    replay.progress.place.page = send_page(admin, publisher, inbox, replay, &effects).await?;
    if replay.progress.place.page.is_none() {
        close_gaps(replay, &effects).await?;
        (replay.state, replay.finished_at) = ("done".into(), Some(Timestamp::now().into()));
    }
    Ok(())
}

/// The verdicts on a page, and how many of its events were skipped. Nothing until the effect has planned all of it.
async fn read_page(effect: &Effect, id: ReplayId, events: &[EventKey]) -> Result<Option<(Vec<Sample>, i64)>> {
    let mut tx = effect.ledger.begin().await?;
    let counts = tx.query_as(
        "select count(*), count(skipped) from {schema}.replay_receipts where event_key = any ($2) and replay_id = $1",
    );
    let (planned, skipped): (i64, i64) = counts.bind(id).bind(events).fetch_one(&mut *tx).await?;
    if planned < events.len() as i64 {
        return Ok(None);
    }
    let verdicts = tx.query_as("select event_key, rule, verdict, reason from {schema}.replay_actions where event_key = any ($2) and replay_id = $1");
    Ok(Some((verdicts.bind(id).bind(events).fetch_all(&mut *tx).await?, skipped)))
}

fn add_result(replay: &mut Replay, effect: &Effect, (actions, skipped): (Vec<Sample>, i64)) {
    let progress = &mut replay.progress;
    let counts = progress.verdicts.entry(effect.name.name.clone()).or_default();
    if skipped > 0 {
        *counts.entry("skipped".into()).or_default() += skipped;
    }
    for action in actions {
        *counts.entry(action.verdict.clone()).or_default() += 1;
        if progress.samples.len() < SAMPLES && !matches!(action.verdict.as_str(), "finished" | "underway") {
            let event_id = progress
                .place
                .page
                .as_ref()
                .and_then(|page| page.sent.get(&action.event_key))
                .cloned()
                .unwrap_or_default();
            progress.samples.push(Sample { effect: effect.name.name.clone(), event_id, ..action });
        }
    }
}

/// Nothing once there are no more events.
async fn send_page(
    admin: &Admin,
    publisher: &Publisher,
    inbox: &mut Transaction,
    replay: &Replay,
    effects: &[&Effect],
) -> Result<Option<Page>> {
    let (request, place) = (&replay.request, &replay.progress.place);
    let events = request.selection(admin, &place.powers)?.oldest(inbox, place.after, PAGE).await?;
    let Some(first) = events.first() else { return Ok(None) };

    let bytes = |id: &Uuid| id.as_bytes().to_vec().into();
    let options = envelope::Replay {
        id: bytes(&replay.id),
        effects: effects.iter().filter(|_| !request.effects.is_empty()).map(|effect| effect.name.key.clone()).collect(),
        dry_run: request.dry_run,
        replaces_version: place.powers.replaces_version,
        only: place.powers.only.iter().map(|key| bytes(key)).collect(),
        redo: place.powers.redo.iter().map(|key| bytes(key)).collect(),
        redo_versions: place.powers.redo_versions.clone(),
    };
    let mut page = Page {
        sent: BTreeMap::new(),
        sent_at: Timestamp::now(),
        expired: 0,
        last: (first.received_at, *first.event_key),
    };
    let (mut outgoing, mut spans, mut size) = (Vec::new(), Vec::new(), 0);
    let mut payloads = payloads::Reader::default();
    for event in events {
        let stored = find_envelope(&mut payloads, inbox, effects, &event).await?;
        size += stored.as_ref().map_or(0, Envelope::payload_size);
        if size > PAGE_BYTES && !outgoing.is_empty() {
            break;
        }
        page.last = (event.received_at, *event.event_key);
        let Some(stored) = stored else {
            page.expired += 1;
            continue;
        };
        let original = stored.traceparent.clone();
        // An accepted version came later, but it is by the first that an effect's history of the event expires.
        let received_at = stored.received_at.min(envelope::nanoseconds(event.received_at.0.0).unwrap_or(i64::MAX));
        let mut envelope =
            Envelope { origin: Origin::Replay as i32, replay: Some(options.clone()), received_at, ..stored };
        spans.push(publisher.trace(&mut envelope, |span| span.linked_to([&*original])));
        outgoing.push(Publisher::encode(envelope));
        page.sent.insert(event.event_key, event.event_id);
    }
    let extent = admin.stream.inspect().await.map_err(|error| Error::Unavailable(error.to_string()))?;
    let size = outgoing.iter().map(|envelope| envelope.bytes.len() as u64).sum();
    if extent.fill.is_some_and(|fill| !has_room(fill, size, !request.event_keys.is_empty())) {
        let remedy = "it goes on when old events expire, or when you raise `stream.max_size` and migrate";
        return Err(Error::Unavailable(format!("the rest of the stream's space is kept for ingress; {remedy}")));
    }
    publisher.publish(outgoing).await.map_err(|error| Error::Unavailable(error.to_string()))?;
    Ok(Some(page))
}

/// A full stream refuses deliveries, so a replay leaves a quarter of it free. One for a few chosen events leaves a tenth.
fn has_room((used, most): (u64, u64), size: u64, is_of_chosen_events: bool) -> bool {
    used + size <= most - most / if is_of_chosen_events { 10 } else { 4 }
}

/// The inbox's copy, or after that has expired the one that an unfinished action keeps.
async fn find_envelope(
    payloads: &mut payloads::Reader,
    inbox: &mut Transaction,
    effects: &[&Effect],
    event: &Event,
) -> Result<Option<Envelope>> {
    let mut envelope = payloads.get(inbox, event.payload_id).await?;
    for effect in effects.iter().take(if envelope.is_none() { usize::MAX } else { 0 }) {
        envelope =
            envelope
                .or(queue::envelope_of_event(&mut effect.ledger.begin().await?, event.event_key, &event.event_id)
                    .await?);
    }
    Ok(envelope)
}

/// A real replay of everything in a gap's time has filled it, as far as the inbox has the events.
async fn close_gaps(replay: &Replay, effects: &[&Effect]) -> Result<()> {
    let (request, filter) = (&replay.request, &replay.request.filter);
    let narrows = [&filter.event_id, &filter.object_id, &filter.event_type, &filter.source, &filter.account];
    if request.dry_run
        || replay.progress.expired > 0
        || !request.event_keys.is_empty()
        || narrows.into_iter().any(Option::is_some)
    {
        return Ok(());
    }
    let [since, until] =
        [&filter.since, &filter.until].map(|time| time.as_deref().and_then(|time| At::parse(time).ok()));
    for effect in effects {
        let mut tx = effect.ledger.begin().await?;
        let close = tx.query("update {schema}.gaps set closed_at = now() where closed_at is null and coalesce($1 <= after, true) and $2 >= before");
        close.bind(since).bind(until).execute(&mut *tx).await?;
        tx.commit().await?;
    }
    Ok(())
}
