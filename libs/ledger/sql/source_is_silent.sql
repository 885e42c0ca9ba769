select exists (select from {schema}.manifests where migrated_at < $2 and manifest -> 'names' @> $4)
    and not exists (
        select from {schema}.events
        where hashtext(source) = hashtext($1) and source = $1 and received_at > $2 and (origin <> 'fetched' or $3)
    )
