-- Hash indexes throughout, as they take IDs of any length.

-- The newest state of each subscription and purchase. A refund that came first has no customer.
create table {schema}.grants (
    resource uuid primary key,
    tenant text not null,
    grant_id text not null,
    customer text,
    -- The user's own ID, where the subscription or purchase itself carries it.
    subject text,
    status text not null,
    -- Whether the status gives access. Time is judged when access is read.
    active boolean not null,
    -- Price and product IDs.
    items text[] not null,
    -- The same by line, for a purchase whose lines can be refunded alone. Such a refund has a row under the line's ID.
    lines jsonb,
    period_start timestamptz,
    period_end timestamptz,
    note text,
    event_key uuid not null,
    updated_at timestamptz not null
);
create index grants_of_customer on {schema}.grants using hash (customer);
create index grants_of_subject on {schema}.grants using hash (subject);
create index grants_by_id on {schema}.grants using hash (grant_id);

-- The user's own ID for a subscription or a customer, from a checkout.
create table {schema}.links (
    resource uuid primary key,
    tenant text not null,
    target text not null,
    subject text not null
);
create index links_of_target on {schema}.links using hash (target);
create index links_of_subject on {schema}.links using hash (subject);

-- These two are the configuration, written by `migrate`. They are joined when access is read, so that a change
-- reaches existing subscribers too.
create table {schema}.features (
    item text not null,
    feature text not null,
    primary key (item, feature)
);
create table {schema}.terms (
    grace interval not null,
    past_due_for interval
);
alter table {schema}.terms replica identity full;

-- Each grant under its customer's ID, and under the nearest of: its own subject, its link, its customer's link.
create view {schema}.holdings as
select g.tenant, holder.subject, g.grant_id, coalesce(chargeback.status, g.status) as status, kept.items, g.note, g.updated_at, expiry.expires_at,
    g.active and chargeback.status is null and kept.items <> '{}' and coalesce(now() < expiry.expires_at, true) as active
from (
    select resource, customer as subject from {schema}.grants where customer is not null
    union
    select resource, subject from {schema}.grants where subject is not null
    union
    select g.resource, l.subject
    from {schema}.links l
    join {schema}.grants g on g.tenant = l.tenant and g.grant_id = l.target
    where g.subject is null
    union
    select g.resource, l.subject
    from {schema}.links l
    join {schema}.grants g on g.tenant = l.tenant and g.customer = l.target
    where g.subject is null
        and not exists (select from {schema}.links own where own.tenant = g.tenant and own.target = g.grant_id)
) holder
join {schema}.grants g using (resource)
cross join lateral (
    select least(g.period_end + grace, case when g.status = 'past_due' then g.period_start + past_due_for end) as expires_at
    from {schema}.terms
    limit 1
) expiry
left join lateral (
    select status from {schema}.grants c
    where g.lines is not null and c.grant_id = g.grant_id || ' chargeback' and c.tenant = g.tenant and not c.active
    limit 1
) chargeback on true
cross join lateral (
    -- An item goes when every line that has it is refunded.
    select array(
        select item from unnest(g.items) item
        where (
            select bool_and(exists (select from {schema}.grants r where r.grant_id = line.key and r.tenant = g.tenant))
            from jsonb_each(g.lines) line
            where line.value ? item
        ) is not true
    ) as items
) kept;

-- A null `expires_at` means that the feature does not expire.
create view {schema}.entitlements as
select h.tenant, h.subject, f.feature, nullif(max(coalesce(h.expires_at, 'infinity')), 'infinity') as expires_at
from {schema}.holdings h
join {schema}.features f on f.item = any (h.items)
where h.active
group by h.tenant, h.subject, f.feature;
