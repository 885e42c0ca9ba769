-- Waits until the transaction may write the tables with these numbers: beside other batches, or alone. After half a second
-- it goes on regardless, as turns only make batches quicker.
create or replace function {schema}.take_turn(tables integer[], is_alone boolean)
returns boolean language plpgsql set lock_timeout = '500ms' as $hooklatch$
declare
    number integer;
begin
    foreach number in array tables loop
        if is_alone then
            perform pg_advisory_xact_lock(hashtext('hooklatch turn'), number);
        else
            perform pg_advisory_xact_lock_shared(hashtext('hooklatch turn'), number);
        end if;
    end loop;
    return true;
exception when lock_not_available or deadlock_detected then
    return true;
end
$hooklatch$
