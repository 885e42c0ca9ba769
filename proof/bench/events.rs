//! The work: Stripe's `payment_intent.succeeded`, indented as Stripe sends it. An event is a function of its number.

use std::{io::Write, ops::Range, sync::LazyLock};

use hooklatch_proof::scramble;

const CUSTOMERS: u64 = 1_000_000;

/// Stripe's IDs begin with their time, so an index of them grows at one end. So many events share such a beginning.
pub const TICK: u64 = 1000;

static CREATED: LazyLock<u64> = LazyLock::new(|| hooklatch_proof::now() as u64);

/// Text, each piece with the name of the field that follows it.
static TEMPLATE: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let (mut rest, mut pieces) = (include_str!("event.template"), Vec::new());
    while let Some((text, tail)) = rest.split_once('<') {
        let (field, tail) = tail.split_once('>').expect("a closed field");
        pieces.push((text, field));
        rest = tail;
    }
    pieces.push((rest, ""));
    pieces
});

/// The payment's amount is the event's number, which ties a row to its delivery.
pub fn write(number: u64, body: &mut Vec<u8>) {
    body.clear();
    for (place, (text, field)) in TEMPLATE.iter().enumerate() {
        body.extend(text.as_bytes());
        match *field {
            "id" => id(number, 0, body),
            "payment" => id(number, 1, body),
            "customer" => [0, 1].into_iter().for_each(|half| {
                base62::<7>(scramble(scramble(number) % CUSTOMERS * 2 + half), body);
            }),
            "random" => base62::<8>(scramble(number << 8 | place as u64), body),
            "amount" => write!(body, "{number}").expect("memory"),
            "time" => write!(body, "{}", *CREATED).expect("memory"),
            _ => {}
        }
    }
}

pub fn payment_id(number: u64) -> String {
    let mut text = b"pi_3".to_vec();
    id(number, 1, &mut text);
    String::from_utf8(text).expect("ASCII")
}

/// The payment IDs of these events lie between the two, if the numbers are multiples of [`TICK`].
pub fn payment_ids(events: &Range<u64>) -> [String; 2] {
    [events.start, events.end].map(|number| payment_id(number)[..9].to_owned())
}

/// The event of each delivery. Every tenth repeats one of the last thousand.
pub fn deliveries(events: Range<u64>) -> impl Iterator<Item = u64> {
    let first = events.start;
    events.flat_map(move |number| {
        let earlier = number.saturating_sub(scramble(number) % 1000).max(first);
        [number].into_iter().chain((number % 9 == 4).then_some(earlier))
    })
}

fn id(number: u64, kind: u64, text: &mut Vec<u8>) {
    base62::<5>(number / TICK, text);
    text.extend(b"LkdIwHu7ix");
    base62::<8>(scramble(number << 8 | (255 - kind)), text);
}

fn base62<const DIGITS: usize>(mut number: u64, text: &mut Vec<u8>) {
    let mut digits = [0; DIGITS];
    for digit in digits.iter_mut().rev() {
        *digit = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"[(number % 62) as usize];
        number /= 62;
    }
    text.extend(digits);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_is_two_kilobytes_with_a_tenth_of_duplicates() {
        let mut body = Vec::new();
        write(123_456, &mut body);
        assert!((2048..2200).contains(&body.len()), "{}", body.len());
        let event: serde_json::Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(event["data"]["object"]["id"], payment_id(123_456));
        assert_eq!(deliveries(9000..18_000).count(), 10_000);
    }
}
