-- Unique on the event key alone, so a rewound stream fires nothing, whatever the rules have become.
insert into {schema}.receipts (claimed_at, event_key, fingerprint, source, event_id, outcome, reason, actions)
select $1, event_key, fingerprint, source, event_id, outcome, reason, actions::uuid[]
from unnest($2, $3, $4, $5, $6, $7, $8) as r (event_key, fingerprint, source, event_id, outcome, reason, actions)
order by event_key
on conflict (event_key) do nothing
returning event_key
