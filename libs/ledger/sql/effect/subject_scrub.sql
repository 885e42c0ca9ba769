-- Empties the text that can quote the subject $1, its events $2 or its actions $3, wherever the machine does not keep it: in
-- receipts, signals, attempts, replays' verdicts, and rows of history that a newer row has replaced.
with history as (
    update {schema}.history
    set subject_key = null, destination_id = null, change = null,
        reason = case when reason is not null then $4 end, reason_data = case when reason is not null then $5::json end,
        receipt_reason = case when outcome = 'failed' then $4 else receipt_reason end,
        receipt_reason_data = case when outcome = 'failed' then $5::json else receipt_reason_data end
    where subject_key = $1
), signals as (
    update {schema}.signals set subject_key = null, heard = null, body = null where subject_key = $1
), attempts as (
    update {schema}.attempts set detail = null, late_report = null where effect_key = any ($3)
), replays as (
    update {schema}.replay_actions set reason = null, subject_key = null where subject_key = $1 or event_key = any ($2)
)
delete from {schema}.subjects where subject_key = $1
