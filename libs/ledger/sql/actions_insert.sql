-- There is no `on conflict`. The caller has left out the keys that exist; if a rival inserts one meanwhile, this
-- transaction must fail, and take back whatever it did at the destination.
insert into {schema}.actions (
    effect_key, state, reason, lease, due_at, first_attempt_at, attempt_at, finished_at, attempts, sending, in_doubt,
    destination_id, change, event_key, resource, created_at, rule, rule_version, revision, redone, has_business_key, owner,
    is_replayed
)
select unnest($1), unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8), unnest($9),
    unnest($10), unnest($11), unnest($12), unnest($13)::json, unnest($14), unnest($15), unnest($16), unnest($17),
    unnest($18), unnest($19), unnest($20), unnest($21), unnest($22), unnest($23)
