//! `backfill`, `reconcile` and `erase`.

use std::time::Duration;

use admin::{
    effects::Note,
    query::Page,
    recovery::{
        backfills::{Fetch, Order},
        differences::{Difference, Kind},
        erasure::{Erased, Erasure},
        reconciliations::{Comparison, Repair, Report},
    },
};
use envelope::Key;

use super::{
    Client, Why,
    output::{confirm, line, table, text, time},
    replay,
};

#[derive(clap::Args)]
pub struct Backfill {
    /// Without it, the backfills are listed
    #[arg(long)]
    source: Option<String>,
    /// The events since: 2h, 7d or a date
    #[arg(long, value_name = "TIME", requires = "source")]
    since: Option<String>,
    #[arg(long, value_name = "TIME", requires = "since")]
    until: Option<String>,
    /// The current subscriptions instead. They set state, and send no mail.
    #[arg(long, requires = "source", conflicts_with = "since")]
    objects: bool,
    /// An effect that is to take events from before it was added. It can be repeated.
    #[arg(long = "effect", value_name = "EFFECT", requires = "since")]
    effects: Vec<String>,
    /// Stop this backfill
    #[arg(long, value_name = "ID", conflicts_with = "source")]
    cancel: Option<Key>,
    #[command(flatten)]
    why: Why,
}

impl Backfill {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let Self { source, since, until, objects, effects, cancel, why: Why { note } } = self;
        let Some(source) = source else {
            if let Some(id) = cancel {
                client.post::<()>(&["backfills", &id.to_string(), "cancel"], &Note { note }).await?;
            }
            client.show(&client.get(&["backfills"], &()).await?, |page: &Page<Fetch>| print_fetches(&page.items));
            return Ok(true);
        };
        let started: Fetch =
            client.post(&["backfills"], &Order { source, since, until, objects, effects, note }).await?;
        let fetch = follow(client, started.id).await?;
        client.show(&fetch, |fetch| print_fetches(std::slice::from_ref(fetch)));
        Ok(fetch.state == "done")
    }
}

fn print_fetches(fetches: &[Fetch]) {
    let row = |fetch: &Fetch| {
        let Fetch { id, source, state, seen, missing, .. } = fetch;
        let kind = format!("{} of {}", fetch.purpose, if fetch.objects { "objects" } else { "events" });
        [
            id.to_string(),
            time(fetch.created_at),
            source.clone(),
            kind,
            state.clone(),
            seen.to_string(),
            missing.to_string(),
            text(&fetch.error),
        ]
    };
    table(["ID", "STARTED", "SOURCE", "KIND", "STATE", "LISTED", "NEW", "LAST ERROR"], fetches.iter().map(row));
}

/// Waits for a fetch's end, and tells of its progress on standard error.
async fn follow(client: &Client, id: Key) -> anyhow::Result<Fetch> {
    let progress = |fetch: &Fetch| {
        let news = match &fetch.error {
            Some(error) => format!("{error}; it tries again at {}", time(fetch.due_at)),
            None if fetch.due_at == fetch.created_at => "waiting for `hooklatch serve fetcher`".to_owned(),
            None => format!("{} listed, {} new", fetch.seen, fetch.missing),
        };
        (fetch.state == "running")
            .then(|| format!("{}: {news} (stop it with `hooklatch backfill --cancel {id}`)", fetch.source))
    };
    client.follow(&["backfills", &id.to_string()], progress).await
}

#[derive(clap::Args)]
pub struct Reconcile {
    /// 2h, 7d or a date
    #[arg(long, value_name = "TIME", default_value = "24h")]
    since: String,
    /// [default: 1m, as newer events may be on their way]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    #[arg(long)]
    source: Option<String>,
    /// Backfill or replay just the differences
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    why: Why,
}

impl Reconcile {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let comparison = Comparison { since: self.since, until: self.until, source: self.source };
        let mut report: Report = client.post(&["reconciliations"], &comparison).await?;
        let id = report.id.to_string();
        if !report.is_complete {
            for listing in &report.listings {
                follow(client, listing.id).await?;
            }
            report = client.get(&["reconciliations", &id], &()).await?;
        }
        client.show(&report, print_report);
        let is_listed = report.listings.iter().all(|listing| listing.state == "done");
        if !self.repair || report.differences.is_empty() {
            return Ok(is_listed && report.differences.is_empty());
        }

        let repair: Repair = client.post(&["reconciliations", &id, "repair"], &Note { note: self.why.note }).await?;
        for id in &repair.backfills {
            follow(client, *id).await?;
        }
        for id in &repair.replays {
            replay::follow(client, *id).await?;
        }
        // The consumers need a moment. Comparing with the same listing again costs the provider nothing.
        for _ in 0..30 {
            report = client.get(&["reconciliations", &id], &()).await?;
            if report.differences.iter().all(|difference| difference.kind == Kind::Unfinished) {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let (backfills, replays, left) = (repair.backfills.len(), repair.replays.len(), report.differences.len());
        eprintln!(
            "Ran {backfills} backfills and {replays} replays; {left} differences remain. See `actions` and `quarantine` for those."
        );
        Ok(is_listed && left == 0)
    }
}

fn print_report(report: &Report) {
    line(&format!("Differences from {} to {}:", time(report.since), time(report.until)));
    let row = |Difference { kind, source, id, effect, detail, .. }: &Difference| {
        [
            serde_json::json!(kind).as_str().unwrap_or_default().replace('_', " "),
            source.clone(),
            id.clone(),
            text(effect),
            detail.clone(),
        ]
    };
    table(["DIFFERENCE", "SOURCE", "ID", "EFFECT", "DETAIL"], report.differences.iter().map(row));
    for listing in report.listings.iter().filter(|listing| listing.state != "done") {
        line(&format!("{} could not be listed to its end: {}", listing.source, text(&listing.error)));
    }
    if report.is_cut {
        line("There are more. Repair these, or compare a shorter time.");
    }
    if !report.unlisted.is_empty() {
        line(&format!(
            "Not compared with a provider, for want of an API that lists events: {}",
            report.unlisted.join(", ")
        ));
    }
}

#[derive(clap::Args)]
pub struct Erase {
    /// The provider's ID for the person, such as cus_123
    #[arg(long, value_name = "ID")]
    subject: String,
    /// Needed if there are several tenants or providers
    #[arg(long)]
    source: Option<String>,
    /// Only show what would be erased
    #[arg(long)]
    dry_run: bool,
    /// Skip the preview and the question
    #[arg(long, short, conflicts_with = "dry_run")]
    yes: bool,
    #[command(flatten)]
    why: Why,
}

impl Erase {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let run = async |dry_run| {
            let request = Erasure {
                subject: self.subject.clone(),
                source: self.source.clone(),
                dry_run,
                note: self.why.note.clone(),
            };
            client.show(&client.post(&["erasures"], &request).await?, |erased: &Erased| {
                line(&format!("{} {} events.", if dry_run { "This would erase" } else { "Erased" }, erased.events));
                let rows = erased.rows.iter().flat_map(|(ledger, rows)| {
                    rows.iter().map(|(what, count)| [ledger.clone(), what.clone(), count.to_string()])
                });
                table(["LEDGER", "WHAT", "ROWS"], rows);
                erased.remains.iter().for_each(|rest| line(rest));
            });
            anyhow::Ok(true)
        };
        if !self.yes && run(true).await? && (self.dry_run || !confirm("Erase this? It cannot be undone.")?) {
            return Ok(self.dry_run);
        }
        run(false).await
    }
}
