use std::{fmt::Display, path::PathBuf, rc::Rc, sync::LazyLock};

use toml::{Table, Value};

use crate::{
    Document, Setting,
    document::join,
    fault::{Place, nearest},
};

static EMPTY: LazyLock<Table> = LazyLock::new(Table::new);

/// One table of the file. A method that gives `None` for a key that is wrong or required has recorded a fault.
#[derive(Clone)]
pub struct Section<'a> {
    pub(crate) document: &'a Document,
    path: String,
    table: &'a Table,
    /// A table that is only glanced at records no faults, and no key as read.
    is_glance: bool,
    /// Further variables that expressions in this table, and below it, may use.
    variables: Rc<[String]>,
}

impl<'a> Section<'a> {
    pub(crate) fn open(document: &'a Document, path: String, table: &'a Table) -> Self {
        let keys = table.keys().cloned().collect();
        document.reading.borrow_mut().tables.entry(path.clone()).or_default().0 = keys;
        Self { document, path, table, is_glance: false, variables: Rc::default() }
    }

    fn child(&self, path: String, table: &'a Table) -> Self {
        match self.is_glance {
            true => Self { path, table, ..self.clone() },
            false => Self { variables: self.variables.clone(), ..Self::open(self.document, path, table) },
        }
    }

    /// The whole file, for a look at tables that another reader checks.
    pub fn glance_at_root(&self) -> Self {
        Self { path: String::new(), table: &self.document.table, is_glance: true, ..self.clone() }
    }

    /// A table that was glanced at, for recording a fault in it.
    pub fn in_earnest(&self) -> Self {
        Self { is_glance: false, ..self.clone() }
    }

    pub fn with_variables(&self, variables: &[String]) -> Self {
        Self { variables: variables.into(), ..self.clone() }
    }

    pub fn variables(&self) -> &[String] {
        &self.variables
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn is_empty_list(&self, key: &str) -> bool {
        self.value(key).and_then(Value::as_array).is_some_and(Vec::is_empty)
    }

    pub fn optional<T: Setting>(&self, key: &str) -> Option<T> {
        let value = self.value(key)?;
        let setting = T::from_toml(value);
        if setting.is_none() {
            self.unusable(key, value, &T::expected());
        }
        setting
    }

    /// An optional whole number from 1 to `most`.
    pub fn count(&self, key: &str, most: u32) -> Option<u32> {
        let count = self.value(key)?.as_integer().and_then(|count| count.try_into().ok());
        let count = count.filter(|count| (1..=most).contains(count));
        if count.is_none() {
            self.unusable(key, self.value(key)?, &format!("a whole number from 1 to {most}, without quotes"));
        }
        count
    }

    pub(crate) fn unusable(&self, key: &str, value: &Value, expected: &str) {
        self.fault(
            key,
            format_args!("this {} cannot be used here", value.type_str()),
            format_args!("write {expected}"),
        );
    }

    /// `example` is a value in TOML, shown as the fix when the key is missing.
    pub fn required<T: Setting>(&self, key: &str, example: &str) -> Option<T> {
        if !self.has(key) {
            self.fault(key, "is missing", format_args!("add a line such as `{key} = {example}`"));
        }
        self.optional(key)
    }

    /// What an optional key chooses from a fixed list. Letter case does not matter.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let word: String = self.optional(key)?;
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
        if chosen.is_none() {
            self.unknown(key, &word, choices.iter().map(|(name, _)| *name));
        }
        chosen.map(|(_, value)| *value)
    }

    pub fn required_choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        if !self.has(key) {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.fault(key, "is missing", format_args!("add `{key}` with one of: {}", names.join(", ")));
        }
        self.choice(key, choices)
    }

    /// The path that a key names, relative to the configuration file.
    pub fn file(&self, key: &str) -> Option<PathBuf> {
        self.optional::<String>(key).map(|path| self.document.folder().join(path))
    }

    /// Text that is given outright or as `{ file = "path" }`. The file then counts as part of the configuration.
    pub fn text_or_file(&self, key: &str) -> Option<String> {
        if !self.value(key)?.is_table() {
            return self.optional(key);
        }
        let table = self.section(key);
        let path = self.document.folder().join(table.required::<String>("file", "\"receipt.txt\"")?);
        let unreadable = |error| {
            self.fault(key, format_args!("{} cannot be read: {error}", path.display()), "put the text there, as UTF-8")
        };
        let text = std::fs::read_to_string(&path)
            .map_err(unreadable)
            .ok()?
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n");
        self.document.reading.borrow_mut().included.insert(table.path, text.clone());
        Some(text)
    }

    /// A table under this one. It is empty if the file has none.
    pub fn section(&self, key: &str) -> Section<'a> {
        let value = self.value(key);
        if value.is_some_and(|value| !value.is_table()) {
            self.fault(key, "is not a table", format_args!("put its keys under [{}]", join(&self.path, key)));
        }
        self.child(join(&self.path, key), value.and_then(Value::as_table).unwrap_or(&EMPTY))
    }

    /// The tables of a list, such as `[[effects.mail.rules]]`.
    pub fn list(&self, key: &str) -> Vec<Section<'a>> {
        let Some(value) = self.value(key) else { return Vec::new() };
        let path = join(&self.path, key);
        let tables = value.as_array().and_then(|list| list.iter().map(Value::as_table).collect::<Option<Vec<_>>>());
        let Some(tables) = tables else {
            self.fault(key, "is not a list of tables", format_args!("start each entry with [[{path}]]"));
            return Vec::new();
        };
        let open = |(index, table)| self.child(format!("{path}[{index}]"), table);
        tables.into_iter().enumerate().map(open).collect()
    }

    /// The keys of a table in which the user chooses them.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.table.keys().map(String::as_str)
    }

    /// The keys that have been asked for so far.
    pub fn asked(&self) -> Vec<String> {
        self.document.reading.borrow().tables.get(&self.path).into_iter().flat_map(|table| table.1.clone()).collect()
    }

    /// Leaves the keys of this table unchecked: they belong to another program, or depend on a key at fault.
    pub fn skip(&self) {
        self.keys().for_each(|key| _ = self.value(key));
    }

    /// The table in a form that does not depend on layout or on the order of keys, with the files read for it.
    pub fn canonical(&self) -> String {
        let reading = self.document.reading.borrow();
        let included = reading.included.iter().filter(|(key, _)| key.starts_with(&join(&self.path, "")));
        included.fold(canonical(&self.table.clone().into()), |all, (_, text)| format!("{all}{text:?}"))
    }

    pub fn fault(&self, key: &str, problem: impl Display, fix: impl Display) {
        let fault = self.place(key).fault(problem, fix);
        self.document.reading.borrow_mut().faults.extend((!self.is_glance).then_some(fault));
    }

    /// Whether a fault is on record in this table or below it, which may explain another.
    pub fn has_faults(&self) -> bool {
        self.document.reading.borrow().faults.iter().any(|fault| fault.place.key.starts_with(&join(&self.path, "")))
    }

    /// Records that `word` is none of the `known` ones.
    pub fn unknown<'k>(&self, key: &str, word: &str, known: impl IntoIterator<Item = &'k str>) {
        let known = Vec::from_iter(known);
        let fix = match nearest(word, known.iter().copied()) {
            Some(near) => format!("did you mean \"{near}\"?"),
            None if known.is_empty() => "define it first".to_owned(),
            None => format!("use one of: {}", known.join(", ")),
        };
        self.fault(key, format_args!("{word:?} is not known"), fix);
    }

    pub(crate) fn place(&self, key: &str) -> Place {
        self.document.place(join(&self.path, key))
    }

    pub(crate) fn value(&self, key: &str) -> Option<&'a Value> {
        if !self.is_glance {
            self.document.reading.borrow_mut().tables.entry(self.path.clone()).or_default().1.insert(key.to_owned());
        }
        self.table.get(key)
    }
}

pub(crate) fn canonical(value: &Value) -> String {
    match value {
        Value::Table(table) => {
            let mut members: Vec<_> =
                table.iter().map(|(key, value)| format!("{key:?}={}", canonical(value))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        Value::Array(list) => format!("[{}]", Vec::from_iter(list.iter().map(canonical)).join(",")),
        Value::String(text) => format!("{:?}", text.replace("\r\n", "\n")),
        other => other.to_string(),
    }
}
