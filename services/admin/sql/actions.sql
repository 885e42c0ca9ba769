select effect_key as key, event_key, event_id, rule, item, rule_version, revision, state, version, reason, reason_code, owner, attempts,
    in_doubt, created_at, due_at, first_attempt_at, finished_at, destination_id, change::text, listed_at
