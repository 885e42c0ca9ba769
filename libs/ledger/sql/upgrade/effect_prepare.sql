create index if not exists format_1_unfinished on {schema}.format_1_actions (resource) where finished_at is null;

-- A receipt now lists the actions that replays have added too.
update {schema}.format_1_receipts r
set actions = r.actions || array(select unnest(added.actions) except select unnest(r.actions))
from (
    select a.event_key, array_agg(distinct effect_key) as actions
    from {schema}.replay_actions a
    join {schema}.replay_receipts using (event_key, replay_id)
    join {schema}.format_1_actions using (effect_key)
    where not is_preview
    group by a.event_key
) added
where r.event_key = added.event_key and not added.actions <@ r.actions;
