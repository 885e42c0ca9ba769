with facts as (
    delete from {schema}.facts
    where number = any (array(select number from {schema}.facts where relayed_at < $1 limit $2 for update skip locked))
    returning 1
)
select count(*) from facts
