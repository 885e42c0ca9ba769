create or replace function {schema}.stop_format_1_attempts() returns trigger language plpgsql as $$
begin
    raise exception 'no new attempts: `hooklatch migrate` is upgrading this ledger to format 2. Let it finish, and run the new release';
end
$$;
create or replace trigger stop_format_1_attempts before update on {schema}.actions
for each row when (new.state = 'running' and old.state <> 'running') execute function {schema}.stop_format_1_attempts();
