-- An action that waits for its `not_before` is not late.
select event_key, event_id, state || coalesce(': ' || a.reason, '')
from {schema}.actions a
join {schema}.receipts r using (event_key)
where finished_at is null and source = $1 and created_at between $2 and $3
    and not (state = 'pending' and attempts = 0 and due_at > now())
order by created_at
limit $4
