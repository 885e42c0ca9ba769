-- Locks actions of state $1 whose time has come. A pending one waits while another runs on its resource.
from (
    select *
    from {schema}.actions a
    -- Naming both values makes two ranges of the index, which come in order.
    where is_replayed = any ('{false, true}') and state = $1 and due_at <= $2
        and (state = 'running' or resource is null or not exists (
            select from {schema}.actions other where other.resource = a.resource and other.state = 'running'
        ))
    order by is_replayed, due_at
    limit $3
    for update skip locked
) a
cross join lateral (select * from {schema}.contents where effect_key = a.effect_key offset 0) c
