//! Columns of IDs, from a file as a spreadsheet or a database has exported it.

use csv::{ReaderBuilder, StringRecord, Trim};

const MAX_FAULTS: usize = 10;

/// Each row's line and its values in the named columns, or else what is wrong.
pub(super) fn read(bytes: &[u8], columns: &[&str]) -> Result<Vec<(u64, Vec<String>)>, Vec<String>> {
    if bytes.starts_with(b"PK\x03\x04") {
        return Err(vec!["this is a workbook or an archive; save the sheet as CSV".into()]);
    }
    // By its BOM, UTF-16 too. Other encodings harm only text beyond ASCII, which is refused where it is used.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    let records = |separator| {
        let mut reader = ReaderBuilder::new();
        reader
            .has_headers(false)
            .flexible(true)
            .trim(Trim::All)
            .delimiter(separator)
            .from_reader(text.as_bytes())
            .into_records()
            .flatten()
    };
    let places = |record: &StringRecord| {
        let place = |name: &&str| record.iter().position(|cell| plain(cell) == plain(name));
        columns.iter().map(place).collect::<Option<Vec<_>>>()
    };
    // The header is the widest line that has the columns, as a title above it may hold their names too.
    let headers = b"|\t;,".iter().flat_map(|separator| {
        records(*separator).take(50).enumerate().map(move |(index, record)| (*separator, index, record))
    });
    let headers = headers.filter_map(|(separator, index, record)| Some((separator, index, places(&record)?, record)));
    let width = |record: &StringRecord| record.iter().filter(|cell| !cell.is_empty()).count();
    let Some((separator, index, places, header)) =
        headers.max_by_key(|(_, index, _, record)| (width(record), usize::MAX - index))
    else {
        let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
        return Err(vec![format!(
            "no line names the columns {columns:?}; the file begins {:?}",
            &first[..first.floor_char_boundary(100)]
        )]);
    };
    if let Some(name) = columns.iter().find(|name| header.iter().filter(|cell| plain(cell) == plain(name)).count() > 1)
    {
        return Err(vec![format!("two columns are named {name:?}")]);
    }

    // A firm can be called Total, but then its row has an ID beside that.
    let is_total = |record: &StringRecord| {
        let has_no_id = places.iter().any(|place| *place == 0 || record.get(*place).is_none_or(str::is_empty));
        has_no_id
            && record.get(0).is_some_and(|first| ["total", "grandtotal", "subtotal"].contains(&plain(first).as_str()))
    };
    let (mut rows, mut faults) = (Vec::new(), Vec::new());
    for record in records(separator)
        .skip(index + 1)
        .filter(|record| *record != header && !is_decoration(record) && !is_total(record))
    {
        // The reader gives the place before any empty lines that it has skipped.
        let (line, start) = record.position().map_or((0, 0), |position| (position.line(), position.byte() as usize));
        let line = line + text[start..].bytes().take_while(|byte| *byte == b'\n').count() as u64;
        let cell = |(name, place): (&&str, &usize)| {
            value(record.get(*place).unwrap_or_default()).map_err(|why| format!("{name} {why}"))
        };
        let values = match record.iter().skip(header.len()).any(|cell| !cell.is_empty()) {
            true => Err("it has more cells than the header; is a separator in a value not quoted?".to_owned()),
            false if has_open_quote(&text[start..], &record) => Err("a quote is not closed".to_owned()),
            false => columns.iter().zip(&places).map(cell).collect(),
        };
        match values {
            Ok(values) => rows.push((line, values)),
            Err(fault) if faults.len() < MAX_FAULTS => faults.push(format!("line {line}: {fault}")),
            Err(_) => return Err([faults, vec!["and more".into()]].concat()),
        }
    }
    if faults.is_empty() { Ok(rows) } else { Err(faults) }
}

/// An open quote would swallow the rows after it into one cell.
fn has_open_quote(rest: &str, record: &StringRecord) -> bool {
    let is_closed = |cell: &str| {
        rest.split_once(&cell.replace('"', "\"\"")).is_some_and(|(_, after)| after.trim_start().starts_with('"'))
    };
    record.iter().any(|cell| cell.contains('\n') && !is_closed(cell))
}

/// A column's name without case, spacing or punctuation.
fn plain(name: &str) -> String {
    name.to_lowercase().chars().filter(|character| character.is_alphanumeric()).collect()
}

/// An empty row, or the rule under a header and the count of rows that SQL clients print.
fn is_decoration(record: &StringRecord) -> bool {
    let text = record.iter().collect::<String>();
    let is_count =
        text.starts_with('(') && [" row)", " rows)", " rows affected)"].iter().any(|end| text.ends_with(end));
    is_count || text.chars().all(|character| "-+` \u{1a}".contains(character))
}

fn value(cell: &str) -> Result<String, String> {
    // How exports keep a spreadsheet from reading an ID as a number, and a quote that came after a space.
    let cell = cell
        .strip_prefix("=\"")
        .or(cell.strip_prefix('"'))
        .and_then(|quoted| quoted.strip_suffix('"'))
        .unwrap_or(cell)
        .trim();
    let digits = cell.replace([',', ' ', '\'', '\u{a0}', '\u{202f}', '.'], "");
    let is_rounded = digits
        .to_lowercase()
        .split_once("e+")
        .is_some_and(|(left, right)| left.parse::<u64>().and(right.parse::<u8>()).is_ok());
    match cell.to_lowercase().as_str() {
        "" | "null" | "\\n" | "#n/a" | "n/a" | "nan" | "none" => Err("is empty".into()),
        _ if cell.contains('\u{fffd}') => Err("is not UTF-8; save the file as CSV UTF-8".into()),
        _ if cell.contains(char::is_control) => Err("has a line break or control character".into()),
        _ if is_rounded || (digits != cell && digits.parse::<u128>().is_ok()) => Err(format!(
            "is {cell:?}, which looks like an ID that was formatted as a number; export that column as text"
        )),
        _ => Ok(cell.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        let rows = read(bytes.as_ref(), &["invoice_id"]).map_err(|faults| faults.join("; "))?;
        Ok(Vec::from_iter(rows.into_iter().map(|(_, values)| values.concat())).join(" "))
    }

    #[test]
    fn exports_give_the_clean_files_result() {
        let utf16 = Vec::from_iter(
            "\u{feff}name\tinvoice_id\r\nJosé\tin_1\r\nB\t007\r\n".encode_utf16().flat_map(u16::to_le_bytes),
        );
        for file in [
            &b"invoice_id\nin_1\n007"[..],
            b"\xef\xbb\xbfInvoice ID,name\r\n in_1 ,\"A,\nB\"\r\n,\r\n\r\n007,B,\r\nTotal:,2",
            b"sep=;\nInvoice ID\nReceipts;;\nname;INVOICE-ID\rJos\xe9, Jr;in_1\rB;=\"007\"",
            b" name | invoice_id \n------+-----\n Total | in_1\n B | 007\n(2 rows)\n",
            &utf16,
        ] {
            assert_eq!(ids(file).as_deref(), Ok("in_1 007"), "{}", String::from_utf8_lossy(file));
        }
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        for (file, fault) in [
            ("name,invoice_id\nA,in_1\n\nB,NULL", "line 4: invoice_id is empty"),
            ("name,invoice_id\nA,5.67891E+12", "line 2: invoice_id is \"5.67891E+12\", which"),
            ("name,invoice_id\nA,1042.0", "formatted as a number"),
            ("name,invoice_id\nDoe, Jo,in_1", "line 2: it has more cells"),
            ("invoice_id,name\nin_1,\"A\nin_2,B", "line 2: a quote is not closed"),
            ("invoice_id,name\nin_1,\"A\nin_2,\"B\nin_3,C", "line 2: a quote is not closed"),
            ("in_1\nin_2", "no line names the columns"),
        ] {
            assert!(ids(file).unwrap_err().contains(fault), "{:?}", ids(file));
        }
    }
}
