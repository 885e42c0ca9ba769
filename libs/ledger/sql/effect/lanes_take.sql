-- Locks, of each lane in $1, as many actions as $2 says that are due by $3, with their resources: live ones first.
select effect_key, wanted.lane, size
from unnest($1, $2) as wanted (lane, count), lateral (
    select effect_key, size
    from {schema}.work w
    where state = 'pending' and lane = wanted.lane and is_replayed = any ('{false, true}') and due_at <= $3
        and (resource is null or exists (select from {schema}.resources r where r.resource = w.resource for update skip locked))
    order by lane, is_replayed, due_at
    limit wanted.count
    for update skip locked
) due
