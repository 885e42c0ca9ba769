//! One statement made of parts, so that all that a transaction reads, or all that it writes, takes one round trip.

use std::fmt::Write;

use jiff::Timestamp;
use sqlx::{
    Arguments, AssertSqlSafe, Encode, Postgres, Type,
    postgres::{PgArguments, PgHasArrayType, PgRow},
};

use crate::{Error, Transaction};

/// The parts see the tables as they were before the statement, so no two of them may change the same row.
#[derive(Default)]
pub struct Statement {
    with: Vec<String>,
    select: Vec<String>,
    arguments: PgArguments,
}

/// The rows of a batch, as they are added to a statement column by column.
pub struct Rows<'s, 'r, Row> {
    statement: &'s mut Statement,
    rows: &'r [Row],
    names: Vec<&'static str>,
    arrays: Vec<String>,
    values: Vec<String>,
}

impl Statement {
    /// Adds a query to the `with`, such as `name as (delete ...)`. Its `$1` is the next value that is bound.
    pub fn with(&mut self, sql: &str) -> &mut Self {
        self.with.push(self.renumber(sql));
        self
    }

    /// Adds a column to the one row that the statement gives. Its `$1` is the next value that is bound.
    pub fn select(&mut self, sql: &str) -> &mut Self {
        self.select.push(self.renumber(sql));
        self
    }

    pub fn bind<'t>(&mut self, value: impl Encode<'t, Postgres> + Type<Postgres>) -> &mut Self {
        self.arguments.add(value).expect("the ledger's values can all be encoded");
        self
    }

    /// The first column must be one that tells the rows apart.
    pub fn rows<'r, Row>(&mut self, rows: &'r [Row]) -> Rows<'_, 'r, Row> {
        Rows { statement: self, rows, names: Vec::new(), arrays: Vec::new(), values: Vec::new() }
    }

    pub async fn fetch(self, tx: &mut Transaction) -> Result<PgRow, Error> {
        let with = if self.with.is_empty() { String::new() } else { format!("with {}\n", self.with.join(",\n")) };
        let sql = format!("{with}select {}", self.select.join(",\n")).replace("{schema}", tx.schema());
        Ok(sqlx::query_with(AssertSqlSafe(sql), self.arguments).fetch_one(&mut **tx).await?)
    }

    /// Runs the statement as the transaction's last. If the history has no partition for `now`, that is made, and the
    /// caller is told to try again.
    pub async fn commit(self, mut tx: Transaction, now: Timestamp) -> Result<(), Error> {
        let written = if self.with.is_empty() { Ok(()) } else { self.fetch(&mut tx).await.map(drop) };
        match written {
            Err(error) if error.is_missing_partition() => {
                tx.into_ledger().add_partitions(now).await?;
                Err(Error::Race)
            }
            written => {
                written?;
                tx.commit().await
            }
        }
    }

    fn renumber(&self, sql: &str) -> String {
        let mut pieces = sql.split('$');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (number, rest) = piece.split_at(piece.find(|c: char| !c.is_ascii_digit()).unwrap_or(piece.len()));
            let number: usize = number.parse().expect("a `$` in a part begins a parameter");
            let _ = write!(text, "${}{rest}", number + self.arguments.len());
        }
        text
    }
}

impl<'r, Row> Rows<'_, 'r, Row> {
    /// In most batches most columns have one value for every row. That value is sent once, beside an empty array, which
    /// `unnest` fills up with nulls. The statement's text is the same either way, so it is prepared only once.
    pub fn column<T>(self, name: &'static str, value: impl FnMut(&'r Row) -> T) -> Self
    where
        T: Encode<'r, Postgres> + Type<Postgres> + PgHasArrayType + PartialEq + 'r,
    {
        self.add(name, "", value)
    }

    /// A column of JSON, given as text. The binary form is `jsonb`, which refuses a NUL.
    pub fn json<T>(self, name: &'static str, value: impl FnMut(&'r Row) -> T) -> Self
    where
        T: Encode<'r, Postgres> + Type<Postgres> + PgHasArrayType + PartialEq + 'r,
    {
        self.add(name, "::json", value)
    }

    /// A column of `uuid[]`. PostgreSQL has no arrays of arrays that differ in length, so each goes as text.
    pub fn keys<Key: ToString + 'r>(
        self,
        name: &'static str,
        mut keys: impl FnMut(&'r Row) -> Option<&'r [Key]>,
    ) -> Self {
        let text = |keys: &[Key]| format!("{{{}}}", Vec::from_iter(keys.iter().map(Key::to_string)).join(","));
        self.add(name, "::uuid[]", |row| keys(row).map(text))
    }

    fn add<T>(mut self, name: &'static str, cast: &str, value: impl FnMut(&'r Row) -> T) -> Self
    where
        T: Encode<'r, Postgres> + Type<Postgres> + PgHasArrayType + PartialEq + 'r,
    {
        if self.rows.is_empty() {
            return self;
        }
        let (mut values, number) = (Vec::from_iter(self.rows.iter().map(value)), self.statement.arguments.len() + 1);
        let is_constant = !self.names.is_empty() && values.iter().all(|value| *value == values[0]);
        let constant = if is_constant { std::mem::take(&mut values).pop() } else { None };
        self.statement.bind(values).bind(constant);
        self.names.push(name);
        self.arrays.push(format!("unnest(${number}) as {name}"));
        self.values.push(format!("coalesce({name}, ${}){cast}", number + 1));
        self
    }

    pub fn insert_into(self, table: &str) {
        self.insert_or(table, "");
    }

    /// A row that conflicts on `key` takes the new values of all the other columns.
    pub fn upsert_into(self, table: &str, key: &str) {
        let set = Vec::from_iter(self.names.iter().skip(1).map(|name| format!("{name} = excluded.{name}")));
        self.insert_or(table, &format!("on conflict ({key}) do update set {}", set.join(", ")));
    }

    /// `on_conflict` knows the stored row as `stored`.
    pub fn insert_or(self, table: &str, on_conflict: &str) {
        if !self.rows.is_empty() {
            let (names, values, arrays) = (self.names.join(", "), self.values.join(", "), self.arrays.join(", "));
            self.statement.with.push(format!(
                "part_{} as (insert into {{schema}}.{table} as stored ({names}) select {values} from (select {arrays}) rows {on_conflict})",
                self.statement.with.len()
            ));
        }
    }
}
