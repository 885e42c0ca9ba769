with blind as (
    update {schema}.recovery set blind_until = greatest(blind_until, $2) where $2 is not null
)
insert into {schema}.restores as r (restored_to, is_beyond_stream, ranges, events, finished_actions, decisions, lost_imports)
values ($1, $2 is not null, $3, $4, $5, $6, $7)
on conflict ((true)) where finished_at is null do update set
    restored_to = least(r.restored_to, $1),
    is_beyond_stream = r.is_beyond_stream or $2 is not null,
    ranges = case when r.ranges @> $3 then r.ranges else r.ranges || $3 end,
    -- Replicas may each read the same events.
    events = greatest(r.events, $4),
    finished_actions = r.finished_actions + $5,
    decisions = r.decisions + $6,
    lost_imports = r.lost_imports + $7
