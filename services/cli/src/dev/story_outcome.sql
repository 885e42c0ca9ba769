select coalesce(a.state, r.outcome) || coalesce(E'\n' || coalesce(a.reason, r.reason), '')
from {schema}.receipts r
left join {schema}.actions a on a.effect_key = r.actions[1] and a.event_key = r.event_key
where r.event_id = $1 and (coalesce(a.state, '') not in ('pending', 'running') or a.reason_code = 'delayed')
