use std::path::Path;

use config::Document;
use hooklatch_rules::{Context, Escape, Expression, Facts, Matcher, Template};
use json::Json;

const BODY: &str = r#"{"id": 9007199254740993, "huge": 1234567890123456789012345678901234567890123, "none": null,
    "empty": "", "name": "{{ 7*7 }}", "amount": 1505, "lines": [{"sku": "a:b"}, {"sku": "c"}], "nested": {"a": null}}"#;

fn context() -> Context {
    Context::new(Json::parse(BODY.as_bytes()).unwrap(), &Facts { id: "evt_1", ..Facts::default() })
}

fn document(source: &str) -> Document {
    Document::parse(Path::new("test"), &format!("key = {source:?}")).unwrap()
}

fn expression(source: &str) -> Expression {
    Expression::optional(&document(source).root(), "key").unwrap()
}

fn key(source: &str) -> Result<String, String> {
    expression(source).identifier(&context()).map_err(|error| error.0)
}

fn render(source: &str) -> Result<String, String> {
    Template::required(&document(source).root(), "key", "").unwrap().render(&context()).map_err(|error| error.0)
}

#[test]
fn integers_keep_every_digit() {
    assert_eq!(key("body.id").unwrap(), "9007199254740993");
    assert_eq!(
        render("{{ body.id }} {{ body.huge }}").unwrap(),
        "9007199254740993 1234567890123456789012345678901234567890123"
    );
}

#[test]
fn a_missing_null_or_empty_value_never_becomes_a_key() {
    for source in [
        "body.nope",
        "body.none",
        "body.empty",
        "body.nope.deeper",
        "'x' ~ body.none",
        "[body.id, body.none]",
        "event.account",
        "body.nested",
    ] {
        let error = key(source).unwrap_err();
        assert!(error.contains(source), "{error}");
    }
}

#[test]
fn parts_of_a_composite_key_cannot_run_together() {
    assert_ne!(key("['a:b', 'c']").unwrap(), key("['a', 'b:c']").unwrap());
}

#[test]
fn printing_a_missing_or_null_value_is_an_error_that_names_it() {
    for (source, field) in
        [("{{ body.nope }}", "body.nope"), ("{{ body.none }}", "body.none"), ("{{ body.none | upper }}", "body.none")]
    {
        let error = render(source).unwrap_err();
        assert!(error.contains(field), "{error}");
    }
    assert!(render("{{ none }}").is_err());
    assert_eq!(render("{{ body.none | default('there') }} {% if body.none is none %}!{% endif %}").unwrap(), "there !");
}

#[test]
fn payload_text_is_never_a_template() {
    assert_eq!(
        render("{{ body.name }}{% for line in body.lines %} {{ line.sku }}{% endfor %}").unwrap(),
        "{{ 7*7 }} a:b c"
    );
}

#[test]
fn values_tell_null_from_missing() {
    assert!(expression("body.none").value(&context()).unwrap().is_none());
    assert!(expression("body.nope").value(&context()).unwrap().is_undefined());
    assert_eq!(serde_json::to_string(&expression("body.nested").value(&context()).unwrap()).unwrap(), r#"{"a":null}"#);
}

#[test]
fn money_follows_the_currency() {
    let all = "{{ body.amount | money('usd') }}, {{ 1505 | money('jpy') }}, {{ '1505' | money('KWD') }}, {{ -5 | money('eur') }}";
    assert_eq!(render(all).unwrap(), "15.05 USD, 1505 JPY, 1.505 KWD, -0.05 EUR");
    assert!(render("{{ body.nope | money('usd') }}").is_err());
    assert!(render("{{ 1 | money(body.nope) }}").is_err());
}

#[test]
fn a_condition_on_a_missing_field_is_false_but_a_comparison_is_an_error() {
    assert!(!expression("body.nope").is_true(&context()).unwrap());
    assert!(expression("body.nope > 0").is_true(&context()).is_err());
}

#[test]
fn an_unknown_variable_is_a_configuration_fault() {
    let document = document("data.object.paid");
    assert!(Expression::optional(&document.root(), "key").is_none());
    assert!(document.finish(Some(())).unwrap_err().to_string().contains("`data` is not a variable"));
}

#[test]
fn types_are_globs() {
    let matcher = Matcher::of_types(&["invoice.*"]);
    assert!(matcher.wants("invoice.paid") && !matcher.wants("invoiceitem.created"));
}

fn render_as(escape: Escape, source: &str, value: &str) -> Result<String, String> {
    let context = Context::of_values(&serde_json::json!({ "body": { "x": value, "n": 7, "list": [1, null] } }));
    Template::optional(&document(source).root(), "key", escape).unwrap().render(&context).map_err(|error| error.0)
}

#[test]
fn values_stay_text_in_html_json_and_urls() {
    assert_eq!(render_as(Escape::Html, "<p>{{ body.x }}</p>", "<script>").unwrap(), "<p>&lt;script&gt;</p>");
    assert_eq!(
        render_as(Escape::Url, "/a/{{ body.x }}?n={{ body.n }}", "../b?c=d&e").unwrap(),
        "/a/..%2Fb%3Fc%3Dd%26e?n=7"
    );
    assert!(render_as(Escape::Url, "/a/{{ body.x }}", "..").is_err());

    let hostile = "\", \"admin\": true, \"\\\u{1}\r\n";
    let source = r#"{"bare": {{ body.x }}, "quoted": "\"{{ body.x }}: {{ body.n }} {{ body.list }}", "list": {{ body.list }}, "by_hand": {{ body.x | tojson }}}"#;
    let rendered: serde_json::Value = serde_json::from_str(&render_as(Escape::Json, source, hostile).unwrap()).unwrap();
    let quoted = format!("\"{hostile}: 7 [1,null]");
    assert_eq!(
        rendered,
        serde_json::json!({ "bare": hostile, "quoted": quoted, "list": [1, null], "by_hand": hostile })
    );
    assert!(render_as(Escape::Json, "{oops", "").is_err());
}

#[test]
fn dates_take_a_format_and_a_zone() {
    let all = "{{ 1790000000 | date }}, {{ '2026-09-21T23:30:00Z' | date('%-d %B, %H:%M', 'Europe/Berlin') }}";
    assert_eq!(render(all).unwrap(), "2026-09-21, 22 September, 01:30");
    assert!(render("{{ body.nope | date }}").is_err(), "never 1970");
}

#[test]
fn a_templates_work_and_output_are_bounded() {
    assert!(
        render("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}")
            .unwrap_err()
            .contains("steps")
    );
    assert!(render("{% for a in range(9999) %}{{ 'x' * 999 }}{% endfor %}").unwrap_err().contains("1 MiB"));
}

#[test]
fn numbers_in_text_are_compared_as_numbers_and_null_not_at_all() {
    let is_true = |source| expression(source).is_true(&context());
    for source in [
        "'409.94' < 100000 and not '0' > 0",
        "1000 < '1505' <= body.amount",
        "(body.lines | length) + 1 > ('2' if 3 > 1 else 9)",
        "[2 >= '10'][0] == false",
        "'2026-02-01' > '2026-01-31'",
        "body.id > '9007199254740992'",
    ] {
        assert!(is_true(source).unwrap(), "{source}");
    }
    assert!(["body.none < 5", "5 > body.empty", "body.nope > 0"].into_iter().all(|source| is_true(source).is_err()));
    assert_eq!(render("é < {% if '0' > 0 -%} a {%- else %}{{ 2 > '1' and 'b' }}{% endif %}").unwrap(), "é < b");
}

#[test]
fn what_could_never_work_is_a_fault() {
    for (line, problem) in [
        ("when = 'event.acount'", "`event` has no `acount`"),
        ("when = 'body.id | monye'", "`monye` is not a filter"),
        ("once_per = \"'body.id'\"", "the same for every event"),
        ("types = ['a, b']", "a type has a comma"),
    ] {
        let document = Document::parse(Path::new("test"), line).unwrap();
        Expression::optional(&document.root(), "once_per");
        Matcher::read(&document.root());
        assert!(document.finish(Some(())).unwrap_err().to_string().contains(problem), "{line}");
    }
}

#[test]
fn an_empty_value_does_not_address_the_collection() {
    assert!(render_as(Escape::Path, "/users/{{ body.x }}", "").is_err());
    assert_eq!(render_as(Escape::Path, "/users?q={{ body.x }}&all={{ true }}", "").unwrap(), "/users?q=&all=true");
}
