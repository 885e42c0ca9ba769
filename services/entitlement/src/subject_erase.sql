-- Removes what the resources $1 have, and what names the customer $3 of the tenant $2. An imported link has only the latter.
with grants as (
    delete from {schema}.grants where resource = any ($1) or (tenant = $2 and customer = $3) returning grant_id
), links as (
    delete from {schema}.links where resource = any ($1) or (tenant = $2 and target = any ($3 || array(table grants))) returning 1
), touched as (
    delete from {schema}.touched where tenant = $2 and target = any ($3 || array(table grants))
), announced as (
    delete from {schema}.announced
    where tenant = $2 and (customer = $3 or grants && array(select md5(grant_id)::uuid from grants))
)
select (select count(*) from grants), (select count(*) from links)
