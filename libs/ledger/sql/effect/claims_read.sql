array(select slot from {schema}.keys where slot = any ($1)) as claimed,
-- The actions $2 are taken to be new. If one is not, inserting its slot fails. But an imported key is its own slot.
array(select slot from {schema}.keys where slot = any ($2) and exists (select from {schema}.keys where kept_since is not null)) as imported
