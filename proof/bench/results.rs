//! Each round's figures, and their medians and ranges as Markdown.

use comfy_table::{Table, presets::ASCII_MARKDOWN};

#[derive(Default)]
pub struct Results(Vec<Figure>);

struct Figure {
    table: &'static str,
    row: String,
    column: &'static str,
    value: f64,
}

impl Results {
    pub fn add(&mut self, table: &'static str, row: &str, column: &'static str, value: f64) {
        eprintln!("{table}: {row}: {column} {}", number(value));
        self.0.push(Figure { table, row: row.to_owned(), column, value });
    }

    pub fn values(&self, table: &str, row: &str, column: &str) -> Vec<f64> {
        let is_it = |figure: &&Figure| (figure.table, &*figure.row, figure.column) == (table, row, column);
        self.0.iter().filter(is_it).map(|figure| figure.value).collect()
    }

    pub fn markdown(&self) -> String {
        let table = |title: &str| {
            let figures = || self.0.iter().filter(|figure| figure.table == title);
            let (columns, mut table) = (distinct(figures().map(|figure| figure.column)), Table::new());
            table.load_style(ASCII_MARKDOWN).set_header([title].into_iter().chain(columns.iter().copied()));
            for row in distinct(figures().map(|figure| figure.row.as_str())) {
                let cells = columns.iter().map(|column| summary(&self.values(title, row, column)));
                table.add_row([row.to_owned()].into_iter().chain(cells));
            }
            format!("{table}\n\n")
        };
        distinct(self.0.iter().map(|figure| figure.table)).into_iter().map(table).collect()
    }
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// The median, and in brackets the lowest and highest.
fn summary(values: &[f64]) -> String {
    if values.is_empty() {
        return String::new();
    }
    let [median, lowest, highest] = [0.5, 0.0, 1.0].map(|share| number(quantile(values, share)));
    if lowest == highest { median } else { format!("{median} ({lowest}–{highest})") }
}

pub fn number(value: f64) -> String {
    format!("{:.*}", usize::from(0.0 < value && value < 20.0), value.abs())
}

/// In the order of their first coming.
fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_has_the_median_and_the_range() {
        assert_eq!(summary(&[300.0, 100.0, 120.4]), "120 (100–300)");
        assert_eq!(quantile(&Vec::from_iter((1..=1000).map(f64::from)), 0.99), 990.0);
    }
}
