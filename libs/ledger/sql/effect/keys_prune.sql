with keys as (
    delete from {schema}.keys
    where slot = any (array(select slot from {schema}.keys where kept_since < $1 and filed_at < $1 limit $2 for update skip locked))
    returning 1
), resources as (
    delete from {schema}.resources
    where resource = any (array(
        select resource from {schema}.resources r
        where updated_at < $1 and not exists (select from {schema}.work w where w.resource = r.resource offset 0)
        limit $2 for update skip locked
    ))
    returning resource
), subjects as (
    delete from {schema}.subjects where resource = any (array(table resources))
)
select greatest((select count(*) from keys), (select count(*) from resources))
