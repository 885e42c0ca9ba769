delete from {schema}.format_1_resources
where resource = any (array(
    select resource from {schema}.format_1_resources where resource >= coalesce($1, '00000000-0000-0000-0000-000000000000') order by 1 limit $2
))
returning resource, heads
