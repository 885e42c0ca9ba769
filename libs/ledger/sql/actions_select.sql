-- The start of a query, for the actions that follow it as `a` and their contents as `c`.
-- The columns are named because a prepared `*` fails once a migration adds one.
select a.effect_key, event_key, rule, rule_version, revision, resource, created_at, state, reason, due_at, attempts,
    first_attempt_at, attempt_at, finished_at, lease, sending, in_doubt, destination_id, change, hold_after, claim,
    input::text, redone, has_business_key, owner, is_replayed, trace
