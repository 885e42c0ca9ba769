//! Events of one provider are much alike. Compressed together they take a fraction of the space, and of the time, that
//! they would one by one.

use bytes::Bytes;

use crate::{Bundle, Error, Message, body};

impl Bundle {
    /// What fills a bundle should stop here. One envelope that is larger has its body compressed already.
    pub const FULL: usize = 256 << 10;

    /// Encodes encoded envelopes as one message.
    pub fn seal(envelopes: Vec<Bytes>) -> Vec<u8> {
        let plain = Self { envelopes, packed: Bytes::new() }.encode_to_vec();
        let packed = (plain.len() <= Self::FULL).then(|| body::compress(&plain)).flatten();
        let sealed = packed.map(|packed| Self { envelopes: Vec::new(), packed: packed.into() }.encode_to_vec());
        sealed.filter(|sealed| sealed.len() < plain.len()).unwrap_or(plain)
    }

    /// Gives the envelopes, each still encoded.
    pub fn open(bytes: Bytes) -> Result<Vec<Bytes>, Error> {
        match Self::decode(bytes)? {
            Self { envelopes, packed } if packed.is_empty() => Ok(envelopes),
            Self { packed, .. } => {
                let plain = body::decompress(&packed, Self::FULL).map_err(Error::Decompress)?;
                Ok(Self::decode(Bytes::from(plain))?.envelopes)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn envelopes_come_back_whether_or_not_they_were_packed() {
        for (count, is_packed) in [(1, false), (100, true), (100_000, false)] {
            let envelopes = Vec::from_iter((0..count).map(|number| Bytes::from(format!("envelope {number}"))));
            let sealed = Bytes::from(Bundle::seal(envelopes.clone()));
            assert_eq!(Bundle::decode(sealed.clone()).unwrap().envelopes.is_empty(), is_packed);
            assert_eq!(Bundle::open(sealed).unwrap(), envelopes);
        }
    }

    #[test]
    fn one_that_inflates_past_the_limit_is_refused() {
        let packed = body::compress(&vec![0; Bundle::FULL + 1]).unwrap().into();
        assert!(Bundle::open(Bundle { envelopes: Vec::new(), packed }.encode_to_vec().into()).is_err());
    }
}
