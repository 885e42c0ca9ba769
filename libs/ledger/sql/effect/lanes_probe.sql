-- Of the lanes $1, the newest action that nothing has been tried with, or else the one that has waited longest.
-- A probe with a new action is not behind those that caused the pause.
select effect_key, lane, size
from unnest($1) as wanted (number), lateral (
    (
        select effect_key, lane, size, due_at, reason from {schema}.work
        where state = 'pending' and lane = number and not is_replayed and due_at <= $2 and reason is null
        order by lane desc, is_replayed desc, due_at desc limit 1
    ) union all (
        select effect_key, lane, size, due_at, '' from {schema}.work
        where state = 'pending' and lane = number and is_replayed = any ('{false, true}') and due_at <= $2
        order by lane, is_replayed, due_at limit 1
    )
) candidates
order by reason is not null, case when reason is null then due_at end desc, due_at
limit 1
