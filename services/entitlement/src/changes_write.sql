-- Writes the grants and links, and gives what each grant was before: the last select does not see these writes.
with new as (
    select *
    from jsonb_to_recordset($1) as new (
        resource uuid, event_key uuid, tenant text, target text, id text, customer text, subject text, status text,
        active boolean, items text[], period_start timestamptz, period_end timestamptz, note text, lines jsonb
    )
), linked as (
    insert into {schema}.links (resource, tenant, target, subject)
    select resource, tenant, target, subject from new where target is not null
    on conflict (resource) do update set subject = excluded.subject
), granted as (
    insert into {schema}.grants as g (
        resource, tenant, grant_id, customer, subject, status, active, items, period_start, period_end, note, event_key, updated_at,
        lines
    )
    select resource, tenant, id, customer, subject, status, active, items, period_start, period_end, note, event_key, now(),
        lines
    from new
    where id is not null
    on conflict (resource) do update
    set status = excluded.status, active = excluded.active, period_start = excluded.period_start,
        period_end = excluded.period_end, note = excluded.note, event_key = excluded.event_key,
        updated_at = excluded.updated_at,
        lines = coalesce(excluded.lines, g.lines),
        -- A refund names nobody, and leaves on show whose purchase it was.
        customer = coalesce(excluded.customer, g.customer),
        subject = case when excluded.status in ('refunded', 'charged_back') then g.subject else excluded.subject end,
        items = case when excluded.items = '{}' then g.items else excluded.items end
)
select resource::text, jsonb_build_object('status', g.status, 'items', g.items)
from new
join {schema}.grants g using (resource)
