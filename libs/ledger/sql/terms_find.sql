-- The seconds from $2 to $3 that may have a row with one of the hashes $1. With $4 as -1, the newest come first.
select array(
    select second
    from (
        select unnest(entries) as entry
        from {schema}.search_terms
        where bucket = any (array(select unnest($1) >> 22)) and last_second >= $2 and first_second <= $3
        union all
        select unnest(entries) from {schema}.new_search_terms where last_second >= $2 and first_second <= $3
    ) entries,
        lateral (select entry & 4294967295) as its (second)
    where entry >> 32 = any ($1) and second between $2 and $3
    group by second
    order by second * $4
    limit $5
)
