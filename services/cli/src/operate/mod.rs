//! The commands that work through the admin API.

mod client;
mod decide;
mod import;
mod look;
pub mod output;
mod recover;
mod replay;

use std::path::Path;

use admin::effects::{Acknowledged, Note};

use self::client::Client;
pub use self::client::DevAccess;

/// A command's own arguments, with those that all of these have.
#[derive(clap::Args)]
pub struct With<T: clap::Args> {
    #[command(flatten)]
    own: T,
    /// The admin API, for use away from the configuration. The token is then HOOKLATCH_TOKEN.
    #[arg(long, env = "HOOKLATCH_URL", hide_env_values = true)]
    url: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show how each source and effect is doing
    Status(With<look::Status>),
    /// Search events, or follow them live
    Events(With<look::Events>),
    /// Show what arrived for an event, what each effect did, and why
    Explain(With<look::Explain>),
    /// List actions: by default, those that need a person
    Actions(With<decide::Actions>),
    /// Decide about actions
    Resolve(With<decide::Resolve>),
    /// List, compare and resolve quarantined deliveries
    Quarantine(With<decide::Quarantine>),
    /// Have the effects plan stored events again
    Replay(With<replay::Start>),
    /// List replays, or cancel one
    Replays(With<replay::List>),
    /// Fetch from a provider's API what never arrived
    Backfill(With<recover::Backfill>),
    /// Compare the provider, the inbox and the effects; exits 1 on a difference
    Reconcile(With<recover::Reconcile>),
    /// Load business keys that an old system has acted on, or links to your own IDs
    Import(With<import::Arguments>),
    /// Remove a person's data from every ledger
    Erase(With<recover::Erase>),
    /// Stop an effect's attempts
    Pause(With<Named>),
    /// Let a paused effect go on
    Resume(With<Named>),
    /// Close the gaps of an effect or of `inbox` without a replay
    CloseGaps(With<Named>),
    /// Say that you have seen the restores of PostgreSQL that `status` reports
    Acknowledge(With<Why>),
}

#[derive(clap::Args)]
pub struct Named {
    effect: String,
    #[command(flatten)]
    why: Why,
}

#[derive(clap::Args)]
pub struct Why {
    /// Why, for the record
    #[arg(long, default_value = "from the command line, without a note")]
    note: String,
}

impl Command {
    /// Gives false if the answer is no.
    pub async fn run(self, config: &Path) -> anyhow::Result<bool> {
        macro_rules! run {
            ($with:ident $(, $argument:expr)*) => {{
                let client = Client::new(config, $with.url, $with.json)?;
                $with.own.run(&client $(, $argument)*).await
            }};
        }
        match self {
            Self::Status(with) => run!(with),
            Self::Events(with) => run!(with),
            Self::Explain(with) => run!(with),
            Self::Actions(with) => run!(with),
            Self::Resolve(with) => run!(with),
            Self::Quarantine(with) => run!(with),
            Self::Replay(with) => run!(with),
            Self::Replays(with) => run!(with),
            Self::Backfill(with) => run!(with),
            Self::Reconcile(with) => run!(with),
            Self::Import(with) => run!(with),
            Self::Erase(with) => run!(with),
            Self::Pause(with) => run!(with, "effects", "pause", "is paused"),
            Self::Resume(with) => run!(with, "effects", "resume", "is resumed"),
            Self::CloseGaps(with) => run!(with, "gaps", "close", "has no open gaps"),
            Self::Acknowledge(with) => acknowledge(&Client::new(config, with.url, with.json)?, with.own).await,
        }
    }
}

async fn acknowledge(client: &Client, Why { note }: Why) -> anyhow::Result<bool> {
    let done: Acknowledged = client.post(&["restores", "acknowledge"], &Note { note }).await?;
    client.show(&done, |done| match &done.consumers[..] {
        [] => output::line("No ledger has recovered from a restore that is still to be acknowledged."),
        names => output::line(&format!("Acknowledged the restore of {}.", names.join(", "))),
    });
    Ok(true)
}

impl Named {
    async fn run(self, client: &Client, resource: &str, verb: &str, done: &str) -> anyhow::Result<bool> {
        client.post::<()>(&[resource, &self.effect, verb], &Note { note: self.why.note }).await?;
        client.show(&serde_json::json!({ "name": self.effect, "done": verb }), |_| {
            output::line(&format!("{} {done}.", self.effect))
        });
        Ok(true)
    }
}
