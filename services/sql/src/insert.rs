//! Recognises a statement that can insert a whole batch at once, which costs PostgreSQL half as much as a row at a time.
//! It accepts only what is sure to give the same rows either way: nothing that could read what an earlier row has written.

use std::sync::LazyLock;

use regex::Regex;

static INSERT: LazyLock<Regex> = LazyLock::new(|| {
    let value = r"(\$\d+|-?\d+|'[^'\\$]*'|true|false|null|now\(\))(\s*::\s*\w+(\[\])?)*";
    let pattern = format!(
        r#"(?is)^\s*(?<into>insert\s+into\s+(?<table>[\w."]+)(\s+as\s+\w+)?(\s*\([\w\s,"]+\))?)\s*
        values\s*\((?<row>\s*{value}(\s*,\s*{value})*)\s*\)
        (?<conflict>\s*on\s+conflict\b[^$;]*)?[\s;]*$"#
    );
    Regex::new(&pattern.replace("\n        ", "")).expect("a valid pattern")
});

/// A word before a bracket, or one that begins a query.
static CALL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?i)([\w"]+)\s*\(|\b(select|table|returning)\b"#).expect("a valid pattern"));

const HARMLESS: [&str; 11] =
    ["conflict", "coalesce", "greatest", "least", "now", "set", "where", "and", "or", "not", "in"];

pub(crate) struct Insert<'a> {
    pub table: &'a str,
    into: &'a str,
    row: &'a str,
    conflict: &'a str,
}

impl<'a> Insert<'a> {
    pub fn of(statement: &'a str) -> Option<Self> {
        let parts = INSERT.captures(statement)?;
        let [table, into, row, conflict] =
            ["table", "into", "row", "conflict"].map(|name| parts.name(name).map_or("", |part| part.as_str()));
        let is_harmless = |call: regex::Captures| {
            call.get(1).is_some_and(|word| HARMLESS.iter().any(|harmless| word.as_str().eq_ignore_ascii_case(harmless)))
        };
        CALL.captures_iter(conflict).all(is_harmless).then_some(Self { table, into, row, conflict })
    }

    /// The statement for every row of `rows`, with `arguments` in the place of its parameters.
    pub fn for_all(&self, rows: &str, arguments: &[String]) -> String {
        // From the highest, as `$1` is the beginning of `$10`.
        let numbered = arguments.iter().enumerate().rev();
        let row = numbered.fold(self.row.replace('$', "\0"), |row, (index, argument)| {
            row.replace(&format!("\0{}", index + 1), &format!("({argument})"))
        });
        format!("{} select {row} from {rows} {}", self.into, self.conflict)
    }
}

#[cfg(test)]
mod tests {
    use super::Insert;

    #[test]
    fn a_plain_insert_is_written_for_all_rows() {
        let insert = "INSERT INTO shop.orders AS o (id, total) VALUES ($1, $2::numeric, 'new', now())
            on conflict (id) do update set total = greatest(o.total, excluded.total);";
        let all = Insert::of(insert).unwrap().for_all("batch", &["a".into(), "b".into()]);
        assert_eq!(
            Vec::from_iter(all.split_whitespace()).join(" "),
            "INSERT INTO shop.orders AS o (id, total) select (a), (b)::numeric, 'new', now() from batch \
             on conflict (id) do update set total = greatest(o.total, excluded.total)"
        );
    }

    #[test]
    fn anything_that_could_differ_is_left_alone() {
        for statement in [
            "update t set a = $1",
            "insert into t values ($1), ($2)",
            "insert into t values ($1, default)",
            "insert into t values ($1, next_number())",
            "insert into t values ($1, (select max(n) + 1 from t))",
            "insert into t values ($1) returning id",
            "insert into t values ($1) on conflict do nothing returning id",
            "insert into t values ($1, $2) on conflict (id) do update set a = $2",
            "insert into t values ($1) on conflict (id) do update set a = total_of(t.id)",
            "insert into t values ($1) on conflict (id) do update set a = (select 1)",
            "with old as (delete from t) insert into t values ($1)",
        ] {
            assert!(Insert::of(statement).is_none(), "{statement}");
        }
    }
}
