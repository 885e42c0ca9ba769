//! What is checked and changed in an expression or template before MiniJinja compiles it.

use std::collections::HashSet;

use minijinja::{
    Environment, ErrorKind, Value,
    machinery::{Token, tokenize},
    value::ValueKind,
};

const FACTS: [&str; 7] = ["id", "type", "source", "tenant", "account", "object_id", "occurred_at"];

const LONGEST_CHAIN: usize = 500;

/// A problem and its fix.
pub(crate) type Fault = (String, String);

/// MiniJinja orders values of different kinds by their kind, so `"0" > 0` and `null < 5` would both be true. Each side
/// of such a comparison therefore goes through [`comparable`]. A source that cannot be read is left to the compiler.
pub(crate) fn prepare(environment: &Environment, source: &str, is_expression: bool) -> Result<String, Fault> {
    let tokens = Vec::from_iter(tokenize(source, is_expression, Default::default()).map_while(Result::ok));
    check_length(tokens.iter().map(|(token, _)| token))?;
    let (mut prepared, mut copied) = (String::new(), 0);
    // For each open bracket, whether the right side of a comparison is being read in it.
    let mut comparing = vec![false];
    for pair in tokens.windows(2) {
        let [(before, span), (token, _)] = pair else { continue };
        if let (Token::Pipe, Token::Ident(name)) = (before, token) {
            check_filter(environment, name)?;
        }
        if matches!(before, Token::ParenOpen | Token::BracketOpen | Token::BraceOpen) {
            comparing.push(false);
        }
        let orders = matches!(token, Token::Lt | Token::Lte | Token::Gt | Token::Gte);
        let closes = matches!(token, Token::ParenClose | Token::BracketClose | Token::BraceClose);
        let is_word =
            matches!(token, Token::Ident("and" | "or" | "if" | "else" | "in")) && !matches!(before, Token::Dot);
        let ends =
            matches!(token, Token::Comma | Token::Colon | Token::Eq | Token::Ne | Token::VariableEnd | Token::BlockEnd);
        if let Some(was_comparing) = comparing.last_mut().filter(|_| orders || closes || is_word || ends)
            && (std::mem::replace(was_comparing, orders) || orders)
        {
            let end = span.end_offset as usize;
            prepared += &format!("{}|comparable", &source[copied..end]);
            copied = end;
        }
        if closes {
            comparing.pop();
        }
    }
    Ok(format!("{prepared}{}{}", &source[copied..], if comparing == [true] { "|comparable" } else { "" }))
}

/// MiniJinja compiles a chain of operators by recursion, so a very long one would overflow the stack.
fn check_length<'a>(tokens: impl Iterator<Item = &'a Token<'a>>) -> Result<(), Fault> {
    // For each open bracket, the length of the chain that is being read in it.
    let (mut chains, mut branches) = (vec![0], 0);
    for token in tokens {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => {
                chains.last_mut().into_iter().for_each(|chain| *chain += 1);
                chains.push(0);
            }
            Token::ParenClose | Token::BracketClose | Token::BraceClose if chains.len() > 1 => _ = chains.pop(),
            Token::Comma | Token::VariableEnd | Token::BlockEnd => {
                chains.last_mut().into_iter().for_each(|chain| *chain = 0)
            }
            Token::Ident("elif") => branches += 1,
            _ => chains.last_mut().into_iter().for_each(|chain| *chain += 1),
        }
        if chains.iter().sum::<usize>().max(branches) > LONGEST_CHAIN {
            let problem = format!("it has more than {LONGEST_CHAIN} operators and values in a row");
            return Err((problem, "shorten it; `in [...]` can take the place of many `or`".into()));
        }
    }
    Ok(())
}

/// Shopify and Paddle send amounts as text.
pub(crate) fn comparable(value: Value) -> Result<Value, minijinja::Error> {
    let number = |text: &str| {
        let decimal = || text.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from);
        text.parse::<i128>().ok().map(Value::from).or_else(decimal)
    };
    if value.kind() == ValueKind::None || value.as_str() == Some("") {
        return Err(minijinja::Error::new(ErrorKind::UndefinedError, "a null or empty value cannot be compared"));
    }
    Ok(value.as_str().and_then(number).unwrap_or(value))
}

fn check_filter(environment: &Environment, name: &str) -> Result<(), Fault> {
    match environment.render_str(&format!("{{{{ 0 | {name} }}}}"), ()) {
        Err(error) if error.kind() == ErrorKind::UnknownFilter => {
            Err((format!("`{name}` is not a filter"), "use `money`, `date` or one of MiniJinja's own".into()))
        }
        _ => Ok(()),
    }
}

/// A misspelt variable in `when` would otherwise be false for every event, and nobody would know.
pub(crate) fn check_variables(
    environment: &Environment,
    paths: HashSet<String>,
    variables: &[&str],
) -> Result<(), Fault> {
    let is_known = |name: &str| variables.contains(&name) || environment.globals().any(|(global, _)| global == name);
    let mut paths = Vec::from_iter(paths);
    paths.sort();
    paths.iter().try_for_each(|path| match Vec::from_iter(path.split('.'))[..] {
        [name, ..] if !is_known(name) => Err((
            format!("`{name}` is not a variable"),
            format!("start from `{}`; put fixed text in single quotes", variables.join("` or `")),
        )),
        ["event", fact, ..] if !FACTS.contains(&fact) => {
            Err((format!("`event` has no `{fact}`"), format!("use one of {}, or look in `body`", FACTS.join(", "))))
        }
        _ => Ok(()),
    })
}
