//! Keeps locks from slowing a batch down. What a statement writes is guessed from its text. A wrong guess costs time, or
//! puts an action off until its retry, and never changes what is written.
//!
//! Two batches that write the same rows in different orders would deadlock. So each batch holds an advisory lock for each of
//! its tables. The locks are shared until an effect meets many locked rows, and it then has its tables to itself for each batch.

use std::{
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use envelope::KeyBuilder;
use regex::Regex;

/// After this, an effect finds out whether it still has to take turns. That can cost it a fifth of a second.
const ALONE_FOR: Duration = Duration::from_secs(10);

static TABLE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"\b(?:update|insert\s+into|delete\s+from|merge\s+into)\s+(?:only\s+)?([\w."]+)"#));
static UPDATE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*update\b.*?\b(?:from|where)\b(.*)"));
static UPSERT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\s*insert\b[^(]*\(([^()]*)\)\s*values\s*\((.*?)\)\s*on\s+conflict\s*\(([^()]*)\)"));
static PARAMETER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$(\d+)"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?is){text}")).expect("a valid pattern")
}

/// What a statement writes.
pub(crate) struct Target {
    /// A number for each table, in order. Statements that name none, as they call a function, all have the same.
    pub tables: Vec<i32>,
    /// The parameters that choose its rows, counted from 0. If there are none here, any of them may.
    pub row: Vec<usize>,
}

impl Target {
    pub fn of(statement: &str) -> Self {
        let name = |found: regex::Captures| found[1].rsplit('.').next().unwrap_or_default().replace('"', "");
        let mut names = Vec::from_iter(TABLE.captures_iter(statement).map(|found| name(found).to_lowercase()));
        // `do update set` names no table.
        names.retain(|name| name != "set");
        if names.is_empty() {
            names.push(String::new());
        }
        let number = |name: &String| KeyBuilder::new("table").part(name).finish().as_u64_pair().1 as i32;
        let mut tables = Vec::from_iter(names.iter().map(number));
        tables.sort_unstable();

        let choice = UPDATE.captures(statement).map(|parts| parts[1].to_owned()).or_else(|| conflict_values(statement));
        let index = |found: regex::Captures| found[1].parse::<usize>().ok()?.checked_sub(1);
        Self { tables, row: PARAMETER.captures_iter(&choice.unwrap_or_default()).filter_map(index).collect() }
    }
}

/// The values that an upsert gives to the columns of its `on conflict`.
fn conflict_values(statement: &str) -> Option<String> {
    let parts = UPSERT.captures(statement)?;
    let [columns, values, key] = [1, 2, 3].map(|part| Vec::from_iter(parts[part].split(',').map(str::trim)));
    let value = |name: &&str| Some(values[columns.iter().position(|column| column.eq_ignore_ascii_case(name))?]);
    (columns.len() == values.len()).then(|| key.iter().map(value).collect::<Option<Vec<_>>>())?.map(|all| all.join(","))
}

/// Whether an effect's batches take turns with others.
#[derive(Default)]
pub(crate) struct Turns(Mutex<Option<Instant>>);

impl Turns {
    pub fn is_alone(&self) -> bool {
        self.0.lock().unwrap().is_some_and(|since| since.elapsed() < ALONE_FOR)
    }

    /// Begins to take turns if a batch has met another's locks. `apart.sql` says so with HL001. One locked row is no reason.
    pub fn note(&self, error: &effect::sqlx::Error) {
        let code = error.as_database_error().and_then(|error| error.code());
        if matches!(code.as_deref(), Some("40P01" | "HL001")) && !self.is_alone() {
            *self.0.lock().unwrap() = Some(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Target;

    #[test]
    fn statements_on_one_table_take_the_same_turn() {
        let tables = |statement| Target::of(statement).tables;
        let accounts = tables("update public.accounts set paid = true");
        assert_eq!(tables("INSERT INTO \"accounts\" values ($1) on conflict (id) do update set a = 1"), accounts);
        assert_ne!(tables("delete from orders"), accounts);
        assert_eq!(tables("select grant_credits($1)"), tables("select refund($1)"));
    }

    #[test]
    fn the_parameters_that_choose_the_row_are_found_or_left_open() {
        for (statement, row) in [
            ("update t set a = a + $2 where id = $1", &[0][..]),
            ("update t set a = $1 from (select $2 as id) v where t.id = v.id and b = $3", &[1, 2]),
            ("insert into t (at, id, a) values (now(), $2::text, $1) on conflict (id) do nothing", &[1]),
            ("insert into t (a, id) values (least($1, $3), $2) on conflict (id) do nothing", &[]),
            ("select grant_credits($1, $2)", &[]),
        ] {
            assert_eq!(Target::of(statement).row, row, "{statement}");
        }
    }
}
