-- Locks actions of state $1 whose time has come, with their resources. It passes over those that others have locked.
select effect_key, size
from {schema}.work w
-- Naming both values makes two ranges of the index, which come in order.
where state = $1 and is_replayed = any ('{false, true}') and due_at <= $2
    and (resource is null or exists (select from {schema}.resources r where r.resource = w.resource for update skip locked))
order by state, is_replayed, due_at
limit $3
for update skip locked
