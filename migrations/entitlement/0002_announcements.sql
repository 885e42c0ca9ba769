-- What the facts `access.*` are made from. All three tables are empty while no rule follows those.

-- One row: the features and terms under which the subjects were last compared.
create table {schema}.announcing (
    is_only_row boolean primary key default true check (is_only_row),
    terms text not null
);

-- Grants and links that have changed, and whose subjects have yet to be compared with what was announced.
create table {schema}.touched (
    number bigint generated always as identity primary key,
    tenant text not null,
    -- A grant's ID, or what a link is for.
    target text not null,
    -- The grant's status, `linked` or `configuration`. Without one, the access is only to be noted, as it is from before any
    -- rule followed it.
    reason text,
    is_quiet boolean not null,
    lineage json
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000);

-- Each subject's access, as it was last announced.
create table {schema}.announced (
    -- A hash of the tenant and the subject.
    key uuid primary key,
    tenant text not null,
    subject text not null,
    customer text,
    features text[] not null,
    -- A hash of the ID of each grant that it held.
    grants uuid[] not null,
    -- When its access next changes by itself.
    expires_at timestamptz,
    fact_id uuid,
    fact_at timestamptz,
    lineage json
) with (fillfactor = 80);
create index announced_by_grant on {schema}.announced using gin (grants) with (fastupdate = off);
create index announced_by_expiry on {schema}.announced (expires_at) where expires_at is not null;
create index announced_of_customer on {schema}.announced using hash (customer);

-- The refund of a line does not name its purchase.
create index grants_by_line on {schema}.grants using gin (lines) with (fastupdate = off) where lines is not null;
