insert into {schema}.links as old (resource, tenant, target, subject)
select distinct on (resource) resource, $1, target, subject
from unnest($2, $3, $4) as new (resource, target, subject)
on conflict (resource) do update set subject = excluded.subject where old.subject <> excluded.subject
