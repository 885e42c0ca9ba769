-- Format 2. A ledger is ready for use once `migrate` has recorded a manifest with that format.
alter table {schema}.manifests rename to manifest_history;
alter table {schema}.manifest_history add column format integer not null default 1;

-- A program for format 1 reads `manifests` before it claims or migrates. This stops it, and tells its operator why. An
-- entitlement effect is only told that its rules are out of date, so that its read API stays ready.
create function {schema}.stop_format_1() returns uuid language plpgsql stable as $$
begin
    if to_regclass('{schema}.grants') is null then
        raise exception 'not claiming: `hooklatch migrate` has upgraded this ledger to format 2, which this program is too old for. Run the new release; events wait in the stream until then';
    end if;
    return 'ffffffff-ffff-ffff-ffff-ffffffffffff';
end
$$;
create view {schema}.manifests as
select number, migrated_at, jsonb_set(manifest, '{rules_hash}', to_jsonb({schema}.stop_format_1())) as manifest
from {schema}.manifest_history;

alter table {schema}.counts add column last_pushed_at timestamptz;
update {schema}.counts set last_pushed_at = last_at where what = 'first';
create index counts_of_source on {schema}.counts (source, minute) where source <> '';

create index undecodable_by_age on {schema}.undecodable (stored_at);
create index decisions_by_age on {schema}.decisions (at);
create index decisions_to_pause on {schema}.decisions (decision, at) where decision in ('pause', 'resume');

-- Where a key that is made from an event's ID is in the table `keys`. `libs/ledger/src/slot.rs` says why.
create function {schema}.slot(event_id text, key uuid) returns uuid language sql stable parallel safe
return encode(substr(convert_to(coalesce(event_id, ''), 'UTF8') || '\x00000000000000000000', 5, 6) || substr(uuid_send(key), 7), 'hex')::uuid;

create function {schema}.is_slot_of(slot uuid, key uuid) returns boolean language sql immutable parallel safe
return substr(uuid_send(slot), 7) = substr(uuid_send(key), 7);

-- The search index. An entry has the hash of a term, such as an object's ID, in its upper half, and in its lower half a
-- second in which a row of history has that term. Each claim adds one row to `new_search_terms`. Those rows are later sorted
-- into `search_terms` in bulk, by the first bits of the hash.
create table {schema}.new_search_terms (
    number bigint generated always as identity primary key,
    added_at timestamptz not null default now(),
    first_second bigint not null,
    last_second bigint not null,
    size integer not null,
    entries bigint[] not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
create table {schema}.search_terms (
    filed_at timestamptz not null,
    first_second bigint not null,
    last_second bigint not null,
    bucket integer not null,
    entries bigint[] not null
) partition by range (filed_at);
create index search_terms_by_bucket on {schema}.search_terms (bucket, last_second, first_second);
alter table {schema}.new_search_terms alter column entries set storage external, alter column entries set statistics 0;
alter table {schema}.search_terms alter column entries set storage external, alter column entries set statistics 0;

-- One row. Pruning deletes the keys of what was filed before `cutoff`, has got as far as `reached`, and then drops the
-- partitions.
create table {schema}.pruning (
    is_only_row boolean primary key default true check (is_only_row),
    cutoff timestamptz,
    reached timestamptz,
    failure text,
    failing_since timestamptz
);
insert into {schema}.pruning default values;

-- It changes whenever the ledger could have lost a commit: with each start of a server, and when the tables are made anew.
create function {schema}.incarnation() returns text language sql stable parallel safe
return extract(epoch from pg_postmaster_start_time())::text || ' ' || pg_relation_filenode('{schema}.positions')::text;

-- One row. Nothing is claimed or attempted unless `verified` is the present incarnation.
create table {schema}.recovery (
    is_only_row boolean primary key default true check (is_only_row),
    verified text not null,
    -- A restore has lost all record of the attempts from before this time.
    blind_until timestamptz
);
insert into {schema}.recovery (verified) values ({schema}.incarnation());

-- Each time that the ledger was found to have forgotten something.
create table {schema}.restores (
    number bigint generated always as identity primary key,
    found_at timestamptz not null default now(),
    -- When the newest message that the ledger still knew was stored.
    restored_to timestamptz not null,
    -- The ranges of the stream that the recovery has to read.
    ranges jsonb not null,
    events bigint not null default 0,
    finished_actions bigint not null default 0,
    decisions bigint not null default 0,
    lost_imports bigint not null default 0,
    in_doubt bigint not null default 0,
    is_beyond_stream boolean not null,
    finished_at timestamptz,
    acknowledged_at timestamptz
);
create unique index restores_unfinished on {schema}.restores ((true)) where finished_at is null;

-- Marks on their way to the stream.
create table {schema}.marks (
    number bigint generated always as identity primary key,
    body text not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- History has a partition for each week. The services' role need not own the tables, so these functions run as the owner.
-- They refuse a role that may only read.
create function {schema}.require_writer() returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    if not has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), '{schema}.keys', 'delete') then
        raise insufficient_privilege using message = 'only a role that may delete from {schema}.keys can change partitions';
    end if;
end
$$;

create view {schema}.partitioned_tables as
select oid as parent, relname::text as name
from pg_class
where relnamespace = '{schema}'::regnamespace and relkind = 'p' and relname in ('history', 'attempts', 'event_history', 'search_terms');

-- Makes the partitions for the week of `at` and for the next. Attaching a table, unlike creating a partition, waits for no
-- reader or writer.
create function {schema}.add_partitions(at timestamptz) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set timezone = 'UTC' set lock_timeout = '5s' as $$
declare
    missing record;
begin
    perform {schema}.require_writer();
    for missing in
        select name, week, name || to_char(week, '_YYYYMMDD') as partition
        from {schema}.partitioned_tables, generate_series(date_bin('7 days', at, 'epoch'), at + interval '7 days', '7 days') week
        where to_regclass('{schema}.' || name || to_char(week, '_YYYYMMDD')) is null
        order by 1, 2
    loop
        perform pg_advisory_xact_lock('{schema}.pruning'::regclass::oid::bigint);
        begin
            execute format('create table {schema}.%I (like {schema}.%I including all)', missing.partition, missing.name);
        exception when duplicate_table or duplicate_object or unique_violation then
            continue;
        end;
        execute format('alter table {schema}.%I replica identity full', missing.partition);
        execute format(
            'alter table {schema}.%I attach partition {schema}.%I for values from (%L) to (%L)',
            missing.name, missing.partition, missing.week, missing.week + interval '7 days'
        );
    end loop;
end
$$;

-- Drops one partition whose week has ended by `cutoff`, and gives whether there was one. Claims queue behind its lock, so it
-- does not ask for that during a backup, and gives up soon if a long query is in the way.
create function {schema}.drop_partition(cutoff timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set timezone = 'UTC' set lock_timeout = '200ms' as $$
declare
    expired regclass;
begin
    perform {schema}.require_writer();
    select inhrelid into expired
    from {schema}.partitioned_tables join pg_inherits on inhparent = parent
    where to_date(right(inhrelid::regclass::text, 8), 'YYYYMMDD') + interval '7 days' <= cutoff
    limit 1;
    if expired is not null then
        -- Only a dump keeps a lock on the table of migrations.
        if exists (
            select from pg_locks join pg_database d on d.oid = database and datname = current_database()
            where relation = to_regclass('{schema}._migrations_journal')
        ) then
            raise lock_not_available using message = 'a backup is reading the history';
        end if;
        execute format('drop table %s', expired);
    end if;
    return expired is not null;
end
$$;

-- These two serve the next migration of the inbox or effect, and `migrate` drops them afterwards. They put views in the
-- place of tables in such a way that users' own views and grants go on working.
create function {schema}.set_aside(names text[]) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    name text;
begin
    create temporary table users_views on commit drop as
    select distinct v.oid::regclass::text as view, pg_get_viewdef(v.oid) as definition, v.reloptions
    from pg_depend join pg_rewrite r on r.oid = objid and classid = 'pg_rewrite'::regclass join pg_class v on v.oid = r.ev_class
    where v.relkind = 'v' and refobjid = any (array(select ('{schema}.' || unnest(names))::regclass));
    foreach name in array names loop
        execute format('alter table {schema}.%I rename to %I', name, 'format_1_' || name);
    end loop;
end
$$;

create function {schema}.take_over(names text[]) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    old record;
begin
    for old in
        select name, privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end as role
        from unnest(names) name join pg_class c on c.oid = ('{schema}.format_1_' || name)::regclass, aclexplode(relacl)
        where grantee <> relowner
    loop
        if old.privilege_type = 'SELECT' then
            execute format('grant select on {schema}.%I to %s', old.name, old.role);
        elsif old.privilege_type = 'DELETE' then
            execute format('grant select, insert, update, delete on all tables in schema {schema} to %s', old.role);
        end if;
    end loop;
    for old in table pg_temp.users_views loop
        begin
            execute format(
                'create or replace view %s %s as %s',
                old.view, 'with (' || array_to_string(old.reloptions, ', ') || ')', old.definition
            );
        exception when others then
            -- It names a column that is gone, or belongs to another role. `migrate` names it when it drops the old tables.
            null;
        end;
    end loop;
end
$$;
