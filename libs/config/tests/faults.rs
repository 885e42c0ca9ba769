use std::{fs, path::Path, time::Duration};

use hooklatch_config::{Document, Hidden};

fn document(text: &str) -> Document {
    Document::parse(Path::new("hooklatch.toml"), text).unwrap()
}

#[test]
fn every_fault_is_listed_with_key_line_and_fix() {
    let document = document("[mail]\nretry_fro = \"1d\"\nlease = 30\n\n[[mail.rules]]\nto = \"x\"\n");
    let mail = document.root().section("mail");
    mail.optional::<Duration>("retry_for");
    mail.optional::<Duration>("lease");
    for rule in mail.list("rules") {
        rule.required::<String>("name", "\"receipt\"");
        rule.optional::<String>("to");
    }
    let expected = r#"the configuration has 3 faults
hooklatch.toml:2: mail.retry_fro: unknown key
  fix: did you mean `retry_for`?
hooklatch.toml:3: mail.lease: this integer cannot be used here
  fix: write a time of at most 100 years with its unit, such as "30s", "5m" or "7d"
hooklatch.toml:5: mail.rules[0].name: is missing
  fix: add a line such as `name = "receipt"`"#;
    assert_eq!(document.finish(Some(())).unwrap_err().to_string(), expected);
}

#[test]
fn no_fault_repeats_a_secret() {
    let unquoted = Document::parse(Path::new("x"), "a = 1\nsecrets = [whsec_hunter2]").err().unwrap().to_string();
    assert!(unquoted.contains("x:2:") && !unquoted.contains("hunter2"), "{unquoted}");

    let document = document("secrets = \"whsec_hunter2\"\ntoken = { value = \"hunter2\" }");
    document.root().secrets("secrets", Hidden::parse);
    document.root().secret("token", Hidden::parse);
    let faults = document.finish(Some(())).unwrap_err().to_string();
    assert!(faults.contains("2 faults") && !faults.contains("hunter2"), "{faults}");
}

#[test]
fn files_saved_on_windows_mean_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hooklatch.toml");
    fs::write(&path, "\u{feff}token = { file = \"token\" }\r\ntext = \"\"\"a\r\nb\"\"\"\r\n").unwrap();
    fs::write(folder.path().join("token"), "\u{feff}s3cret\r\n").unwrap();

    let windows = Document::load(&path).unwrap();
    assert_eq!(windows.root().secret("token", Hidden::parse).unwrap().resolve().unwrap().expose(), "s3cret");
    assert_eq!(windows.root().optional::<String>("text").unwrap(), "a\nb");
    let unix = document("text = \"a\\nb\"\ntoken.file = 'token'");
    assert_eq!(windows.root().canonical(), unix.root().canonical());
}

#[test]
fn a_secret_is_read_only_when_it_is_used() {
    let document = document("a.token = { env = \"HOOKLATCH_TEST_UNSET\" }");
    document.root().section("a").secret("token", Hidden::parse);
    document.finish(Some(())).unwrap();
    assert!(document.unresolved(|key| key.starts_with("b.")).is_empty());
    assert!(
        document.unresolved(|key| key.starts_with("a."))[0].to_string().contains("HOOKLATCH_TEST_UNSET is not set")
    );
}
