-- Writes the fields, and gives what they were before: the last select does not see this statement's writes.
-- Two actions for one record never lead the same field, so their fields can simply be put together.
with new as (
    select *
    from unnest($1, $2, $3, $4, $5, $6) with ordinality as new (id, tenant, account, property, value, fields, place)
), written as (
    insert into {schema}.records as r (id, tenant, account, match_property, match_value, fields, updated_at)
    select id, tenant, account, property, new.value,
        jsonb_object_agg(field.key, field.value) || jsonb_build_object(property, new.value), now()
    from new, jsonb_each(fields) as field
    group by id, tenant, account, property, new.value
    on conflict (id) do update set fields = r.fields || excluded.fields, updated_at = excluded.updated_at
)
select (
    select jsonb_object_agg(name, r.fields -> name)
    from {schema}.records r, jsonb_object_keys(new.fields) as name
    where r.id = new.id
)
from new
order by place
