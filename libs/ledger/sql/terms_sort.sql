-- Sorts the new entries into buckets, once there are enough of them to make that worth while, or they are old.
with due as (
    select number, added_at, size from {schema}.new_search_terms order by number limit 2000 for update skip locked
), taken as (
    delete from {schema}.new_search_terms
    where number = any (array(select number from due))
        and (select count(*) = 2000 or sum(size) >= 100000 or min(added_at) < now() - interval '1 week' from due)
    returning first_second, last_second, entries
)
insert into {schema}.search_terms (filed_at, first_second, last_second, bucket, entries)
select $1, (select min(first_second) from taken), (select max(last_second) from taken), entry >> 54, array_agg(entry)
from (select unnest(entries) as entry from taken) new
group by entry >> 54
