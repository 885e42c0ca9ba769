-- Format 2. `migrate` then moves the rows of the `format_1_*` tables here, a page at a time, and drops those tables.
select {schema}.set_aside('{actions, receipts, attempts, resources, spent_keys}');

-- Each event that has a receipt, and each action that exists or has existed.
create table {schema}.keys (
    slot uuid primary key,
    -- Where its row in `history` is. An unfinished action has none. If there is no such row, the key is just spent.
    filed_at timestamptz,
    -- Set for a key that outlasts its history: a business key, or an imported one.
    kept_since timestamptz
);
create index keys_kept on {schema}.keys (kept_since) where kept_since is not null;

-- Unfinished actions. The machine reads only `action`. The other columns are copies, for indexes and for people.
create table {schema}.work (
    effect_key uuid primary key,
    event_key uuid not null,
    resource uuid,
    subject_key uuid,
    created_at timestamptz not null,
    received_at timestamptz not null,
    -- When it is next to be attempted, to lose its lease, to be looked up, or to have its provider read.
    due_at timestamptz,
    -- When it is next to be prepared, while it waits behind its gate.
    prepare_at timestamptz,
    -- When its delay or its wait for an event ends, if it has either.
    ready_at timestamptz,
    first_attempt_at timestamptz,
    attempt_at timestamptz,
    lane bigint not null,
    -- The bytes of its input.
    size integer not null,
    rule_version integer not null,
    version integer not null,
    attempts integer not null,
    redone integer not null,
    has_business_key boolean not null,
    is_replayed boolean not null,
    in_doubt boolean not null,
    fetches boolean not null,
    is_cancellable boolean not null,
    is_failing boolean not null,
    state text not null,
    source text not null,
    event_id text not null,
    rule text not null,
    revision text not null,
    item text,
    reason text,
    reason_data json,
    owner text,
    action json not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on);
create index work_due on {schema}.work (state, is_replayed, due_at) where due_at is not null;
create index work_by_lane on {schema}.work (lane, is_replayed, due_at) where state = 'pending' and due_at is not null;
create index work_of_resource on {schema}.work (resource) where resource is not null;
create index work_by_state on {schema}.work (state, created_at);
create index work_to_prepare on {schema}.work (fetches, is_cancellable, prepare_at) where prepare_at is not null;
create index work_failing on {schema}.work (greatest(created_at, ready_at)) where is_failing;

-- The newest event for each value of a rule's `wait_for` or `cancel_on`, and the actions that listen for one.
create table {schema}.signals (
    signal uuid primary key,
    -- Rises each time that a transaction locks the signal, which it must do to give it or to listen for it.
    turn bigint not null default 0,
    updated_at timestamptz not null default now(),
    subject_key uuid,
    heard json,
    body text
) with (fillfactor = 90);
create index signals_by_age on {schema}.signals (updated_at);
create index signals_by_subject on {schema}.signals (subject_key) where subject_key is not null;
create table {schema}.listeners (
    signal uuid,
    effect_key uuid,
    primary key (signal, effect_key)
);

-- The facts of one transaction, as a bundle of envelopes. They stay for a day after they were relayed to the stream, in case
-- the broker loses them.
create table {schema}.facts (
    number bigint generated always as identity primary key,
    relayed_at timestamptz,
    subjects uuid[] not null,
    bundle bytea not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, toast_tuple_target = 256);
alter table {schema}.facts alter column bundle set storage external;
create index facts_to_relay on {schema}.facts (number) where relayed_at is null;
create index facts_by_age on {schema}.facts (relayed_at) where relayed_at is not null;

-- By source, when the next fetch that any process reserves may start.
create table {schema}.fetch_pace (
    source text primary key,
    next_at timestamptz not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- One row: when the last call that any process has reserved under `rate` is to start.
create table {schema}.pace (
    is_only_row boolean primary key default true check (is_only_row),
    last_at timestamptz not null default 'epoch'
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
insert into {schema}.pace default values;

-- When the effect's processes started. After several starts in a short time, a process notes in `in_hand` which deliveries it
-- is claiming, and removes them afterwards. So the rows that stay are of processes that died.
create table {schema}.starts (
    process uuid primary key,
    at timestamptz not null default now()
);
create table {schema}.in_hand (
    delivery uuid,
    process uuid,
    at timestamptz not null default now(),
    primary key (delivery, process)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);
create index in_hand_of_process on {schema}.in_hand (process);

create table {schema}.resources (
    resource uuid primary key,
    -- Rises each time that a transaction locks the resource, which it must do to change any of its actions.
    turn bigint not null default 0,
    updated_at timestamptz not null default now(),
    state json not null default '{}'
) with (fillfactor = 80);

-- Whom each resource is about, so that erasure finds it when its events are gone.
create table {schema}.subjects (
    subject_key uuid,
    resource uuid,
    primary key (subject_key, resource)
);
create index subjects_of_resource on {schema}.subjects (resource);

-- A row has a receipt, a finished action, or both if the action finished as its event was claimed. When either changes, a
-- new row is added and its key is pointed there. Only erasure changes a row.
create table {schema}.history (
    filed_at timestamptz not null,
    event_key uuid not null,
    source text not null,
    event_id text not null,
    -- Only where the row has something to erase.
    subject_key uuid,

    fingerprint uuid,
    claimed_at timestamptz,
    outcome text,
    -- Null if the row's own action is the only one.
    actions uuid[],
    receipt_reason text,
    receipt_reason_data json,

    effect_key uuid,
    resource uuid,
    created_at timestamptz,
    first_attempt_at timestamptz,
    finished_at timestamptz,
    rule_version integer,
    version integer,
    attempts integer,
    redone integer,
    has_business_key boolean,
    is_replayed boolean,
    in_doubt boolean,
    has_redo boolean,
    state text,
    rule text,
    revision text,
    item text,
    reason text,
    reason_data json,
    owner text,
    last_decision uuid,
    marks integer,
    destination_id text,
    change text
) partition by range (filed_at);
create index history_by_time on {schema}.history (filed_at);
create index history_by_subject on {schema}.history (subject_key) where subject_key is not null;

-- Every attempt but a first one that succeeded.
create table {schema}.attempts (
    effect_key uuid not null,
    number integer not null,
    lease uuid,
    started_at timestamptz not null,
    finished_at timestamptz not null,
    outcome text not null,
    detail text,
    -- What the worker reported after it had lost its lease. Evidence only.
    late_report text,
    -- What was safe at the destination, and a hash of what told that destination from another.
    guarantee text,
    destination uuid,
    filed_at timestamptz not null
) partition by range (filed_at);
create index attempts_of_action on {schema}.attempts (effect_key);

-- With `=` in the place of `between`, the planner would take the two conditions for independent ones, and expect next to no rows.
create view {schema}.receipts as
select event_key, fingerprint, claimed_at, source, event_id, outcome, receipt_reason as reason,
    coalesce(actions, array[effect_key]) as actions, receipt_reason_data ->> 'code' as reason_code, k.slot as event_slot
from {schema}.history h
join {schema}.keys k on k.slot = {schema}.slot(event_id, event_key) and h.filed_at between k.filed_at and k.filed_at
where outcome is not null;

-- `listed_at` is what lists are ordered by: when the action was created, or once it is finished when it was filed.
create view {schema}.unfinished_actions as
select effect_key, event_key, resource, created_at,
    case when state in ('pending', 'running') then coalesce(due_at, prepare_at) end as due_at,
    first_attempt_at, attempt_at, null::timestamptz as finished_at, rule_version, attempts, redone, has_business_key,
    is_replayed, in_doubt, state, rule, revision, reason, owner, null::text as destination_id, null::json as change,
    source, nullif(event_id, '') as event_id, reason_data ->> 'code' as reason_code, version, created_at as listed_at,
    effect_key as slot, item
from {schema}.work;

create view {schema}.finished_actions as
select effect_key, event_key, resource, created_at, null::timestamptz as due_at,
    first_attempt_at, null::timestamptz as attempt_at, finished_at, rule_version, attempts, redone, has_business_key,
    is_replayed, in_doubt, state, rule, revision, reason, owner, destination_id, change::json,
    source, nullif(event_id, '') as event_id, reason_data ->> 'code' as reason_code, version, h.filed_at as listed_at, k.slot,
    item
from {schema}.history h
join {schema}.keys k
    on k.slot = case when has_business_key then effect_key else {schema}.slot(event_id, effect_key) end
    and h.filed_at between k.filed_at and k.filed_at
where state in ('done', 'stale', 'dismissed', 'withdrawn');

create view {schema}.all_actions as table {schema}.unfinished_actions union all table {schema}.finished_actions;

-- Users join this to `receipts` and `events`, so it leaves out the columns that would then be ambiguous.
create view {schema}.actions as
select effect_key, event_key, resource, created_at, due_at, first_attempt_at, attempt_at, finished_at, rule_version, attempts, redone,
    has_business_key, is_replayed, in_doubt, state, rule, revision, reason, owner, destination_id, change, reason_code, version
from {schema}.all_actions;

-- What admin asks the effect to do in its own tables or at its destination: an erasure, or an import.
create table {schema}.requests (
    id uuid primary key,
    created_at timestamptz not null default now(),
    due_at timestamptz not null default now(),
    is_dry_run boolean not null,
    -- Whom it erases, unless it is an import or a dry run.
    subject_key uuid,
    -- Null once it has been carried out, as it can name a person.
    request json,
    result json,
    failure text
);
create index requests_open on {schema}.requests (id) where request is not null;

-- Two events of one replay can each have a verdict on one action: one closes it, and the other takes its key.
alter table {schema}.replay_actions
    drop constraint replay_actions_pkey,
    add primary key (replay_id, effect_key, event_key),
    add column subject_key uuid;
create index replay_actions_by_subject on {schema}.replay_actions (subject_key) where subject_key is not null;

select {schema}.take_over('{actions, receipts, attempts, resources}');
