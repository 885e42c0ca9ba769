//! `migrate` turns each statement into a function in the effect's schema. A batch is then one round trip, and
//! PostgreSQL itself converts each value to its parameter's type. Functions are named by their statement's hash
//! and never dropped, so an action that waits through a change still runs the statement that it was planned for.

use effect::{
    Transaction,
    anyhow::{self, anyhow, ensure},
    sqlx::{
        self, AssertSqlSafe, Executor, SqlSafeStr, Statement,
        postgres::{PgDatabaseError, PgErrorPosition},
    },
};
use envelope::{Key, KeyBuilder};
use serde::{Deserialize, Serialize};

use crate::insert::Insert;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Id(Key);

impl Id {
    pub fn of(statement: &str) -> Self {
        Self(KeyBuilder::new("statement").part(statement).finish())
    }

    /// It takes the parameters as one JSON list, and gives the number of rows.
    pub fn function(self, schema: &str) -> String {
        format!("{schema}.run_{}", self.0.simple())
    }
}

pub(crate) async fn create(tx: &mut Transaction, statement: &str, params: usize) -> anyhow::Result<()> {
    let function = Id::of(statement).function(tx.schema());
    // This is where a typo fails, and a second statement too.
    let prepared =
        tx.prepare(AssertSqlSafe(statement).into_sql_str()).await.map_err(|error| locate(&error, statement))?;
    let types = prepared.parameters().and_then(|types| types.left()).unwrap_or_default();
    ensure!(types.len() == params, "it has {} parameters, and `params` has {params}", types.len());

    // With -1, so that `char` is not named as `char(1)`, which would cut its value.
    let names = sqlx::query_scalar(
        "select format_type(type, -1) from unnest($1) with ordinality as types (type, place) order by place",
    );
    let types: Vec<String> =
        names.bind(Vec::from_iter(types.iter().map(|kind| kind.oid()))).fetch_all(&mut **tx).await?;
    let arguments = Vec::from_iter(types.iter().enumerate().map(|(index, kind)| convert(index, kind)));

    // The line break ends a comment at the statement's end.
    let statement = statement.trim_end().trim_end_matches(';');
    let run = match prepared.columns() {
        [] => format!("{statement}\n; get diagnostics hooklatch_rows = row_count;"),
        _ => format!("for hooklatch_row in {statement}\nloop hooklatch_rows := hooklatch_rows + 1; end loop;"),
    };
    // The second is in SQL, so that PostgreSQL writes it into the calling query.
    let definitions = format!(
        "create or replace function {function}_typed({}) returns bigint language plpgsql as $hooklatch$
            #variable_conflict use_column
            declare hooklatch_rows bigint := 0; hooklatch_row record;
            begin {run} return hooklatch_rows; end
         $hooklatch$;
         create or replace function {function}(params jsonb) returns bigint language sql as $hooklatch$
            select {function}_typed({})
         $hooklatch$",
        types.join(", "),
        arguments.join(", ")
    );
    tx.execute(sqlx::raw_sql(AssertSqlSafe(definitions))).await.map_err(|error| locate(&error, ""))?;
    tx.execute(sqlx::raw_sql(AssertSqlSafe(include_str!("apart.sql").replace("{function}", &function)))).await?;
    if let Some(insert) = Insert::of(statement) {
        tx.execute(sqlx::raw_sql(AssertSqlSafe(for_all(&function, &insert, &arguments)))).await?;
    }
    Ok(())
}

/// PostgreSQL's message and hint, with the line of the statement that they are about.
fn locate(error: &sqlx::Error, statement: &str) -> anyhow::Error {
    let Some(error) = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>()) else {
        return anyhow!("{error}");
    };
    let hint = error.hint().map(|hint| format!(". {hint}")).unwrap_or_default();
    let Some(PgErrorPosition::Original(position)) = error.position().filter(|_| !statement.is_empty()) else {
        return anyhow!("{}{hint}", error.message());
    };
    let before = String::from_iter(statement.chars().take(position.saturating_sub(1)));
    let (line, column) = (before.matches('\n').count(), before.rsplit('\n').next().unwrap_or_default().chars().count());
    let text = statement.lines().nth(line).unwrap_or_default();
    anyhow!("line {}, column {}: {}{hint}\n  {text}\n  {}^", line + 1, column + 1, error.message(), " ".repeat(column))
}

/// Defines a function that inserts a list of rows with one statement, and gives true. It changes nothing and gives false
/// unless each became exactly one row, or if a trigger or rule could tell the difference.
fn for_all(function: &str, insert: &Insert, arguments: &[String]) -> String {
    format!(
        "create or replace function {function}_all(jsonb) returns boolean language plpgsql as $hooklatch$
            #variable_conflict use_column
            declare hooklatch_rows bigint;
            begin
                perform from pg_class c where oid = '{}'::regclass and relkind = 'r' and not relhasrules and not relrowsecurity
                    and not exists (select from pg_trigger where tgrelid = c.oid and not tgisinternal);
                if not found then return false; end if;
                {}
                ; get diagnostics hooklatch_rows = row_count;
                if hooklatch_rows <> jsonb_array_length($1) then raise cardinality_violation; end if;
                return true;
            exception when cardinality_violation then
                return false;
            end
         $hooklatch$",
        insert.table,
        insert.for_all("(select jsonb_array_elements($1) as params) hooklatch_batch", arguments)
    )
}

/// An expression that makes a value of the type `kind` of the list's element.
fn convert(index: usize, kind: &str) -> String {
    let (json, text) = (format!("nullif(params -> {index}, 'null')"), format!("(params ->> {index})"));
    match kind {
        "json" | "jsonb" => format!("{json}::{kind}"),
        // Providers give times as Unix seconds or milliseconds, or as text with an offset. A type without a zone gets UTC.
        "timestamp with time zone" | "timestamp without time zone" | "date" => {
            let zone = if kind == "timestamp with time zone" { "" } else { " at time zone 'UTC'" };
            format!(
                "case when {text} ~ '^[0-9]{{12,}}$' then (to_timestamp({text}::float8 / 1000){zone})::{kind} \
                 when jsonb_typeof({json}) = 'number' or {text} ~ '^[0-9]{{9,}}([.][0-9]+)?$' \
                 then (to_timestamp({text}::float8){zone})::{kind} \
                 when {text} ~ ':.*([Zz]|[+-][0-9:]+)$' then ({text}::timestamptz{zone})::{kind} else {text}::{kind} end"
            )
        }
        _ if kind.ends_with("[]") => {
            format!("case when {json} is not null then array(select jsonb_array_elements_text({json}))::{kind} end")
        }
        _ => format!("{text}::{kind}"),
    }
}
