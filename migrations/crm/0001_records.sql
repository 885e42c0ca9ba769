create table {schema}.records (
    id uuid primary key,
    tenant text not null,
    account text,
    match_property text not null,
    match_value text not null,
    -- The mapped fields, and the match property. A cleared field is a JSON null.
    fields jsonb not null,
    updated_at timestamptz not null
);
-- A hash index takes a value of any length.
create index records_by_match on {schema}.records using hash (match_value);
