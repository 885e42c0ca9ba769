payloads as (
    insert into {schema}.payloads (lowest, deliveries, bundle)
    select ($1)[first], ($1)[first:last], bundle from unnest($2, $3, $4) as new (first, last, bundle)
)
