//! Text for people. All of it may hold words from a payload, so all of it goes through [`printable`].

use std::io::{IsTerminal, Write};

use admin::query::At;
use anyhow::ensure;
use comfy_table::{Table, presets};
use effect::program::printable;
use jiff::Timestamp;

/// Colour is dropped unless this is a terminal, and under `NO_COLOR`.
pub fn raw(text: &str) {
    // A reader such as `head` has gone.
    if writeln!(anstream::stdout(), "{text}").is_err() {
        std::process::exit(0);
    }
}

pub(super) fn line(text: &str) {
    raw(&printable(text));
}

pub(super) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    if table.is_empty() {
        return raw("None.");
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    for (index, row) in table.trim_fmt().lines().enumerate() {
        raw(&if index == 0 {
            format!("\x1b[1m{row}\x1b[0m")
        } else {
            Vec::from_iter(row.split("  ").map(colour)).join("  ")
        });
    }
}

fn colour(cell: &str) -> String {
    match cell.trim() {
        "done" => format!("\x1b[32m{cell}\x1b[0m"),
        "unknown" | "held" | "retry" | "changed" | "not_seen" | "blocked" => format!("\x1b[33m{cell}\x1b[0m"),
        "dead" | "rejected" | "failed" | "unreachable" => format!("\x1b[31m{cell}\x1b[0m"),
        _ => cell.to_owned(),
    }
}

pub(super) fn text(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or_else(|| "-".to_owned(), ToString::to_string)
}

pub(super) fn time(at: At) -> String {
    format!("{:.0}", at.time())
}

pub(super) fn age(at: Option<At>) -> String {
    let seconds = at.map(|at| Timestamp::now().duration_since(at.time()).as_secs().max(0));
    text(&seconds.map(|seconds| match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }))
}

pub(super) fn confirm(question: &str) -> anyhow::Result<bool> {
    ensure!(std::io::stdin().is_terminal(), "nothing was changed: there is no terminal to ask at, so add --yes");
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
