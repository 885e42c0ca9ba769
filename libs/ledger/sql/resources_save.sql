with saved as (
    update {schema}.resources r
    set heads = new.heads::json, updated_at = $3
    from unnest($1, $2) as new (resource, heads)
    where r.resource = any ($1) and r.resource = new.resource
)
update {schema}.actions set state = 'pending', due_at = $3 where state = 'held' and resource = any ($1)
