-- The update changes nothing, but takes the row's lock and returns it.
insert into {schema}.resources as r (resource, heads)
select distinct on (resource) resource, '{}' from unnest($1::uuid[]) as resource
order by resource
on conflict (resource) do update set heads = r.heads
returning resource, heads
