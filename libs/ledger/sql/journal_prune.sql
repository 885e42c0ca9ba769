with counts as (
    delete from {schema}.counts
    where ctid = any (array(select ctid from {schema}.counts where minute < $1 limit $2 for update skip locked))
    returning 1
), decisions as (
    delete from {schema}.decisions
    where number = any (array(select number from {schema}.decisions where at < $1 limit $2 for update skip locked))
    returning 1
), undecodable as (
    delete from {schema}.undecodable
    where key = any (array(select key from {schema}.undecodable where stored_at < $1 limit $2 for update skip locked))
    returning 1
), restores as (
    delete from {schema}.restores where acknowledged_at < $1
), gaps as (
    delete from {schema}.gaps where closed_at < $1
)
select greatest((select count(*) from counts), (select count(*) from decisions), (select count(*) from undecodable))
