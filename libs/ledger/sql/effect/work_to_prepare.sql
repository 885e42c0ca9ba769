-- Locks actions that fetch, or that do not, and whose gate's time has come by $2. For those that can be cancelled, it is $3.
select effect_key, size
from (values (true, $3), (false, $2)) as queue (is_cancellable, reached), lateral (
    select effect_key, size
    from {schema}.work w
    where fetches = $1 and w.is_cancellable = queue.is_cancellable and prepare_at <= reached
        and (resource is null or exists (select from {schema}.resources r where r.resource = w.resource for update skip locked))
    order by fetches, w.is_cancellable, prepare_at
    limit $4
    for update skip locked
) due
