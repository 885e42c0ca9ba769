//! The chart of `docs/performance.md`: a bar for each system's median, and a line for its range.

use crate::results::{number, quantile};

const LEFT: f64 = 130.0;
const WIDTH: f64 = 440.0;

pub fn svg(title: &str, rows: &[(&str, Vec<f64>)]) -> String {
    let scale = WIDTH / rows.iter().flat_map(|(_, values)| values).copied().fold(1.0, f64::max);
    let bar = |(place, (name, values)): (usize, &(&str, Vec<f64>))| {
        let (y, median) = (52 + place * 30, quantile(values, 0.5));
        let [low, high] = [0.0, 1.0].map(|share| LEFT + quantile(values, share) * scale);
        let colour = if name.starts_with("hooklatch") { "#2f6fdb" } else { "#9aa3af" };
        format!(
            r##"<text x="{}" y="{}" text-anchor="end">{name}</text>
<rect x="{LEFT}" y="{}" width="{:.0}" height="20" fill="{colour}"/>
<path d="M{low:.0} {y}H{high:.0}" stroke="#111" stroke-width="2"/>
<text x="{:.0}" y="{1}">{}</text>
"##,
            LEFT - 8.0,
            y + 5,
            y - 10,
            median * scale,
            high + 8.0,
            number(median)
        )
    };
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{}" font-family="sans-serif" font-size="14" role="img">
<title>{title}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="{LEFT}" y="24" font-weight="bold">{title}</text>
{}</svg>
"##,
        44 + rows.len() * 30,
        String::from_iter(rows.iter().enumerate().map(bar))
    )
}
