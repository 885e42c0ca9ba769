exists (select from {schema}.pauses where kind = 'operator') as is_paused,
array(select subject_key from {schema}.requests where request is not null and subject_key is not null) as being_erased,
(select blind_until from {schema}.recovery) as blind_until
