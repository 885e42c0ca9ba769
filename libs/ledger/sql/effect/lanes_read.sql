-- Up to $2 lanes after the lane $1 that have pending actions, each with when its first is due. It takes one step in the index
-- for each lane, however many actions that has.
with recursive lanes (lane) as (
    select (select min(lane) from {schema}.work where state = 'pending' and due_at is not null and lane > $1)
    union all
    select (select min(lane) from {schema}.work where state = 'pending' and due_at is not null and lane > lanes.lane)
    from lanes where lane is not null
)
select lane, (
    select min((
        select due_at from {schema}.work
        where state = 'pending' and due_at is not null and lane = lanes.lane and is_replayed = replayed
        order by lane, is_replayed, due_at limit 1
    ))
    from unnest(array[false, true]) as replayed
)
from lanes
where lane is not null
limit $2
