-- Format 2. `migrate` then moves the rows of `format_1_events` here, a page at a time, and drops that table.
select {schema}.set_aside('{events}');

-- The claim on each event, and where its row is.
create table {schema}.keys (
    key uuid primary key,
    filed_at timestamptz not null,
    received_at timestamptz not null
);

-- One row per event, with its first delivery. A duplicate never changes it.
create table {schema}.event_history (
    filed_at timestamptz not null,
    received_at timestamptz not null,
    occurred_at timestamptz,
    event_key uuid not null,
    fingerprint uuid not null,
    delivery_id uuid not null,
    -- The delivery whose version an operator chose over the first.
    accepted_id uuid,
    subject_key uuid,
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
) partition by range (filed_at);
create index event_history_by_time on {schema}.event_history (received_at);

-- The search index. An entry has the hash of a term, such as an object's ID, in its upper half, and in its lower half a
-- second in which an event with that term was received. Each claim adds one row to `new_terms`. Those rows are later sorted
-- into `terms` in bulk, by the first bits of the hash.
create table {schema}.new_terms (
    number bigint generated always as identity primary key,
    first_second bigint not null,
    last_second bigint not null,
    size integer not null,
    entries bigint[] not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
create table {schema}.terms (
    filed_at timestamptz not null,
    first_second bigint not null,
    last_second bigint not null,
    bucket integer not null,
    entries bigint[] not null
) partition by range (filed_at);
create index terms_by_bucket on {schema}.terms (bucket, last_second, first_second);
alter table {schema}.new_terms alter column entries set storage external, alter column entries set statistics 0;
alter table {schema}.terms alter column entries set storage external, alter column entries set statistics 0;

-- The join lets a query by `event_key` use an index. With `=` in the place of `between`, the planner would take the three
-- conditions for independent ones, and expect next to no rows.
create view {schema}.events as
select k.key as event_key, fingerprint, delivery_id, accepted_id, h.received_at, occurred_at, fingerprint_version, secret_index, source,
    tenant, event_id, origin, event_type, account, object_id, api_version, provider_delivery_id, correlation_id, traceparent,
    subject_key
from {schema}.event_history h
join {schema}.keys k
    on k.key = h.event_key and h.filed_at between k.filed_at and k.filed_at and h.received_at between k.received_at and k.received_at;

-- This also points `deliveries` and `event_counts` at the view.
select {schema}.take_over('{events}');

-- The decision that the replay carries out. A request that is sent again finds its replay by this.
alter table {schema}.replays add column decision_id uuid;
create index replays_of_decision on {schema}.replays (decision_id) where decision_id is not null;
