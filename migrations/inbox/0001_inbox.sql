-- One row per event: the claim on its key, with its first delivery. It is never updated by a duplicate.
create table {schema}.events (
    event_key uuid primary key,
    fingerprint uuid not null,
    delivery_id uuid not null,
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
    traceparent text
);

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

-- The envelope of each event and of each quarantined delivery, with its body compressed.
create table {schema}.payloads (
    delivery_id uuid primary key,
    envelope bytea not null
);
alter table {schema}.payloads alter column envelope set storage external;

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
    constraint one_entry_per_version unique (event_key, fingerprint)
);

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
