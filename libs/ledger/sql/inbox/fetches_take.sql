select id, created_at, purpose, objects, only_ids, named_effects, since, until, state, due_at, lane, cursor, rounds, seen,
    missing, failures, error
from {schema}.fetches
where source = $1 and state = 'running' and due_at <= now() and (purpose <> 'schedule' or $2)
order by due_at
limit 1
for no key update skip locked
