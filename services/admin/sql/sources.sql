select name, coalesce(deliveries, 0) as deliveries, coalesce(duplicates, 0) as duplicates,
    (select count(*) from {schema}.quarantine where closed_at is null and source = name) as quarantined,
    coalesce(
        last_at,
        (select last_at from {schema}.counts where source = name and source <> '' order by minute desc, last_at desc limit 1)
    ) as last_seen
from unnest($1::text[]) with ordinality as sources (name, place)
left join (
    select source, sum(count)::bigint as deliveries, (sum(count) filter (where what = 'duplicate'))::bigint as duplicates,
        max(last_at) as last_at
    from {schema}.counts
    where minute >= date_trunc('minute', $2)
    group by source
) counts on source = name
order by place
