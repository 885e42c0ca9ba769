-- One row per event: the claim on its key, with its first delivery. It is never updated by a duplicate.
create table {schema}.events (
    event_key uuid primary key,
    fingerprint uuid not null,
    delivery_id uuid not null,
    -- The delivery whose version an operator chose over the first.
    accepted_id uuid,
    received_at timestamptz not null,
    occurred_at timestamptz,
    fingerprint_version integer not null,
    secret_index integer not null,
    source text not null,
    tenant text not null,
    event_id text not null,
    origin text not null,
    event_type text,
    account text,
    object_id text,
    api_version text,
    provider_delivery_id text,
    correlation_id text,
    traceparent text,
    subject_key uuid
);
-- A provider's text can be too long for an index. An ID is indexed by its beginning, which most providers make from the
-- time, so that new entries fall on a few warm pages. Other text is indexed by its hash.
create index events_by_time on {schema}.events (received_at);
create index events_by_id on {schema}.events (left(event_id, 64) collate "C");
create index events_by_object on {schema}.events (left(object_id, 64) collate "C", received_at) where object_id is not null;
create index events_by_account on {schema}.events (hashtext(account), received_at) where account is not null;
create index events_by_type on {schema}.events (hashtext(event_type), received_at);
create index events_by_source on {schema}.events (hashtext(source), received_at);
create index events_by_subject on {schema}.events (subject_key) where subject_key is not null;

-- Every delivery that did not claim an event.
create table {schema}.later_deliveries (
    delivery_id uuid primary key,
    event_key uuid,
    received_at timestamptz not null,
    secret_index integer not null,
    verdict text not null check (verdict in ('duplicate', 'changed', 'unusable')),
    source text not null,
    origin text not null,
    provider_delivery_id text,
    traceparent text,
    constraint only_unusable_lacks_a_key check ((verdict = 'unusable') = (event_key is null))
);
create index later_deliveries_of_event on {schema}.later_deliveries (event_key);

-- The envelope of each event and of each quarantined delivery. Those of one moment share a compressed bundle.
create table {schema}.payloads (
    number bigint generated always as identity primary key,
    lowest uuid not null,
    deliveries uuid[] not null,
    bundle bytea not null
);
create index payloads_by_age on {schema}.payloads (lowest);
alter table {schema}.payloads alter column bundle set storage external, alter column deliveries set statistics 0;

-- What a person should look at: a second version of an event, or a signed request that cannot be acted on.
create table {schema}.quarantine (
    delivery_id uuid primary key,
    event_key uuid,
    fingerprint uuid not null,
    received_at timestamptz not null,
    source text not null,
    event_id text,
    event_type text,
    reason text not null,
    closed_at timestamptz,
    subject_key uuid,
    constraint one_entry_per_version unique (event_key, fingerprint)
);
create index quarantine_open on {schema}.quarantine (received_at) where closed_at is null;
create index quarantine_closed on {schema}.quarantine (closed_at) where closed_at is not null;

create view {schema}.deliveries as
select delivery_id, event_key, received_at, 'first' as verdict, source, origin, secret_index, provider_delivery_id, traceparent
from {schema}.events
union all
select delivery_id, event_key, received_at, verdict, source, origin, secret_index, provider_delivery_id, traceparent
from {schema}.later_deliveries;

create view {schema}.event_counts as
select e.event_key, e.source, e.event_id, e.event_type, e.received_at, 1 + later.total as deliveries, later.duplicates, later.changed
from {schema}.events e,
    lateral (
        select count(*) as total,
            count(*) filter (where verdict = 'duplicate') as duplicates,
            count(*) filter (where verdict = 'changed') as changed
        from {schema}.later_deliveries d
        where d.event_key = e.event_key
    ) later;

create table {schema}.replays (
    id uuid primary key,
    created_at timestamptz not null,
    finished_at timestamptz,
    state text not null check (state in ('running', 'done', 'cancelled')),
    actor text not null,
    request jsonb not null,
    -- Where it has got to, and what came of it so far.
    progress jsonb not null,
    -- When a runner last took a step. Replays take turns by it.
    stepped_at timestamptz not null
);
create index replays_running on {schema}.replays (stepped_at) where state = 'running';

create table {schema}.reconciliations (
    id uuid primary key,
    since timestamptz not null,
    until timestamptz not null,
    sources text[] not null
);

-- The fetcher's work: a backfill, a source's schedule, or the listing that a reconciliation compares with.
create table {schema}.fetches (
    id uuid primary key,
    created_at timestamptz not null default now(),
    source text not null,
    purpose text not null check (purpose in ('backfill', 'schedule', 'listing')),
    -- Current subscriptions rather than events; only those in `only_ids`, if it has any.
    objects boolean not null default false,
    only_ids text[] not null default '{}',
    named_effects text[] not null default '{}',
    reconciliation uuid references {schema}.reconciliations on delete cascade,
    actor text not null,
    since timestamptz not null,
    -- A schedule has none between its rounds.
    until timestamptz,
    state text not null default 'running' check (state in ('running', 'done', 'cancelled')),
    due_at timestamptz not null default now(),
    -- The account or kind of object that is being read, and the place in it.
    lane text,
    cursor text,
    rounds integer not null default 0,
    seen bigint not null default 0,
    missing bigint not null default 0,
    failures integer not null default 0,
    error text
);
create index fetches_due on {schema}.fetches (source, due_at) where state = 'running';
create unique index one_schedule_per_source on {schema}.fetches (source) where purpose = 'schedule';

-- What a listing found: an event that the inbox lacks, or a subscription with its state.
create table {schema}.listed (
    fetch_id uuid references {schema}.fetches on delete cascade,
    id text,
    event_type text not null,
    state jsonb,
    primary key (fetch_id, id)
);

-- What polls have seen. An API goes on listing an item for longer than the history lasts.
create table {schema}.polled (
    key uuid primary key
);
