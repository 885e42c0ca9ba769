use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use toml::{
    Table, Value,
    de::{DeTable, DeValue},
};

use crate::{
    Fault, Faults, Section,
    fault::{Place, nearest},
};

/// A parsed configuration file, and what its readers have asked for and found wrong so far.
pub struct Document {
    file: Arc<str>,
    folder: PathBuf,
    pub(crate) table: Table,
    lines: HashMap<String, usize>,
    pub(crate) reading: RefCell<Reading>,
}

#[derive(Default)]
pub(crate) struct Reading {
    pub faults: Vec<Fault>,
    /// By table: the keys that it has, and those that were asked for.
    pub tables: BTreeMap<String, (Vec<String>, BTreeSet<String>)>,
    /// By key, the text of each file that stands in for a value.
    pub included: BTreeMap<String, String>,
    pub secrets: Vec<(String, TrySecret)>,
}

type TrySecret = Box<dyn Fn() -> Option<Fault>>;

impl Document {
    pub fn load(path: &Path) -> Result<Self, Faults> {
        let place = Place { file: path.display().to_string().into(), line: 1, key: String::new() };
        let text = fs::read_to_string(path).map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidData => place.fault("the file is not UTF-8", "save it as UTF-8"),
            _ => place.fault(error, "run `hooklatch init`, or name a file with --config or HOOKLATCH_CONFIG"),
        })?;
        Self::parse(path, &text)
    }

    /// `path` names the file in messages, and anchors relative paths in it.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Faults> {
        let file: Arc<str> = path.display().to_string().into();
        let line = |offset: usize| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        // The parser's own rendering would quote the line, which may hold a secret.
        let syntax = |error: &toml::de::Error| {
            let line = line(error.span().map_or(0, |span| span.start));
            Place { file: file.clone(), line, key: String::new() }.fault(error.message(), "make the line valid TOML")
        };
        let (spanned, errors) = DeTable::parse_recoverable(text);
        // After one error the parser is out of step, and blames lines that are right.
        Faults::check(
            errors.iter().min_by_key(|error| error.span().map(|span| span.start)).map(syntax).into_iter().collect(),
        )?;
        let table = text.parse().map_err(|error| syntax(&error))?;

        let mut lines = HashMap::new();
        find_lines("", &DeValue::Table(spanned.into_inner()), &line, &mut lines);
        let folder = path.parent().unwrap_or(Path::new("")).to_owned();
        Ok(Self { file, folder, table, lines, reading: RefCell::default() })
    }

    pub fn root(&self) -> Section<'_> {
        Section::open(self, String::new(), &self.table)
    }

    /// Looks at a value without reading it as a setting.
    pub fn get(&self, path: &[&str]) -> Option<&Value> {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(self.table.get(*first)?, |value, key| value.get(key))
    }

    /// Gives a key a value, as if the file did. What was read before no longer counts.
    pub fn set(&mut self, path: &[&str], value: &str) {
        self.reading.take();
        let Some((key, parents)) = path.split_last() else { return };
        let table = parents.iter().try_fold(&mut self.table, |table, parent| {
            table.entry(*parent).or_insert_with(|| Table::new().into()).as_table_mut()
        });
        if let Some(table) = table {
            table.insert((*key).to_owned(), Value::from(value));
        }
    }

    /// Ends a reading: gives back what was read, or every fault, unknown keys included.
    pub fn finish<T>(&self, settings: Option<T>) -> Result<T, Faults> {
        let mut faults = std::mem::take(&mut self.reading.borrow_mut().faults);
        for (table, (present, asked)) in std::mem::take(&mut self.reading.borrow_mut().tables) {
            for key in present.iter().filter(|key| !asked.contains(*key)) {
                let fix = match nearest(key, asked.iter().map(String::as_str)) {
                    Some(near) => format!("did you mean `{near}`?"),
                    None => format!("remove it; the keys here are {}", Vec::from_iter(asked.clone()).join(", ")),
                };
                faults.push(self.place(join(&table, key)).fault("unknown key", fix));
            }
        }
        Faults::check(faults)?;
        Ok(settings.expect("a reader that gives up has recorded a fault"))
    }

    /// Tries each secret or URL whose key `used` accepts, and lists those that cannot be had here.
    pub fn unresolved(&self, used: impl Fn(&str) -> bool) -> Vec<Fault> {
        let reading = self.reading.borrow();
        reading.secrets.iter().filter(|(key, _)| used(key)).filter_map(|(_, resolve)| resolve()).collect()
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn place(&self, key: String) -> Place {
        let enclosing = key.rmatch_indices(['.', '[']).map(|(end, _)| &key[..end]);
        let line = [key.as_str()].into_iter().chain(enclosing).find_map(|key| self.lines.get(key));
        Place { file: self.file.clone(), line: line.copied().unwrap_or(1), key }
    }
}

pub(crate) fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}

fn find_lines(path: &str, value: &DeValue, line: &impl Fn(usize) -> usize, lines: &mut HashMap<String, usize>) {
    let children: Vec<_> = match value {
        DeValue::Table(table) => {
            table.iter().map(|(key, value)| (join(path, key.get_ref()), key.span(), value)).collect()
        }
        DeValue::Array(array) => {
            array.iter().enumerate().map(|(index, value)| (format!("{path}[{index}]"), value.span(), value)).collect()
        }
        _ => return,
    };
    for (path, span, value) in children {
        find_lines(&path, value.get_ref(), line, lines);
        lines.insert(path, line(span.start));
    }
}
