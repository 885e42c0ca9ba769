-- The unfinished actions of the resources $1, and up to $2 of those that have none, each with whether it has a receipt.
with old as (
    delete from {schema}.format_1_actions
    where effect_key = any (array(
        select effect_key from {schema}.format_1_actions where finished_at is null and resource = any ($1)
        union all
        (select effect_key from {schema}.format_1_actions where finished_at is null and resource is null limit $2)
    ))
    returning *
)
select json_build_object(
    'origin', json_build_object(
        'key', effect_key, 'item', '', 'resource', resource, 'has_business_key', has_business_key, 'is_replayed', is_replayed,
        'created_at', created_at,
        'event', json_build_object('key', event_key, 'source', coalesce(source, ''), 'id', coalesce(event_id, ''), 'subject', subject_key),
        'rule', json_build_object('name', rule, 'version', rule_version, 'revision', revision)
    ),
    'tally', json_build_object(
        'version', 0, 'attempts', attempts, 'first_attempt_at', first_attempt_at, 'redone', redone, 'owner', owner,
        'has_redo', redone > 0 or exists (select from {schema}.decisions where subject = effect_key and decision = 'redo')
    ),
    'state', state, 'reason', reason, 'due_at', due_at, 'attempt_at', attempt_at, 'lease', lease, 'sending', sending,
    'in_doubt', in_doubt, 'has_input', coalesce(has_input, false), 'size', coalesce(size, 0), 'hold_after', hold_after, 'claim', claim
), source is not null
from old
left join lateral (
    select subject_key, hold_after, claim, input is not null as has_input, octet_length(input::text) as size
    from {schema}.contents c where c.effect_key = old.effect_key offset 0
) content on true
left join lateral (select source, event_id from {schema}.format_1_receipts r where r.event_key = old.event_key offset 0) receipt on true
