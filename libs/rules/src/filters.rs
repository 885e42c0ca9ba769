use jiff::Timestamp;
use minijinja::{Error, ErrorKind, Value};

// As payment providers count them. ISK, HUF and TWD have two decimals in their APIs, whatever is in circulation.
const NO_DECIMALS: [&str; 16] =
    ["BIF", "CLP", "DJF", "GNF", "JPY", "KMF", "KRW", "MGA", "PYG", "RWF", "UGX", "VND", "VUV", "XAF", "XOF", "XPF"];
const THREE_DECIMALS: [&str; 5] = ["BHD", "JOD", "KWD", "OMR", "TND"];

/// An amount in a currency's smallest unit, as `15.00 USD`. Paddle sends amounts as strings.
pub(crate) fn money(amount: &Value, currency: &Value) -> Result<String, Error> {
    let invalid = |detail| Error::new(ErrorKind::InvalidOperation, detail);
    let amount: i128 = amount.to_string().parse().map_err(|_| invalid("`money` needs a whole amount"))?;
    let currency = currency.as_str().ok_or_else(|| invalid("`money` needs a currency code"))?.to_uppercase();
    let decimals = match currency.as_str() {
        code if NO_DECIMALS.contains(&code) => return Ok(format!("{amount} {currency}")),
        code if THREE_DECIMALS.contains(&code) => 3,
        _ => 2,
    };
    let (sign, units, scale) = (if amount < 0 { "-" } else { "" }, amount.unsigned_abs(), 10_u128.pow(decimals));
    Ok(format!("{sign}{}.{:0width$} {currency}", units / scale, units % scale, width = decimals as usize))
}

/// A time as text: by default its day in UTC, or else by a `strftime` format and in a named zone.
pub(crate) fn date(time: &Value, format: Option<&str>, zone: Option<&str>) -> Result<String, Error> {
    let invalid = |detail: String| Error::new(ErrorKind::InvalidOperation, format!("`date`: {detail}"));
    let time = parse_time(&time.to_string()).ok_or_else(|| invalid("the value is missing, or not a time".into()))?;
    let text = time
        .in_tz(zone.unwrap_or("UTC"))
        .and_then(|time| jiff::fmt::strtime::format(format.unwrap_or("%Y-%m-%d"), &time));
    text.map_err(|error| invalid(error.to_string()))
}

/// RFC 3339, or Unix seconds with an optional fraction, or Unix milliseconds.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    // As seconds, a number this large would be past the year 5000.
    if let Ok(milliseconds @ 100_000_000_000..) = text.parse() {
        return Timestamp::from_millisecond(milliseconds).ok();
    }
    text.parse().ok().or_else(|| {
        let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        Timestamp::from_duration(format!("PT{text}S").parse().ok().filter(|_| is_number)?).ok()
    })
}
