//! `status`, `events` and `explain`.

use std::{collections::HashSet, time::Duration};

use admin::{
    actions::Action,
    chain::Link,
    events::{Event, Filter},
    explain::Explanation,
    quarantine,
    query::Page,
    status,
};
use anyhow::bail;

use super::{
    Client,
    output::{self, age, line, table, text, time},
};

#[derive(clap::Args)]
pub struct Status {
    /// The time to count deliveries from
    #[arg(long, default_value = "24h")]
    since: String,
    /// Exit 1 if anything needs attention
    #[arg(long)]
    check: bool,
}

impl Status {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let status: status::Status = client.get(&["status"], &[("since", &self.since)]).await?;
        client.show(&status, print_status);
        Ok(!(self.check && status.needs_attention))
    }
}

fn print_status(status: &status::Status) {
    let source = |source: &status::Source| {
        let rate = format!("{:.1}%", 100.0 * source.duplicates as f64 / source.deliveries.max(1) as f64);
        [
            source.name.clone(),
            source.deliveries.to_string(),
            rate,
            source.quarantined.to_string(),
            age(source.last_seen),
        ]
    };
    table(["SOURCE", "DELIVERIES", "DUPLICATES", "QUARANTINED", "LAST SEEN"], status.sources.iter().map(source));
    line("");

    let consumers = || [&status.inbox].into_iter().chain(&status.effects);
    let consumer = |consumer: &status::Consumer| {
        let count = |state| {
            if consumer.unreachable.is_some() {
                "?".into()
            } else {
                consumer.states.get(state).copied().unwrap_or_default().to_string()
            }
        };
        let [pending, running, unknown, held, dead] = ["pending", "running", "unknown", "held", "dead"].map(count);
        let lag = consumer.lag_messages.map_or_else(|| "?".into(), |lag| lag.to_string());
        [
            consumer.name.clone(),
            lag,
            age(consumer.lag_since),
            pending,
            running,
            unknown,
            held,
            dead,
            age(consumer.oldest_waiting),
        ]
    };
    table(
        ["CONSUMER", "LAG", "BEHIND", "PENDING", "RUNNING", "UNKNOWN", "HELD", "DEAD", "OLDEST WAITING"],
        consumers().map(consumer),
    );

    status.stream_risks.iter().for_each(|risk| line(&format!("The broker can lose events: {risk}")));
    for source in status.sources.iter().filter(|source| source.is_silent) {
        line(&format!("{}: silent for longer than its `silent_after`; see `hooklatch reconcile`", source.name));
    }
    for consumer in consumers() {
        consumer.restores.iter().for_each(|restore| print_restore(&consumer.name, restore));
        if consumer.is_unverified {
            line(&format!(
                "{}: PostgreSQL has restarted or been restored, so it waits until it has compared its ledger with the stream; if this lasts, see its /readyz",
                consumer.name
            ));
        }
    }
    for status::Consumer { name, unreachable, lag_messages, pauses, gaps, pruning_failure, overdue_erasures, .. } in
        consumers()
    {
        unreachable.iter().for_each(|error| line(&format!("{name}: unreachable: {error}")));
        if lag_messages.is_none() {
            line(&format!("{name}: the broker did not give its lag"));
        }
        pauses.iter().for_each(|pause| {
            line(&format!("{name}: paused for {} by the {}: {}", age(Some(pause.since)), pause.kind, pause.reason))
        });
        pruning_failure
            .iter()
            .for_each(|failure| line(&format!("{name}: pruning fails, so its ledger is growing: {failure}")));
        if *overdue_erasures > 0 {
            line(&format!(
                "{name}: {overdue_erasures} erasures are not finished; see that it runs, and `erase` again for the error"
            ));
        }
        for gap in gaps {
            let remedy = format!("; fill it with `hooklatch replay --effect {name} --since {}`", time(gap.after));
            let remedy =
                if std::ptr::eq(gaps, &status.inbox.gaps) { "; have the provider send those again" } else { &remedy };
            line(&format!(
                "{name}: gap ({}, {} messages) from {} to {}{remedy}",
                gap.kind,
                text(&gap.messages),
                time(gap.after),
                time(gap.before)
            ));
        }
    }
}

fn print_restore(name: &str, restore: &status::Restore) {
    let status::Restore { events, finished_actions, decisions, in_doubt, lost_imports, .. } = restore;
    let parts = [
        (true, format!("{events} events were read again")),
        (*finished_actions > 0, format!("{finished_actions} actions were found to be finished")),
        (*decisions > 0, format!("{decisions} decisions were read back")),
        (*in_doubt > 0, format!("{in_doubt} actions are in doubt (see `hooklatch actions --reason forgotten`)")),
        (*lost_imports > 0, format!("{lost_imports} imports of links have to be run again")),
        (restore.is_beyond_stream, "the stream did not reach back far enough".into()),
        (restore.finished_at.is_none(), "it is still recovering".into()),
        (restore.finished_at.is_some(), "run `hooklatch acknowledge` when you have looked".into()),
    ];
    let parts = Vec::from_iter(parts.into_iter().filter(|(applies, _)| *applies).map(|(_, part)| part));
    line(&format!("{name}: its ledger was restored to about {}: {}", time(restore.restored_to), parts.join("; ")));
}

/// Times are how long ago, such as 2h, or a date or time in UTC.
#[derive(clap::Args)]
pub(super) struct Selection {
    /// The provider's ID of the event
    #[arg(long, visible_alias = "id")]
    event: Option<String>,
    /// The ID of the event's object
    #[arg(long)]
    object: Option<String>,
    /// The event's type; * is a wildcard
    #[arg(long = "type", value_name = "TYPE")]
    event_type: Option<String>,
    #[arg(long)]
    source: Option<String>,
    #[arg(long)]
    account: Option<String>,
    /// Received since: 2h, 7d, 2026-09-21 or 2026-09-21T14:00:00Z
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

impl From<Selection> for Filter {
    fn from(Selection { event, object, event_type, source, account, since, until }: Selection) -> Self {
        Self {
            event_id: event,
            object_id: object,
            event_type,
            source,
            account,
            since,
            until,
            cursor: None,
            limit: None,
        }
    }
}

#[derive(clap::Args)]
pub struct Events {
    #[command(flatten)]
    selection: Selection,
    #[arg(long, default_value_t = 50)]
    limit: i64,
    /// Go on from an earlier page
    #[arg(long)]
    cursor: Option<String>,
    /// Keep printing new events, one to a line
    #[arg(long, short, conflicts_with = "cursor")]
    follow: bool,
}

fn row(event: &Event) -> [String; 6] {
    [
        time(event.received_at),
        event.source.clone(),
        event.event_id.clone(),
        text(&event.event_type),
        text(&event.object_id),
        event.deliveries.to_string(),
    ]
}

impl Events {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let mut filter = Filter { limit: Some(self.limit), cursor: self.cursor, ..self.selection.into() };
        if !self.follow {
            client.show(&client.get(&["events"], &filter).await?, |page: &Page<Event>| {
                table(["RECEIVED", "SOURCE", "EVENT", "TYPE", "OBJECT", "DELIVERIES"], page.items.iter().map(row));
                page.next.iter().for_each(|cursor| eprintln!("More with --cursor {cursor}"));
            });
            return Ok(true);
        }
        // The inbox records events a little out of order, so each look overlaps the last.
        let (mut shown, mut first) = (HashSet::new(), Some(self.limit.max(0) as usize));
        filter.limit = Some(500);
        loop {
            let page: Page<Event> = client.get(&["events"], &filter).await?;
            let new = Vec::from_iter(
                page.items.iter().filter(|event| !shown.contains(&event.event_key)).take(first.unwrap_or(usize::MAX)),
            );
            if first.take().is_none() && new.len() == 500 {
                eprintln!("(events come faster than 500 a second; some are left out)");
            }
            for event in new.into_iter().rev() {
                if client.wants_json {
                    output::raw(&serde_json::to_string(event)?)
                } else {
                    line(&row(event).join("  "))
                }
            }
            shown = page.items.iter().map(|event| event.event_key).collect();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

#[derive(clap::Args)]
pub struct Explain {
    /// The provider's ID of the event, or of its object
    event_id: String,
    #[arg(long)]
    source: Option<String>,
}

impl Explain {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let (id, source) = (Some(self.event_id.clone()), || Filter {
            source: self.source.clone(),
            limit: Some(20),
            ..Filter::default()
        });
        let mut page: Page<Event> = client.get(&["events"], &Filter { event_id: id.clone(), ..source() }).await?;
        if page.items.is_empty() {
            page = client.get(&["events"], &Filter { object_id: id.clone(), ..source() }).await?;
        }
        if page.items.is_empty() {
            let kept: Page<quarantine::Entry> =
                client.get(&["quarantine"], &quarantine::Filter { event_id: id, ..Default::default() }).await?;
            if kept.items.is_empty() {
                bail!(
                    "the inbox has no event or object with this ID: it never got a 200, the inbox is behind, or its history has expired"
                );
            }
            let print = |entry: &quarantine::Entry| {
                line(&format!("{}  quarantined, so no effect acted on it: {}", time(entry.received_at), entry.reason))
            };
            client.show(&serde_json::json!({ "events": [], "quarantine": kept.items }), |_| {
                kept.items.iter().for_each(print)
            });
            return Ok(true);
        }
        let mut stories = Vec::<Explanation>::new();
        for event in page.items.iter().rev() {
            stories.push(client.get(&["events", &event.event_key.to_string()], &()).await?);
        }
        client.show(&serde_json::json!({ "events": stories }), |_| stories.iter().for_each(print_explanation));
        Ok(true)
    }
}

/// The event, and below it what each effect has made of it.
fn link_rows(Link { event, depth, effects }: &Link) -> Vec<[String; 4]> {
    let (indent, blank) = ("> ".repeat(*depth), String::new);
    let title = format!("{indent}{} from {}", text(&event.event_type), event.source);
    let (mut rows, indent) = (vec![[title, blank(), blank(), event.event_id.clone()]], format!("{indent}- "));
    for answer in effects {
        rows.extend(answer.actions.iter().map(|action| action_row(&indent, action)));
        let without_action =
            || [format!("{indent}{}", answer.effect), answer.outcome.clone(), blank(), answer.summary.clone()];
        rows.extend(answer.actions.is_empty().then(without_action));
    }
    rows
}

fn action_row(indent: &str, action: &Action) -> [String; 4] {
    let item = action.item.as_ref().map(|item| format!(", item {item}")).unwrap_or_default();
    [
        format!("{indent}{}, rule {}{item}", action.effect, action.rule),
        action.state.clone(),
        action.due_at.map(time).unwrap_or_default(),
        action.reason.clone().or(action.destination_id.clone()).unwrap_or_default(),
    ]
}

fn print_explanation(story: &Explanation) {
    let event = &story.event;
    line(&format!(
        "{} {} from {}, object {}",
        event.event_id,
        text(&event.event_type),
        event.source,
        text(&event.object_id)
    ));
    story.trace_url.as_ref().or(story.trace_id.as_ref()).iter().for_each(|trace| line(&format!("Trace: {trace}")));
    story.warnings.iter().for_each(|warning| line(&format!("Warning: {warning}")));
    line("");
    table(
        ["EFFECT", "OUTCOME", "WHY"],
        story.effects.iter().map(|answer| [answer.effect.clone(), answer.outcome.clone(), answer.summary.clone()]),
    );
    line("");
    let actions = Vec::from_iter(story.effects.iter().flat_map(|answer| &answer.actions));
    if !story.chain.is_empty() {
        table(["CHAIN", "STATE", "DUE", "WHY"], story.chain.iter().flat_map(link_rows));
        line("");
    } else if story.effects.iter().any(|answer| answer.actions.len() > 1) {
        table(["ACTION", "STATE", "DUE", "WHY"], actions.iter().map(|action| action_row("", action)));
        line("");
    }
    let step = |entry: &admin::explain::Entry| {
        [
            format!("{:.3}", entry.at.time()),
            entry.by.clone(),
            entry.step.clone(),
            entry.outcome.clone(),
            entry.detail.clone().unwrap_or_default(),
        ]
    };
    table(["TIME", "BY", "STEP", "OUTCOME", "DETAIL"], story.timeline.iter().map(step));
    for action in actions.iter().filter(|action| action.finished_at.is_none()) {
        line(&format!("Unfinished: action {} of {}", action.key, action.effect));
    }
    line("");
}
