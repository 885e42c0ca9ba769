-- What a listing found missing, unless it has come since.
select null::uuid, id, event_type
from {schema}.listed
where fetch_id = $1 and id = any (array(
    select id from {schema}.listed where fetch_id = $1
    except
    select event_id from {schema}.event_history
    where source = (select source from {schema}.fetches where id = $1)
        and received_at > (select created_at - interval '1 hour' from {schema}.fetches where id = $1)
))
order by id
limit $2
