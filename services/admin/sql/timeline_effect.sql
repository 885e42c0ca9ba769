-- The event has the key $1 and the slot $3. Its actions have the keys $2 and the slots $4.
select claimed_at as at, 'receipt' as step, outcome, reason as detail from {schema}.receipts where event_slot = $3
union all
select claimed_at, 'replay', coalesce(verdict, case when skipped is null then 'no_rule' else 'skipped' end),
    concat_ws(', ', 'rule ' || rule, skipped, reason)
from {schema}.replay_receipts
left join {schema}.replay_actions using (event_key, replay_id)
where event_key = $1 and not is_preview
union all
select finished_at, 'attempt ' || number, outcome, concat_ws('; ', detail, 'after its lease, the worker reported: ' || late_report)
from {schema}.attempts
where effect_key = any ($2)
union all
-- An end that no row of `attempts` tells of: a first success, or an action that stopped between attempts.
select coalesce(finished_at, first_attempt_at, created_at),
    case when attempts = 1 and state = 'done' and coalesce(reason_code, 'note') = 'note' then 'attempt 1' else 'action' end,
    state, concat_ws(', ', reason, destination_id)
from {schema}.all_actions a
where slot = any ($4) and state not in ('pending', 'running')
    and not exists (select from {schema}.attempts t where t.effect_key = a.effect_key and t.number = a.attempts and t.outcome in (a.state, case a.state when 'dead' then 'rejected' end) offset 0)
union all
select at, 'decision', decision, actor || ': ' || note from {schema}.decisions where subject = any ($2)
