with keys as (
    delete from {schema}.spent_keys
    where effect_key = any (array(select effect_key from {schema}.spent_keys where finished_at < $1 limit $2 for update skip locked))
    returning 1
), resources as (
    delete from {schema}.resources
    where resource = any (array(
        select resource from {schema}.resources
        where updated_at < $1 and resource not in (select resource from {schema}.actions where finished_at is null and resource is not null)
        limit $2 for update skip locked
    ))
    returning 1
)
select greatest((select count(*) from keys), (select count(*) from resources))
