select effect_key
from {schema}.work w
where state = 'pending' and not is_replayed and due_at <= $1 and reason is null
    and (resource is null or exists (select from {schema}.resources r where r.resource = w.resource for update skip locked))
order by due_at desc
limit 1
for update skip locked
