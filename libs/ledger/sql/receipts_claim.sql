-- Unique on the event key alone, so a rewound stream fires nothing, whatever the rules have become.
-- PostgreSQL has no arrays of arrays that differ in length, so each receipt's actions are a slice of $10.
with claimed as (
    insert into {schema}.receipts (claimed_at, event_key, fingerprint, source, event_id, outcome, reason, actions)
    select $1, unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), ($10)[unnest($8):unnest($9)]
    on conflict (event_key) do nothing
    returning event_key
)
select array(table claimed)
