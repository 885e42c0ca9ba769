use admin::{
    effects::Note,
    query::Page,
    replays::{Replay, Request, Sample},
};
use envelope::ReplayId;

use super::{
    Client, Why,
    look::Selection,
    output::{confirm, line, table, text, time},
};

#[derive(clap::Args)]
pub struct Start {
    #[command(flatten)]
    selection: Selection,
    /// Only this effect, which then also takes events from before it was added. It can be repeated.
    #[arg(long = "effect", value_name = "EFFECT")]
    effects: Vec<String>,
    /// Only show what would happen
    #[arg(long)]
    dry_run: bool,
    /// Skip the preview and the question
    #[arg(long, short, conflicts_with = "dry_run")]
    yes: bool,
    #[command(flatten)]
    why: Why,
}

impl Start {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let run = async |request: &Request| {
            let replay = follow(client, client.post::<Replay>(&["replays"], request).await?.id).await?;
            client.show(&replay, print);
            anyhow::Ok(replay)
        };
        let mut request =
            Request { filter: self.selection.into(), effects: self.effects, note: self.why.note, ..Request::default() };
        if !self.yes {
            let preview = run(&Request { dry_run: true, ..request }).await?;
            if self.dry_run || !confirm("Run this replay?")? {
                return Ok(self.dry_run);
            }
            // The preview's own times, so that nothing runs that it did not show.
            request = Request { dry_run: false, ..preview.request };
        }
        Ok(run(&request).await?.state == "done")
    }
}

/// Waits for a replay's end, and tells of its progress on standard error.
pub(super) async fn follow(client: &Client, id: ReplayId) -> anyhow::Result<Replay> {
    let progress = |Replay { state, progress, .. }: &Replay| {
        let waiting = progress.waiting.as_ref().map(|why| format!("; waiting: {why}")).unwrap_or_default();
        let news = format!("{} of {} events{waiting}", progress.handled + progress.expired, progress.total);
        (state == "running").then(|| format!("{news} (stop it with `hooklatch replays --cancel {id}`)"))
    };
    client.follow(&["replays", &id.to_string()], progress).await
}

pub(super) fn print(replay: &Replay) {
    let (progress, what) =
        (&replay.progress, if replay.request.dry_run { "Preview, which changed nothing" } else { "Replay" });
    line(&format!(
        "{what}: {}. {} of {} events planned again; {} have expired payloads.",
        replay.state, progress.handled, progress.total, progress.expired
    ));
    let row = |(effect, counts): (&String, &std::collections::BTreeMap<String, i64>)| {
        let sum =
            |verdicts: &[&str]| verdicts.iter().filter_map(|verdict| counts.get(*verdict)).sum::<i64>().to_string();
        [
            effect.clone(),
            sum(&["added", "replaced", "redone"]),
            sum(&["finished"]),
            sum(&["blocked"]),
            sum(&["in_doubt", "underway"]),
            sum(&["closed"]),
            sum(&["skipped"]),
        ]
    };
    table(
        ["EFFECT", "TO FIRE", "ALREADY DONE", "BLOCKED", "LEFT ALONE", "CLOSED", "SKIPPED"],
        progress.verdicts.iter().map(row),
    );
    if !progress.samples.is_empty() {
        line("");
        let row = |sample: &Sample| {
            [
                sample.effect.clone(),
                sample.rule.clone(),
                sample.event_id.clone(),
                sample.verdict.clone(),
                text(&sample.reason),
            ]
        };
        table(["EFFECT", "RULE", "EVENT", "VERDICT", "REASON"], progress.samples.iter().map(row));
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Stop this replay
    #[arg(long, value_name = "ID")]
    cancel: Option<ReplayId>,
    #[command(flatten)]
    why: Why,
}

impl List {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        if let Some(id) = self.cancel {
            client.post::<()>(&["replays", &id.to_string(), "cancel"], &Note { note: self.why.note }).await?;
        }
        let row = |replay: &Replay| {
            let Replay { id, state, actor, request, progress, .. } = replay;
            let (kind, events) = (
                if request.dry_run { "preview" } else { "replay" },
                format!("{} of {}", progress.handled, progress.total),
            );
            [
                id.to_string(),
                time(replay.created_at),
                kind.into(),
                state.clone(),
                events,
                format!("{actor}: {}", request.note),
            ]
        };
        let page = client.get(&["replays"], &()).await?;
        client.show(&page, |page: &Page<Replay>| {
            table(["ID", "STARTED", "KIND", "STATE", "EVENTS", "BY"], page.items.iter().map(row))
        });
        Ok(true)
    }
}
