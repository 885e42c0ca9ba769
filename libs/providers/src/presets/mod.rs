mod stripe;

use std::sync::Arc;

use config::Section;

use crate::provider::Provider;

/// Reads a provider's own keys from its source's table.
type Read = fn(&Section) -> Option<Arc<dyn Provider>>;

/// The names go into event keys, so they never change.
const PRESETS: [(&str, Read); 1] = [("stripe", stripe::read)];

pub(crate) fn read(source: &Section) -> Option<(&'static str, Arc<dyn Provider>)> {
    let (name, read) = source.required_choice("provider", &PRESETS.map(|preset| (preset.0, preset)))?;
    Some((name, read(source)?))
}
