-- What a listing found missing, unless it has come since.
select null::uuid, l.id, l.event_type
from {schema}.listed l
join {schema}.fetches f on f.id = l.fetch_id
where fetch_id = $1 and not exists (
    select from {schema}.events e
    where left(event_id, 64) collate "C" = left(l.id, 64) and event_id = l.id
        and e.source = f.source and received_at > f.created_at - interval '1 hour'
)
order by l.id
limit $2
