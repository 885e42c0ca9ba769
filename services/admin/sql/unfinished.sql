-- By the time of the event, since a replay's action is created much later. One that waits for its time or for an event is not late.
select event_key, event_id, state || coalesce(': ' || reason, '')
from {schema}.work
where source = $1 and received_at between $2 and $3 and (state = 'pending' and attempts = 0 and (due_at > now() or (prepare_at > now() and not is_failing))) is not true
order by received_at
limit $4
