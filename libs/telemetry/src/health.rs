use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::{Arc, Mutex},
};

/// The conditions of one process, which `/readyz` reports.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<BTreeMap<String, State>>>);

struct State {
    required: bool,
    problem: Option<String>,
}

const STARTING: &str = "starting";

/// Something that a service depends on. A change is logged once, however often it is reported.
#[derive(Clone)]
pub struct Condition {
    health: Health,
    name: String,
}

impl Health {
    /// Adds a condition. One that is not `required` is shown, but does not make the process unready.
    pub fn condition(&self, name: impl Into<String>, required: bool) -> Condition {
        let name = name.into();
        self.0.lock().unwrap().insert(name.clone(), State { required, problem: Some(STARTING.to_owned()) });
        Condition { health: self.clone(), name }
    }

    /// Whether the process is ready, and a line for each condition.
    pub fn report(&self) -> (bool, String) {
        let conditions = self.0.lock().unwrap();
        let mut text = String::new();
        for (name, state) in conditions.iter() {
            let _ = writeln!(text, "{name}: {}", state.problem.as_deref().unwrap_or("ok"));
        }
        (conditions.values().all(|state| !state.required || state.problem.is_none()), text)
    }
}

impl Condition {
    pub fn ok(&self) {
        if self.replace(None).is_some_and(|before| before != STARTING) {
            tracing::info!(condition = self.name, "working again");
        }
    }

    pub fn failing(&self, problem: String) {
        if self.replace(Some(problem.clone())).as_ref() != Some(&problem) {
            tracing::warn!(condition = self.name, "{problem}");
        }
    }

    fn replace(&self, problem: Option<String>) -> Option<String> {
        let mut conditions = self.health.0.lock().unwrap();
        std::mem::replace(&mut conditions.get_mut(&self.name)?.problem, problem)
    }
}
