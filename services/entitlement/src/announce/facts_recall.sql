-- Notes each subject's newest fact as announced, unless a later one is.
insert into {schema}.announced as old (key, tenant, subject, customer, features, fact_id, fact_at, grants)
select distinct on (tenant, subject) md5(json_build_array(tenant, subject)::text)::uuid, *, '{}'::uuid[]
from jsonb_to_recordset($1) as new (tenant text, subject text, customer text, features text[], fact_id uuid, fact_at timestamptz)
order by tenant, subject, fact_at desc
on conflict (key) do update set features = excluded.features, fact_id = excluded.fact_id, fact_at = excluded.fact_at
where old.fact_at is null or old.fact_at < excluded.fact_at
