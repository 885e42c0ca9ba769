-- Locks the resources $2 and those of the actions $1, making any that is missing.
locked as (
    insert into {schema}.resources as r (resource)
    select unnest($2) union select resource from {schema}.work where effect_key = any ($1) and resource is not null
    order by 1
    on conflict (resource) do update set turn = r.turn + 1
    returning resource, turn, state
)
