delete from {schema}.payloads
where ctid = any (array(
    select p.ctid
    from unnest($1, $2) as wanted (period, delivery),
        lateral (
            select ctid from {schema}.payloads where lowest between period and delivery and delivery = any (deliveries) offset 0
        ) p
))
returning deliveries, bundle
