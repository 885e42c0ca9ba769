//! A rule's request, and what it becomes for one event.

use effect::{
    Escape, Event, PlanError, Section, Template,
    http::{EventHeaders, Url},
};
use serde::{Deserialize, Serialize};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

pub(crate) struct Shape {
    method: &'static str,
    path: Option<Template>,
    pub has_variable_path: bool,
    headers: EventHeaders,
    /// Without one, the body is the event's own, or with `for_each` the item.
    body: Option<(Template, &'static str)>,
}

/// Stored when it is planned, so that every attempt sends the same bytes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Call {
    pub method: String,
    pub path: String,
    pub content_type: String,
    pub body: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<(String, String)>,
}

impl Shape {
    pub fn read(rule: &Section) -> Option<Self> {
        if rule.has("json") && rule.has("form") {
            rule.fault("form", "a request has one body", "remove `json` or `form`");
        }
        let json = Template::optional(rule, "json", Escape::Json).map(|template| (template, JSON));
        let form = Template::optional(rule, "form", Escape::Url).map(|template| (template, FORM));
        let method = rule.choice("method", &["POST", "PUT", "PATCH", "DELETE"].map(|method| (method, method)));
        Some(Self {
            method: method.unwrap_or("POST"),
            path: Template::optional(rule, "path", Escape::Path),
            has_variable_path: rule.text_or_file("path").is_some_and(|path| path.contains('{')),
            headers: EventHeaders::read(rule),
            body: json.or(form),
        })
    }

    pub fn call(&self, event: &Event) -> Result<Call, PlanError> {
        let (body, content_type) = match &self.body {
            Some((template, content_type)) => (template.render(event.context())?, *content_type),
            None => (event.item().unwrap_or(event.body).raw().to_owned(), JSON),
        };
        let path = self.path.as_ref().map(|path| path.render(event.context())).transpose()?.unwrap_or_default();
        let headers = self.headers.render(event)?;
        Ok(Call { method: self.method.into(), path, content_type: content_type.into(), body, headers })
    }
}

impl Call {
    /// Only a path and query are added, so nothing in an event can change the host.
    pub fn url(&self, base: &Url) -> Url {
        let (path, query) = self.path.split_once('?').unwrap_or((&self.path, ""));
        let mut url = base.clone();
        if !path.is_empty() {
            url.set_path(&format!("{}/{}", base.path().trim_end_matches('/'), path.trim_start_matches('/')));
        }
        if !query.is_empty() {
            url.set_query(Some(&base.query().map_or_else(|| query.to_owned(), |own| format!("{own}&{query}"))));
        }
        url
    }
}
