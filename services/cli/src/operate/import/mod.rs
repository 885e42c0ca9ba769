//! `import`.

mod sheet;

use std::{collections::HashMap, fs, path::PathBuf};

use admin::recovery::imports::{Import, Imported, MAX_ROWS, Row};
use anyhow::{Context, ensure};

use super::{Client, Why, output::line};

const MAX_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV file with a header
    file: PathBuf,
    #[arg(long)]
    effect: String,
    /// The rule whose work was already done for these keys. Without it, the file holds links for an entitlement effect.
    #[arg(long)]
    rule: Option<String>,
    /// The column of each part of the rule's `once_per`. For links: the customer's, then that of your own ID.
    #[arg(long = "column", value_name = "NAME", required = true)]
    columns: Vec<String>,
    /// The provider's account, where its events have one
    #[arg(long, conflicts_with = "account_column")]
    account: Option<String>,
    #[arg(long, value_name = "NAME")]
    account_column: Option<String>,
    /// Needed if the rule or effect reads sources of several tenants
    #[arg(long)]
    source: Option<String>,
    /// Only check the file, and count
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    why: Why,
}

impl Arguments {
    pub(super) async fn run(self, client: &Client) -> anyhow::Result<bool> {
        let rows = self.rows().with_context(|| format!("nothing was imported from {}", self.file.display()))?;
        let (count, first) = (rows.len(), rows[0].values.join(", "));
        let Self { effect, rule, source, dry_run, .. } = self;
        let imported =
            client.post(&["imports"], &Import { effect, rule, source, rows, dry_run, note: self.why.note }).await?;
        client.show(&imported, |Imported { added, known }| {
            let outcome = if dry_run { "Nothing was changed" } else { "Imported" };
            line(&format!("{outcome}: {count} rows, the first of them {first}; {added} new, {known} known already."));
        });
        Ok(true)
    }

    fn rows(&self) -> anyhow::Result<Vec<Row>> {
        ensure!(fs::metadata(&self.file)?.len() <= MAX_BYTES, "the file is larger than 256 MiB; split it");
        let columns = Vec::from_iter(self.columns.iter().chain(&self.account_column).map(String::as_str));
        let lines = sheet::read(&fs::read(&self.file)?, &columns)
            .map_err(|faults| anyhow::anyhow!(effect::program::printable(&faults.join("; "))))?;
        ensure!((1..=MAX_ROWS).contains(&lines.len()), "it has {} rows, and must have 1 to {MAX_ROWS}", lines.len());

        let (mut rows, mut linked) = (Vec::new(), HashMap::new());
        for (number, mut values) in lines {
            let account = if self.account_column.is_some() { values.pop() } else { self.account.clone() };
            if self.rule.is_none() && values.len() == 2 {
                let (earlier, subject) = linked.entry(values[0].clone()).or_insert((number, values[1].clone()));
                ensure!(*subject == values[1], "lines {earlier} and {number} link one customer to two IDs");
            }
            rows.push(Row { account: account.unwrap_or_default(), values });
        }
        Ok(rows)
    }
}
