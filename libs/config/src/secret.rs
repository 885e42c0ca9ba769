use std::{collections::BTreeMap, env, fmt, fs, path::PathBuf, sync::Arc};

use toml::Value;

use crate::{Fault, Section, fault::Place};

const FORMS: &str = r#"a string, { env = "NAME" } or { file = "path" }"#;

/// Turns a secret's text into what its user needs. The error says what to write, and must not repeat the text.
type Parse<T> = Arc<dyn Fn(&str) -> Result<T, String> + Send + Sync>;

/// A secret or URL. It is read only by the process that uses it.
pub struct Secret<T = Hidden> {
    place: Place,
    origin: Origin,
    parse: Parse<T>,
}

#[derive(Clone)]
enum Origin {
    Literal(String),
    Env(String),
    File(PathBuf),
    Missing { fix: String },
}

/// A secret's text, which does not show when it is printed.
#[derive(Clone)]
pub struct Hidden(String);

impl Hidden {
    pub fn parse(text: &str) -> Result<Self, String> {
        Ok(Self(text.to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl Secret {
    /// One that the program has made, and the file knows nothing of.
    pub fn made(text: String) -> Self {
        let place = Place { file: "".into(), line: 0, key: String::new() };
        Self { place, origin: Origin::Literal(text), parse: Arc::new(Hidden::parse) }
    }
}

/// The values of some keys, with what their secrets hold. Two that are equal stand for the same thing.
#[derive(Clone, Default)]
pub struct Identity(Vec<Secret>);

impl Identity {
    /// It holds secrets, so only its hash may be stored. A secret that cannot be had here counts as empty.
    pub fn resolve(&self) -> Hidden {
        Hidden(
            self.0.iter().map(|part| format!("{:?}", part.resolve().map(|part| part.0).unwrap_or_default())).collect(),
        )
    }
}

impl<T> Secret<T> {
    pub(crate) fn unusable(&self, fix: impl fmt::Display) -> Fault {
        self.place.fault("the value cannot be used", fix)
    }

    pub fn resolve(&self) -> Result<T, Fault> {
        let text = match &self.origin {
            Origin::Literal(text) => text.clone(),
            Origin::Env(name) => env::var(name).map_err(|_| {
                self.place.fault(format_args!("the environment variable {name} is not set"), "set it for this process")
            })?,
            Origin::File(path) => fs::read_to_string(path).map_err(|error| {
                let problem = format!("{} cannot be read: {error}", path.display());
                self.place.fault(problem, "put the value in that file, as UTF-8")
            })?,
            Origin::Missing { fix } => return Err(self.place.fault("is missing", fix)),
        };
        // Editors and `echo` add these, and no provider's secret has them.
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Err(self.place.fault("is empty", "give it a value"));
        }
        (self.parse)(text).map_err(|fix| self.unusable(fix))
    }
}

impl<T> Clone for Secret<T> {
    fn clone(&self) -> Self {
        Self { place: self.place.clone(), origin: self.origin.clone(), parse: self.parse.clone() }
    }
}

impl Section<'_> {
    pub fn secret<T: 'static>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Option<Secret<T>> {
        self.read_secret(self.place(key), self.value(key)?, Arc::new(parse))
    }

    /// The same for a value that may also be a number or a boolean.
    pub fn scalar_secret<T: 'static>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Option<Secret<T>> {
        match self.value(key)? {
            value @ (Value::Integer(_) | Value::Float(_) | Value::Boolean(_)) => {
                self.read_secret(self.place(key), &value.to_string().into(), Arc::new(parse))
            }
            _ => self.secret(key, parse),
        }
    }

    /// Whether `key` is a table of further keys, rather than a value or a way to give a secret.
    pub fn is_group(&self, key: &str) -> bool {
        self.value(key)
            .and_then(Value::as_table)
            .is_some_and(|table| !table.contains_key("env") && !table.contains_key("file"))
    }

    pub fn required_secret<T: 'static>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Option<Secret<T>> {
        if !self.has(key) {
            self.fault(key, "is missing", format_args!("add `{key}`, as {FORMS}"));
        }
        self.secret(key, parse)
    }

    /// A required list of secrets.
    pub fn secrets<T: 'static>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Option<Vec<Secret<T>>> {
        let Some(list) = self.value(key).and_then(Value::as_array).filter(|list| !list.is_empty()) else {
            self.fault(key, "a list of secrets is needed", format_args!(r#"write `{key} = [{{ env = "NAME" }}]`"#));
            return None;
        };
        let parse: Parse<T> = Arc::new(parse);
        let read = |(index, value)| self.read_secret(self.place(&format!("{key}[{index}]")), value, parse.clone());
        Vec::from_iter(list.iter().enumerate().map(read)).into_iter().collect()
    }

    /// The key `url` of a server that `hooklatch dev` can supply. Its absence is a fault only once it is needed.
    pub fn server_url<T: 'static>(
        &self,
        example: &str,
        parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
    ) -> Secret<T> {
        let (place, parse): (_, Parse<T>) = (self.place("url"), Arc::new(parse));
        let given = self.value("url").and_then(|value| self.read_secret(place.clone(), value, parse.clone()));
        given.unwrap_or_else(|| {
            let fix = format!("set it, such as to \"{example}\"; only `hooklatch dev` runs a private one");
            self.remember(Secret { place, origin: Origin::Missing { fix }, parse })
        })
    }

    /// It is for keys that are also read in another way, and so it reports no fault.
    pub fn identity<'k>(&self, keys: impl IntoIterator<Item = &'k str>) -> Identity {
        let (mut parts, mut values) = (Vec::new(), Vec::from_iter(keys.into_iter().filter_map(|key| self.value(key))));
        while let Some(value) = values.pop() {
            match (self.origin(value), value) {
                (None, Value::Table(table)) => values.extend(BTreeMap::from_iter(table).into_values()),
                (origin, _) => {
                    let origin = origin.unwrap_or_else(|| Origin::Literal(crate::section::canonical(value)));
                    parts.push(Secret { origin, ..Secret::made(String::new()) });
                }
            }
        }
        Identity(parts)
    }

    fn origin(&self, value: &Value) -> Option<Origin> {
        let only = |key| value.as_table().filter(|table| table.len() == 1)?.get(key)?.as_str();
        (value.as_str().map(|text| Origin::Literal(text.to_owned())))
            .or_else(|| only("env").map(|name| Origin::Env(name.to_owned())))
            .or_else(|| only("file").map(|path| Origin::File(self.document.folder().join(path))))
    }

    fn read_secret<T: 'static>(&self, place: Place, value: &Value, parse: Parse<T>) -> Option<Secret<T>> {
        let secret = match self.origin(value) {
            Some(origin @ Origin::Literal(_)) => {
                let secret = Secret { place, origin, parse };
                secret.resolve().map(|_| secret)
            }
            Some(origin) => Ok(self.remember(Secret { place, origin, parse })),
            None => Err(place.fault("this is not a way to give a secret", format_args!("write {FORMS}"))),
        };
        secret.map_err(|fault| self.document.reading.borrow_mut().faults.push(fault)).ok()
    }

    fn remember<T: 'static>(&self, secret: Secret<T>) -> Secret<T> {
        let copy = secret.clone();
        let entry = (secret.place.key.clone(), Box::new(move || copy.resolve().err()) as Box<_>);
        self.document.reading.borrow_mut().secrets.push(entry);
        secret
    }
}
