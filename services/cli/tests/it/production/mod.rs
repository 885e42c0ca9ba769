//! Restores, backups, bad neighbours, large events and bad settings.

mod changes;
mod isolation;
mod limits;
mod pooler;
mod restores;
