create temporary table left_behind (what text) on commit drop;
do $$
declare
    old regclass;
    detail text;
begin
    for old in select oid from pg_class where relnamespace = '{schema}'::regnamespace and relkind = 'r' and relname like 'format\_1\_%' loop
        begin
            execute format('drop table %s', old);
        exception when dependent_objects_still_exist then
            get stacked diagnostics detail = pg_exception_detail;
            insert into left_behind values (detail);
            execute format('alter table %s rename to %I', old, 'unused_' || (select relname from pg_class where oid = old));
        end;
    end loop;
end
$$;
drop function if exists {schema}.set_aside, {schema}.take_over, {schema}.stop_format_1_attempts cascade;
alter table if exists {schema}.contents drop column if exists subject_key, drop column if exists hold_after, drop column if exists claim;
