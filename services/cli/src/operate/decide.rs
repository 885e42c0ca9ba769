//! `actions`, `resolve` and `quarantine`.

use admin::{
    actions::{Action, Filter},
    decisions::{Resolution, Resolved},
    quarantine::{self, Choice, Chosen, Difference, Entry},
    query::Page,
};
use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use envelope::{DeliveryId, EffectKey, Key};
use machine::Decision;
use strum::VariantNames;

use super::{
    Client, Why,
    output::{confirm, line, table, text, time},
    replay,
};

#[derive(Clone, clap::Args)]
#[group(id = "which", multiple = true)]
struct Which {
    #[arg(long)]
    effect: Option<String>,
    /// States with commas between, or all [default: unknown,held,dead]
    #[arg(long)]
    state: Option<String>,
    /// A reason's code, as `actions` shows it; it chooses from all states unless --state is given
    #[arg(long, value_name = "CODE")]
    reason: Option<String>,
    #[arg(long)]
    rule: Option<String>,
    /// The version of the rule's text that planned them, as `actions` shows it
    #[arg(long)]
    revision: Option<String>,
    /// Created since: 2h, 7d or a date
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
}

impl From<Which> for Filter {
    fn from(Which { effect, state, reason: reason_code, rule, revision, since }: Which) -> Self {
        Self { effect, state, reason_code, rule, revision, since, ..Self::default() }
    }
}

#[derive(clap::Args)]
pub struct Actions {
    #[command(flatten)]
    which: Which,
    #[arg(long)]
    owner: Option<String>,
    #[arg(long, default_value_t = 50)]
    limit: i64,
    /// Go on from an earlier page
    #[arg(long)]
    cursor: Option<String>,
}

fn print_actions(actions: &[Action]) {
    let row = |action: &Action| {
        let (rule, key) = (format!("{} {}", action.rule, action.revision), action.key.to_string());
        [
            key,
            action.effect.clone(),
            rule,
            text(&action.event_id),
            action.state.clone(),
            action.version.to_string(),
            text(&action.owner),
            text(&action.reason_code),
            text(&action.reason),
        ]
    };
    table(
        ["ACTION", "EFFECT", "RULE AND REVISION", "EVENT", "STATE", "VERSION", "OWNER", "CODE", "REASON"],
        actions.iter().map(row),
    );
}

impl Actions {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let filter = Filter { owner: self.owner, limit: Some(self.limit), cursor: self.cursor, ..self.which.into() };
        let page: Page<Action> = client.get(&["actions"], &filter).await?;
        client.show(&page, |page| {
            print_actions(&page.items);
            page.unreachable.iter().for_each(|ledger| line(&format!("Unreachable, so not listed: {ledger}")));
            page.next.iter().for_each(|cursor| eprintln!("More with --cursor {cursor}"));
        });
        Ok(page.unreachable.is_empty())
    }
}

#[derive(clap::Args)]
pub struct Resolve {
    /// Only redo can make something happen twice
    #[arg(value_parser = PossibleValuesParser::new(Decision::VARIANTS).try_map(|word| word.parse::<Decision>()))]
    decision: Decision,
    /// The actions, unless the options choose them
    #[arg(required_unless_present = "which")]
    actions: Vec<EffectKey>,
    #[command(flatten)]
    which: Which,
    /// Decide only if the action still has this version, as `actions` showed it [default: the one it has now]
    #[arg(long, value_name = "VERSION", requires = "actions")]
    if_version: Option<u32>,
    /// Who is to look after them
    #[arg(long)]
    owner: Option<String>,
    #[command(flatten)]
    why: Why,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Resolve {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let mut actions = self.find(client).await?;
        if !self.yes && !actions.is_empty() && (self.actions.is_empty() || self.decision == Decision::Redo) {
            client.show(&actions, |actions| print_actions(&actions[..actions.len().min(20)]));
            if !confirm(&format!("{} {} action(s)?", self.decision, actions.len()))? {
                return Ok(false);
            }
        }

        actions.sort_by(|a, b| a.effect.cmp(&b.effect));
        let mut all = Resolved::default();
        for group in actions.chunk_by(|a, b| a.effect == b.effect).flat_map(|group| group.chunks(500)) {
            let (effect, keys) = (group[0].effect.clone(), group.iter().map(|action| action.key).collect());
            let resolution = Resolution {
                effect,
                keys,
                id: Some(Key::new_v4().into()),
                versions: group
                    .iter()
                    .map(|action| (action.key, self.if_version.unwrap_or(action.version as u32)))
                    .collect(),
                decision: self.decision,
                note: self.why.note.clone(),
                owner: self.owner.clone(),
            };
            let resolved: Resolved = client.post(&["actions", "resolve"], &resolution).await?;
            if let Some(id) = resolved.replay {
                let expired = replay::follow(client, id).await?.progress.expired;
                all.refused.extend(
                    (expired > 0).then(|| ((*id).into(), format!("the payloads of {expired} events have expired"))),
                );
            }
            all.changed.extend(resolved.changed);
            all.refused.extend(resolved.refused);
        }
        client.show(&all, |all| {
            all.refused.iter().for_each(|(key, why)| line(&format!("{key}: {why}")));
            line(&format!("{} changed, {} refused", all.changed.len(), all.refused.len()));
        });
        Ok(all.refused.is_empty())
    }

    async fn find(&self, client: &Client) -> anyhow::Result<Vec<Action>> {
        let by_key = |key: &EffectKey| Filter {
            key: Some(*key),
            state: self.which.state.clone().or(Some("all".into())),
            ..self.which.clone().into()
        };
        let by_options = self.actions.is_empty().then(|| Filter { limit: Some(500), ..self.which.clone().into() });
        let mut actions = Vec::new();
        for mut filter in self.actions.iter().map(by_key).chain(by_options) {
            loop {
                let page: Page<Action> = client.get(&["actions"], &filter).await?;
                let is_found = filter.key.is_some() && !page.items.is_empty();
                ensure!(
                    page.unreachable.is_empty() || is_found,
                    "nothing was changed: {}",
                    page.unreachable.join("; ")
                );
                ensure!(filter.key.is_none() || is_found, "there is no action {}", text(&filter.key));
                actions.extend(page.items);
                filter.cursor = page.next;
                if filter.cursor.is_none() {
                    break;
                }
            }
        }
        Ok(actions)
    }
}

#[derive(clap::Args)]
pub struct Quarantine {
    /// The entry to compare or resolve. Without one, the open entries are listed.
    id: Option<DeliveryId>,
    /// Keep the first version, or for an unusable request just close the entry
    #[arg(long, requires = "id")]
    keep: bool,
    /// Make this version the event's, and correct its waiting actions. Nothing is done again.
    #[arg(long, requires = "id", conflicts_with = "keep")]
    accept: bool,
    #[command(flatten)]
    why: Why,
    /// Go on from an earlier page
    #[arg(long)]
    cursor: Option<String>,
}

impl Quarantine {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let Some(id) = self.id.map(|id| id.to_string()) else {
            let row = |entry: &Entry| {
                [
                    entry.id.to_string(),
                    time(entry.received_at),
                    entry.source.clone(),
                    text(&entry.event_id),
                    entry.reason.clone(),
                ]
            };
            let page =
                client.get(&["quarantine"], &quarantine::Filter { cursor: self.cursor, ..Default::default() }).await?;
            client.show(&page, |page: &Page<Entry>| {
                table(["ENTRY", "RECEIVED", "SOURCE", "EVENT", "REASON"], page.items.iter().map(row));
                page.next.iter().for_each(|cursor| eprintln!("More with --cursor {cursor}"));
            });
            return Ok(true);
        };
        if !self.keep && !self.accept {
            let row =
                |difference: &Difference| [difference.path.clone(), text(&difference.first), text(&difference.second)];
            let differences = client.get(&["quarantine", &id, "differences"], &()).await?;
            client.show(&differences, |all: &Vec<Difference>| table(["FIELD", "FIRST", "SECOND"], all.iter().map(row)));
            return Ok(true);
        }
        let chosen: Chosen =
            client.post(&["quarantine", &id, "resolve"], &Choice { accept: self.accept, note: self.why.note }).await?;
        match chosen.replay {
            Some(id) => client.show(&replay::follow(client, id).await?, replay::print),
            None => client.show(&chosen, |_| line("Closed.")),
        }
        Ok(true)
    }
}
