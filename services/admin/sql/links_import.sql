-- Under the resource that a checkout would use, so that a later checkout takes its place.
insert into {schema}.links as old (resource, tenant, target, subject)
select distinct on (resource) resource, $1, target, subject
from unnest($2, $3, $4, $5) as new (resource, target, subject, subject_key)
where not exists (select from {schema}.tombstones t where t.subject_key = new.subject_key)
on conflict (resource) do update set subject = excluded.subject where old.subject <> excluded.subject
