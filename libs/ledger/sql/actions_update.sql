-- The fence: a row changes only if it still has the lease that the writer holds. A writer without a lease has
-- locked the row.
update {schema}.actions a
set state = new.state, reason = new.reason, lease = new.lease, due_at = new.due_at,
    first_attempt_at = new.first_attempt_at, attempt_at = new.attempt_at, finished_at = new.finished_at,
    attempts = new.attempts, sending = new.sending, in_doubt = new.in_doubt, destination_id = new.destination_id,
    change = new.change::json
from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) as new (
    effect_key, state, reason, lease, due_at, first_attempt_at, attempt_at, finished_at, attempts, sending, in_doubt,
    destination_id, change, held_lease
)
where a.effect_key = any ($1) and a.effect_key = new.effect_key and a.lease is not distinct from new.held_lease
returning a.effect_key
