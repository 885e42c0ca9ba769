-- Each configuration that `migrate` accepted. The one with the highest number is in force.
create table {schema}.manifests (
    number bigint generated always as identity primary key,
    migrated_at timestamptz not null default now(),
    rules_hash uuid not null,
    manifest jsonb not null
);

-- The stream positions that this ledger has handled. Each claim adds rows, and adjacent rows are merged later.
create table {schema}.positions (
    stream_id text not null,
    partition integer not null,
    first bigint not null,
    last bigint not null,
    first_at timestamptz not null,
    last_at timestamptz not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
-- Without a key or this, PostgreSQL refuses to delete from a table that is published for logical replication.
alter table {schema}.positions replica identity full;

-- Messages that this consumer will never get. They were stored between `after` and `before`.
create table {schema}.gaps (
    number bigint generated always as identity primary key,
    found_at timestamptz not null default now(),
    kind text not null check (kind in ('expired', 'recreated', 'truncated')),
    partition integer,
    messages bigint,
    after timestamptz not null,
    before timestamptz not null,
    closed_at timestamptz
);

-- What was on the stream but was not an envelope.
create table {schema}.undecodable (
    key uuid primary key,
    partition integer not null,
    "offset" bigint not null,
    stored_at timestamptz not null,
    reason text not null,
    bytes bytea not null
);

-- Who changed what, and why. `subject` is an action, a quarantined delivery or a replay.
create table {schema}.decisions (
    number bigint generated always as identity primary key,
    at timestamptz not null default now(),
    actor text not null,
    decision text not null,
    subject uuid,
    note text not null
);
create index decisions_on_subject on {schema}.decisions (subject);

-- Deliveries or results per minute, so that an overview reads no large table. `shard` keeps two processes from
-- waiting on one row.
create table {schema}.counts (
    minute timestamptz not null,
    source text not null,
    what text not null,
    shard integer not null,
    count bigint not null,
    last_at timestamptz not null,
    primary key (minute, source, what, shard)
) with (fillfactor = 70);

-- People whose data was erased, by a hash of their ID.
create table {schema}.tombstones (
    subject_key uuid primary key,
    erased_at timestamptz not null
);
