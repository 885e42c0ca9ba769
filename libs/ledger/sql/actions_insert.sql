-- There is no `on conflict`. The caller has left out the keys that exist; if a rival inserts one meanwhile, this
-- transaction must fail, and take back whatever it did at the destination.
insert into {schema}.actions (
    effect_key, state, reason, lease, due_at, first_attempt_at, attempt_at, finished_at, attempts, sending, in_doubt,
    destination_id, change, event_key, resource, created_at, rule, rule_version, revision, redone, has_business_key, owner,
    is_replayed
)
select effect_key, state, reason, lease, due_at, first_attempt_at, attempt_at, finished_at, attempts, sending, in_doubt,
    destination_id, change::json, event_key, resource, created_at, rule, rule_version, revision, redone, has_business_key, owner,
    is_replayed
from unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23) as new (
    effect_key, state, reason, lease, due_at, first_attempt_at, attempt_at, finished_at, attempts, sending, in_doubt,
    destination_id, change, event_key, resource, created_at, rule, rule_version, revision, redone, has_business_key, owner,
    is_replayed
)
order by effect_key
