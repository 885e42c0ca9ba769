//! The project's targets, most of them ratios of one run's medians.

use comfy_table::{Table, presets::ASCII_MARKDOWN};

use crate::{
    isolation::{MARKS, SHARE, TROUBLE},
    results::{Results, quantile},
    systems::System::{Dbos, Nats, Node, Restate},
    trials::ROUND_TRIPS,
    workflows::CHAIN,
};

const LATENCY: &str = "Latency at 2,000 deliveries/s, ms";

/// Only those whose figures were measured.
pub fn table(results: &Results) -> Table {
    let against = |rival: crate::System| [Nats.name(), rival.name()];
    let targets = [
        ("64 connections", "effects/s", against(Node), "at least 1.5"),
        ("256 connections", "effects/s", against(Node), "at least 1.5"),
        ("256 connections", "effects/s", against(Restate), "at least 15"),
        ("256 connections", "effects/s", against(Dbos), "at least 15"),
        (CHAIN, "chains/s", against(Restate), "at least 5"),
        (CHAIN, "chains/s", against(Dbos), "at least 5"),
        ("CPU per event, µs", "PostgreSQL", against(Node), "at most 0.6"),
        ("Ingress alone", "accepted/s", against(Node), "at least 3"),
        (LATENCY, "answer p99", against(Node), "at most 1"),
        (LATENCY, "effect p99", against(Node), "at most 0.5"),
        ("Peak memory, MiB", "own", against(Node), "at most 0.25"),
        ("History", "effects/s", ["large", "small"], "at least 0.8"),
    ];
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(["Figure", "Of", "Measured", "Target"]);
    for (title, column, rows, target) in targets {
        let [ours, theirs] = rows.map(|row| quantile(&results.values(title, row, column), 0.5));
        if (ours / theirs).is_finite() {
            table.add_row([
                &format!("{title}: {column}"),
                &rows.join(" to "),
                &format!("{:.2}", ours / theirs),
                target,
            ]);
        }
    }
    for (title, row, target) in [
        (TROUBLE, "one row locked", "at least 0.8"),
        (TROUBLE, "a large table, one row locked", "at least 0.8"),
        (TROUBLE, "1% find no row", "at least 0.8"),
        (TROUBLE, "two effects, the same rows", "at least 0.8"),
        (MARKS, "with marks", "above 0.85"),
    ] {
        let share = quantile(&results.values(title, row, SHARE), 0.5) / 100.0;
        if share.is_finite() {
            table.add_row([title, row, &format!("{share:.2}"), target]);
        }
    }
    if let [most] = results.values(ROUND_TRIPS, "effect", "most")[..] {
        table.add_row([ROUND_TRIPS, "effect", &most.to_string(), "at most 5"]);
    }
    table
}
