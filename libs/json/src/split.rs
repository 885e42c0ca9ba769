//! Finds where values begin and end. The text was checked before, so this reads 16 bytes at a time. On text
//! that was not, it gives nonsense, but it ends and does not panic.

use wide::u8x16;

/// The members' names and values, or the elements, of the object or array that `text` is.
#[inline]
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    let (bytes, mut place) = (text.as_bytes(), 1);
    std::iter::from_fn(move || {
        let start = find(bytes, place, |block| !any_of(block, *b" \n,:\r\t"))?;
        place = match bytes[start] {
            b'}' | b']' => return None,
            b'"' => string_end(bytes, start + 1)?,
            b'{' => container_end(bytes, start + 1, b'{', b'}')?,
            b'[' => container_end(bytes, start + 1, b'[', b']')?,
            // Only unchecked text has a quote here. It starts a string, as it does for the check of the depth.
            _ => find(bytes, start, |block| any_of(block, *b" \n,}]\r\t\""))?,
        };
        text.get(start..place)
    })
}

#[inline]
fn string_end(bytes: &[u8], mut place: usize) -> Option<usize> {
    loop {
        place = find(bytes, place, |block| any_of(block, *b"\"\\"))?;
        if bytes[place] == b'"' {
            return Some(place + 1);
        }
        place += 2;
    }
}

/// Goes from bracket to bracket. One is inside a string if an odd number of quotes came before it.
fn container_end(bytes: &[u8], mut place: usize, open: u8, close: u8) -> Option<usize> {
    // Only the parity of this counts, which `^` keeps.
    let (mut depth, mut earlier_quotes) = (1, 0_u16);
    loop {
        let block = block(bytes, place)?;
        let (quotes, stops) = (any_of(block, *b"\""), any_of(block, [open, close, b'\\']));
        if stops == 0 {
            (place, earlier_quotes) = (place + 16, earlier_quotes ^ quotes);
            continue;
        }
        place += stops.trailing_zeros() as usize;
        if (std::mem::take(&mut earlier_quotes) ^ (quotes & (stops - 1) & !stops)).count_ones() % 2 == 1 {
            place = string_end(bytes, place)?;
            continue;
        }
        depth += if bytes[place] == open { 1 } else { -1 };
        place += 1;
        if depth == 0 {
            return Some(place);
        }
    }
}

/// The first place from `place` on that `wanted` has a bit for.
#[inline]
fn find(bytes: &[u8], mut place: usize, wanted: impl Fn(u8x16) -> u16) -> Option<usize> {
    loop {
        match wanted(block(bytes, place)?) {
            0 => place += 16,
            bits => return Some(place + bits.trailing_zeros() as usize).filter(|place| *place < bytes.len()),
        }
    }
}

/// The 16 bytes at `place`, with zeros for those past the end.
#[inline]
fn block(bytes: &[u8], place: usize) -> Option<u8x16> {
    let rest = bytes.get(place..)?;
    Some(rest.first_chunk().map_or_else(|| padded(rest), |whole| u8x16::from_array(*whole)))
}

/// Apart, or the compiler loads every block byte by byte.
#[cold]
#[inline(never)]
fn padded(rest: &[u8]) -> u8x16 {
    let mut block = [0; 16];
    block[..rest.len()].copy_from_slice(rest);
    u8x16::from_array(block)
}

/// A bit for each byte of the block that is one of `wanted`.
#[inline]
fn any_of<const N: usize>(block: u8x16, wanted: [u8; N]) -> u16 {
    wanted.into_iter().fold(u8x16::ZERO, |found, byte| found | block.simd_eq(u8x16::splat(byte))).to_bitmask() as u16
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    /// Strings of just the characters that could mislead.
    const TEXT: &str = r#"["\\{}\[\],: aé\n]{0,6}"#;

    fn value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![Just(Value::Null), any::<i32>().prop_map(Value::from), TEXT.prop_map(Value::from)];
        leaf.prop_recursive(4, 40, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..5).prop_map(Value::from_iter)
            ]
        })
    }

    proptest! {
        #[test]
        fn it_splits_as_serde_json_reads(elements in prop::collection::vec(value(), 0..5)) {
            for text in [serde_json::to_string(&elements).unwrap(), serde_json::to_string_pretty(&elements).unwrap()] {
                let found = Vec::from_iter(items(&text).map(|item| serde_json::from_str::<Value>(item).unwrap()));
                prop_assert_eq!(&found, &elements);
            }
        }

        #[test]
        fn any_text_ends_without_a_panic(text in r#"["\\{}\[\],: 1é]{0,40}"#) {
            prop_assert!(items(&text).count() <= text.len());
        }
    }
}
