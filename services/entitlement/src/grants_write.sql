-- Writes the grants, and gives what each was before: the last select does not see this statement's writes.
with new as (
    select *
    from unnest($1, $2, $3, $4, $5, $6, $7, $8) with ordinality
        as new (resource, tenant, subject, grant_id, status, active, items, event_key, place)
), written as (
    insert into {schema}.grants (resource, tenant, subject, grant_id, status, active, items, event_key, updated_at)
    select resource, tenant, subject, grant_id, status, active, array(select jsonb_array_elements_text(items)), event_key, now()
    from new
    on conflict (resource) do update
    set subject = excluded.subject, status = excluded.status, active = excluded.active, items = excluded.items,
        event_key = excluded.event_key, updated_at = excluded.updated_at
)
select (select jsonb_build_object('status', status, 'items', items) from {schema}.grants where resource = new.resource)
from new
order by place
