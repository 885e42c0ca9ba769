-- The newest state of each subscription.
create table {schema}.grants (
    resource uuid primary key,
    tenant text not null,
    subject text not null,
    grant_id text not null,
    status text not null,
    active boolean not null,
    -- Price and product IDs.
    items text[] not null,
    event_key uuid not null,
    updated_at timestamptz not null
);
-- A hash index takes a subject of any length.
create index grants_of_subject on {schema}.grants using hash (subject);

-- The configuration's `features`, written by `migrate`. It is joined when access is read, so that a change reaches
-- existing subscribers too.
create table {schema}.features (
    item text not null,
    feature text not null,
    primary key (item, feature)
);

create view {schema}.entitlements as
select distinct g.tenant, g.subject, f.feature
from {schema}.grants g
join {schema}.features f on f.item = any (g.items)
where g.active;
