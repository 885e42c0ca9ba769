-- An erasure that the effect has yet to try goes first, or it could remove what the person has done since.
exists (select from {schema}.pauses where kind = 'operator')
    or exists (select from {schema}.requests where request is not null and failure is null and is_erasure and not is_dry_run) as is_paused
