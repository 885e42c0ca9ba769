-- Has every grant's subjects compared if the terms $1 are new. At first, their access is only noted.
with noted as (
    insert into {schema}.announcing as old (terms) values ($1)
    on conflict (is_only_row) do update set terms = $1 where old.terms <> $1
    returning 1
)
insert into {schema}.touched (tenant, target, reason, is_quiet)
select tenant, grant_id, (select 'configuration' from {schema}.announcing), true
from {schema}.grants
where exists (table noted)
