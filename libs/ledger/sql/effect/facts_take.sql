-- Notes up to $1 of the oldest bundles as relayed, as many as reach $2 bytes, and gives them.
update {schema}.facts set relayed_at = clock_timestamp()
where number = any (array(
    select number
    from (
        select number, sum(size) over (order by number) - size as before
        from (
            select number, octet_length(bundle) as size from {schema}.facts
            where relayed_at is null order by number limit $1 for update skip locked
        ) oldest
    ) sized
    where before < $2
))
returning number, bundle
