use config::{Fault, Secret, Section};
use http::{HeaderMap, HeaderName, HeaderValue};

/// A table of request headers, each of which may be a secret.
#[derive(Clone)]
pub struct Headers(Vec<(HeaderName, Secret<HeaderValue>)>);

impl Headers {
    pub fn read(table: &Section) -> Self {
        let value = |text: &str| text.parse().map_err(|_| "write it on one line".to_owned());
        let header = |key: &str| {
            let name =
                key.parse().map_err(|_| table.fault(key, "this is not a header's name", "use letters, digits and `-`"));
            name.ok().zip(table.secret(key, value))
        };
        Self(table.keys().filter_map(header).collect())
    }

    pub fn resolve(&self) -> Result<HeaderMap, Fault> {
        self.0.iter().map(|(name, value)| Ok((name.clone(), value.resolve()?))).collect()
    }
}
