-- Format 2. `migrate` then moves the rows of `format_1_events` here, a page at a time, and drops that table.
select {schema}.set_aside('{events}');

-- The claim on each event, and where its row is.
create table {schema}.keys (
    slot uuid primary key,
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
    -- For a fact, the event whose action made it.
    cause_key uuid,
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

create view {schema}.events as
select event_key, fingerprint, delivery_id, accepted_id, received_at, occurred_at, fingerprint_version, secret_index, source, tenant,
    event_id, origin, event_type, account, object_id, api_version, provider_delivery_id, correlation_id, traceparent, subject_key
from {schema}.event_history;

-- The same by slot, which has an index.
create view {schema}.claimed_events as
select k.slot, h.*
from {schema}.keys k
join {schema}.event_history h
    on h.received_at = k.received_at and h.filed_at = k.filed_at and {schema}.is_slot_of(k.slot, h.event_key);

-- This also points `deliveries` and `event_counts` at the view.
select {schema}.take_over('{events}');

-- The decision that the replay carries out. A request that is sent again finds its replay by this.
alter table {schema}.replays add column decision_id uuid;
create index replays_of_decision on {schema}.replays (decision_id) where decision_id is not null;
