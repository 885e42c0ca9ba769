-- The events of the actions that have something to erase, or a resource that may have.
select distinct event_key
from {schema}.format_1_actions
where ctid >= $1::tid and ctid < $2::tid
    and (coalesce(reason, destination_id, change::text, resource::text) is not null or attempts > 1)
