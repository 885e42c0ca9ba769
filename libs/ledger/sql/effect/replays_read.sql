(
    select json_agg(json_build_array(replay_id, event_key)) from {schema}.replay_receipts where event_key = any ($2) and replay_id = any ($1)
) as replayed,
(
    select json_agg(json_build_array(replay_id, effect_key, verdict)) from {schema}.replay_actions where replay_id = any ($1) and effect_key = any ($3)
) as verdicts
