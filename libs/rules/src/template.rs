use std::io;

use config::Section;
use minijinja::{AutoEscape, Environment, ErrorKind, Output, State, Value, value::ValueKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    Context, Error,
    engine::{environment, failure, of_rule},
    source,
};

const MAX_OUTPUT: usize = 1 << 20;

/// All but the characters that mean nothing in any part of a URL or form.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Stands for an empty value in a path, and encloses each printed value in a JSON template.
/// JSON has no raw control characters, so no value can hold one.
const MARK: char = '\u{1}';

/// What a template's output is, and so how values are escaped in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Escape {
    Text,
    Html,
    /// Inside quotes a value is escaped text; outside, it is printed as JSON.
    Json,
    /// A query or a form.
    Url,
    /// The same, where an empty value before the `?` is an error: `/users/` is not one user.
    Path,
}

/// A MiniJinja template, such as `Hello {{ body.data.object.name }}`.
pub struct Template {
    what: String,
    escape: Escape,
    environment: Environment<'static>,
}

impl Template {
    pub fn required(section: &Section, key: &str, example: &str) -> Option<Self> {
        if !section.has(key) {
            section.required::<String>(key, &format!("{example:?}"));
        }
        Self::optional(section, key, Escape::Text)
    }

    /// The key is the template's text, or `{ file = "path" }`.
    pub fn optional(section: &Section, key: &str, escape: Escape) -> Option<Self> {
        let compiled = Self::compile(key, section.text_or_file(key)?, escape, &of_rule(section));
        compiled.map_err(|(problem, fix)| section.fault(key, problem, fix)).ok()
    }

    /// The error is a problem and its fix.
    pub fn compile(key: &str, source: String, escape: Escape, variables: &[&str]) -> Result<Self, (String, String)> {
        let mut environment = environment();
        environment.set_auto_escape_callback(move |_| match escape {
            Escape::Text => AutoEscape::None,
            Escape::Html => AutoEscape::Html,
            Escape::Json | Escape::Url | Escape::Path => AutoEscape::Custom("hooklatch".into()),
        });
        environment.set_formatter(move |out, state, value| print(escape, out, state, value));
        let syntax = |error| (failure("not a template", &error).0, "correct its MiniJinja syntax".to_owned());
        let prepared = source::prepare(&environment, &source, false)?;
        environment.add_template_owned("", prepared).map_err(syntax)?;
        source::check_variables(
            &environment,
            environment.get_template("").map_err(syntax)?.undeclared_variables(true),
            variables,
        )?;
        Ok(Self { what: format!("`{key}`"), escape, environment })
    }

    pub fn render(&self, context: &Context) -> Result<String, Error> {
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template("");
        template.and_then(|template| template.render_captured_to(context.texts.clone(), &mut output)).map_err(
            |error| match error.kind() {
                ErrorKind::WriteFailure => Error(format!("{}: the result exceeds 1 MiB", self.what)),
                ErrorKind::OutOfFuel => Error(format!("{}: it takes more than a million steps", self.what)),
                _ => failure(&self.what, &error),
            },
        )?;
        let text = String::from_utf8_lossy(&output.0).into_owned();
        match self.escape {
            Escape::Json => {}
            Escape::Path if text.split('?').next().is_some_and(|path| path.contains(MARK)) => {
                return Err(Error(format!("{}: a value in the path is empty", self.what)));
            }
            Escape::Path => return Ok(text.replace(MARK, "")),
            _ => return Ok(text),
        }
        let text = place_json(&text);
        json::Json::parse(text.as_bytes()).map_err(|error| Error(format!("{}: {error}", self.what)))?;
        Ok(text)
    }
}

fn print(escape: Escape, out: &mut Output, state: &mut State, value: &Value) -> Result<(), minijinja::Error> {
    let invalid = |detail: &str| minijinja::Error::new(ErrorKind::InvalidOperation, detail.to_owned());
    match escape {
        _ if value.is_none() => Err(minijinja::Error::new(ErrorKind::UndefinedError, "a null cannot be printed")),
        Escape::Text | Escape::Html => minijinja::escape_formatter(out, state, value),
        // What is left undefined here is an `if` without an `else`.
        _ if value.is_undefined() => Ok(()),
        // A macro's output, which is escaped already. `tojson` gives such a value too, and it has quotes of its own.
        _ if value.is_safe() && (escape != Escape::Json || value.to_string().contains(MARK)) => {
            Ok(write!(out, "{value}")?)
        }
        Escape::Json if value.is_safe() => Ok(write!(out, "{MARK}{value}{MARK}")?),
        Escape::Json => Ok(write!(
            out,
            "{MARK}{}{MARK}",
            serde_json::to_string(value).map_err(|error| invalid(&error.to_string()))?
        )?),
        // No encoding keeps these from being read as steps in a path.
        _ if matches!(value.as_str(), Some("." | "..")) => Err(invalid("a value is only dots")),
        Escape::Path if value.as_str() == Some("") => Ok(write!(out, "{MARK}")?),
        _ if value.kind() == ValueKind::Bool => Ok(write!(out, "{}", value.is_true())?),
        _ => Ok(write!(out, "{}", utf8_percent_encode(&value.to_string(), RESERVED))?),
    }
}

/// Takes the marks out. A value that stands inside a string of the template becomes that string's text.
fn place_json(marked: &str) -> String {
    let (mut json, mut in_string, mut is_escaped) = (String::new(), false, false);
    for (index, piece) in marked.split(MARK).enumerate() {
        if index % 2 == 0 {
            for byte in piece.bytes() {
                in_string ^= byte == b'"' && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped;
            }
            json.push_str(piece);
        } else if in_string {
            let quoted =
                if piece.starts_with('"') { piece.to_owned() } else { serde_json::Value::from(piece).to_string() };
            json.push_str(quoted.get(1..quoted.len() - 1).unwrap_or_default());
        } else {
            json.push_str(piece);
        }
    }
    json
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
