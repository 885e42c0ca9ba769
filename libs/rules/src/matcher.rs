use std::sync::atomic::Ordering::Relaxed;

use config::Section;
use wildmatch::WildMatch;

use crate::{Context, Error, Expression};

/// Which of a source's events a rule wants: its keys `types` and `when`.
#[derive(Clone)]
pub struct Matcher {
    types: Vec<WildMatch>,
    when: Option<Expression>,
}

impl Matcher {
    pub fn read(rule: &Section) -> Option<Self> {
        let when = Expression::optional(rule, "when");
        let types: Vec<String> = rule.required("types", r#"["invoice.paid"]"#)?;
        if types.iter().any(|glob| glob.contains(',') || glob.trim() != glob) {
            rule.fault(
                "types",
                "a type has a comma, or a space at an end",
                r#"write each in its own quotes: ["a", "b"]"#,
            );
        }
        Some(Self { when, ..Self::of_types(&types) })
    }

    pub fn of_types(types: &[impl AsRef<str>]) -> Self {
        Self { types: types.iter().map(|glob| WildMatch::new(glob.as_ref())).collect(), when: None }
    }

    pub fn types(&self) -> impl Iterator<Item = String> {
        self.types.iter().map(ToString::to_string)
    }

    /// Kept apart from [`Matcher::accepts`] so that the payload of an unwanted type is never opened.
    pub fn wants(&self, event_type: &str) -> bool {
        self.types.iter().any(|glob| glob.matches(event_type))
    }

    /// Whether `when` needs the variable.
    pub fn uses(&self, variable: &str) -> bool {
        self.when.as_ref().is_some_and(|when| when.uses(variable))
    }

    /// Whether `when` could be true once the context has all of its variables. It is not if it comes out false without them.
    pub fn may_accept(&self, context: &Context) -> bool {
        let (context, has_missed) = context.watched();
        !matches!(self.accepts(|| &context), Ok(false)) || has_missed.load(Relaxed)
    }

    pub fn accepts<'c>(&self, context: impl FnOnce() -> &'c Context) -> Result<bool, Error> {
        self.when.as_ref().map_or(Ok(true), |when| when.is_true(context()))
    }
}
