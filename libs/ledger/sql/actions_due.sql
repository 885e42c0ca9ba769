-- Locks actions of state $1 whose time has come. A pending one waits while another runs on its resource.
-- The columns are named because a prepared `*` fails once a migration adds one.
select a.effect_key, event_key, rule, rule_version, revision, resource, created_at, state, reason, due_at, attempts,
    first_attempt_at, attempt_at, finished_at, lease, sending, in_doubt, destination_id, change, hold_after, claim,
    input::text
from (
    select *
    from {schema}.actions a
    where state = $1 and due_at <= $2
        and (state = 'running' or resource is null or not exists (
            select from {schema}.actions other where other.resource = a.resource and other.state = 'running'
        ))
    order by due_at
    limit $3
    for update skip locked
) a
cross join lateral (select * from {schema}.contents where effect_key = a.effect_key offset 0) c
