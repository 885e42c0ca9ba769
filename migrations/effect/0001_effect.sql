-- One row per event of the effect's sources: it was planned, once, with this result.
create table {schema}.receipts (
    event_key uuid primary key,
    fingerprint uuid not null,
    claimed_at timestamptz not null,
    source text not null,
    event_id text not null,
    outcome text not null check (outcome in ('no_rule', 'skipped', 'planned', 'same_action', 'failed')),
    reason text,
    -- For `same_action`, these belong to an earlier event.
    actions uuid[] not null
);
create index receipts_by_age on {schema}.receipts using brin (claimed_at) with (autosummarize = on);

-- One row per piece of business work. A first attempt that succeeded has no other record.
create table {schema}.actions (
    effect_key uuid primary key,
    event_key uuid not null,
    resource uuid,
    lease uuid,
    created_at timestamptz not null,
    -- When a pending action may be taken, or when a running one's lease ends.
    due_at timestamptz,
    first_attempt_at timestamptz,
    attempt_at timestamptz,
    finished_at timestamptz,
    rule_version integer not null,
    attempts integer not null,
    -- How often a person has had it done again. Each time has an idempotency key of its own.
    redone integer not null,
    -- Whether its key is made from more than the event's ID, and so is kept when its history expires.
    has_business_key boolean not null,
    -- A replay planned it, so it waits while live actions are due.
    is_replayed boolean not null,
    -- The running attempt may have reached the destination.
    sending boolean not null,
    -- Some earlier attempt may have had its effect.
    in_doubt boolean not null,
    state text not null
        check (state in ('pending', 'running', 'done', 'stale', 'unknown', 'held', 'dead', 'dismissed')),
    rule text not null,
    -- A hash of the rule's text when it planned this action.
    revision text not null,
    reason text,
    owner text,
    destination_id text,
    -- The destination's state before and after, where the effect knows it.
    change json,
    constraint running_has_a_lease check ((state = 'running') = (lease is not null)),
    constraint waiting_has_a_time check (state not in ('pending', 'running') or due_at is not null),
    constraint finished_has_a_time check ((state in ('done', 'stale', 'dismissed')) = (finished_at is not null)),
    constraint trouble_has_a_reason check (state in ('pending', 'running', 'done') or reason is not null)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on);

create index actions_due on {schema}.actions (is_replayed, state, due_at) where due_at is not null;
create unique index actions_one_running_per_resource on {schema}.actions (resource)
    where state = 'running' and resource is not null;
create index actions_by_time on {schema}.actions (created_at);
create index actions_unfinished on {schema}.actions (state, created_at) where finished_at is null;
create index actions_unfinished_of_event on {schema}.actions (event_key) where finished_at is null;
create index actions_held on {schema}.actions (resource) where state = 'held' and resource is not null;

-- What an unfinished action needs in order to run, or to be planned again. It goes when the action finishes.
create table {schema}.contents (
    effect_key uuid primary key,
    -- For erasure, as unfinished work outlasts the inbox's record of its event.
    subject_key uuid,
    hold_after timestamptz,
    trace json,
    claim json,
    -- Null where planning failed.
    input json,
    envelope bytea not null
);
alter table {schema}.contents alter column envelope set storage external;

create table {schema}.attempts (
    effect_key uuid not null,
    number integer not null,
    lease uuid,
    started_at timestamptz not null,
    finished_at timestamptz not null,
    outcome text not null check (outcome in ('done', 'retry', 'rejected', 'unknown')),
    detail text,
    -- What the worker reported after it had lost its lease. Evidence only.
    late_report text,
    primary key (effect_key, number)
);

-- For each resource, the newest position of each of its parts, and the action that brought it.
create table {schema}.resources (
    resource uuid primary key,
    heads json not null,
    updated_at timestamptz not null default now()
) with (fillfactor = 80);

-- The business keys of actions whose history has expired, and those that another system acted on.
create table {schema}.spent_keys (
    effect_key uuid primary key,
    finished_at timestamptz not null
);

-- A replay's own receipts: each replay plans each event once, however often the stream brings it.
create table {schema}.replay_receipts (
    event_key uuid not null,
    replay_id uuid not null,
    claimed_at timestamptz not null,
    is_preview boolean not null,
    -- Why the event was not planned.
    skipped text,
    primary key (event_key, replay_id)
);
create index replay_receipts_by_age on {schema}.replay_receipts using brin (claimed_at);

-- What a replay did about each action, or for a preview would do.
create table {schema}.replay_actions (
    replay_id uuid not null,
    effect_key uuid not null,
    event_key uuid not null,
    rule text not null,
    verdict text not null,
    reason text,
    primary key (replay_id, effect_key),
    foreign key (event_key, replay_id) references {schema}.replay_receipts on delete cascade
);
create index replay_actions_of_event on {schema}.replay_actions (event_key, replay_id);

-- An operator's pause lasts until it is lifted. A destination's lasts while a worker keeps reporting it.
create table {schema}.pauses (
    kind text primary key check (kind in ('operator', 'destination')),
    reason text not null,
    since timestamptz not null default now(),
    seen_at timestamptz not null default now()
);
