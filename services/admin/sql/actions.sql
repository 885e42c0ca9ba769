select effect_key as key, a.event_key, (select event_id from {schema}.receipts r where r.event_key = a.event_key),
    rule, rule_version, revision, state, reason, owner, attempts, in_doubt, created_at, due_at, first_attempt_at,
    finished_at, destination_id, change::text
from {schema}.actions a
where true
