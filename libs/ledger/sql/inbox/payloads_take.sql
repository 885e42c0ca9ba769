-- A bundle is given back only if something in it is to stay.
delete from {schema}.payloads
where number = any (array(
    select number
    from unnest($1, $2) as wanted (period, delivery),
        lateral (
            select number from {schema}.payloads where lowest between period and delivery and delivery = any (deliveries) offset 0
        ) holder
))
returning deliveries, case when not deliveries <@ $2 then bundle end
