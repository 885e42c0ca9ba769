use std::{cell::RefCell, io};

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

use crate::{Compression, Envelope, Error};

/// The largest body that hooklatch takes, which is the most that GitHub sends.
pub const MAX_BODY: usize = 25 << 20;

/// A form that is turned into JSON can outgrow the request, by six times if it is all control characters.
const MAX_PAYLOAD: usize = 6 * MAX_BODY;

thread_local! {
    // Setting a context up costs more than compressing a usual event with it.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::new(Compressor::new(1).expect("a valid level"));
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

impl Envelope {
    /// The event's bytes, decompressed.
    pub fn payload(&self) -> Result<Bytes, Error> {
        match Compression::try_from(self.compression) {
            Ok(Compression::None) => Ok(self.body.clone()),
            Ok(Compression::Zstd) => decompress(&self.body, MAX_PAYLOAD).map(Bytes::from).map_err(Error::Decompress),
            Err(_) => Err(Error::Incomplete("compression")),
        }
    }

    /// The size of [`Envelope::payload`], without decompressing it.
    pub fn payload_size(&self) -> usize {
        let inflated = (self.compression() == Compression::Zstd).then(|| inflated_size(&self.body)).flatten();
        inflated.map_or(self.body.len(), |size| size.min(MAX_PAYLOAD))
    }

    /// Compresses the body, unless it is compressed already or would not shrink.
    pub fn compress(&mut self) {
        if self.compression == Compression::None as i32
            && let Some(packed) = compress(&self.body)
        {
            self.body = packed.into_boxed_slice().into();
            self.set_compression(Compression::Zstd);
        }
    }
}

/// Nothing if the bytes would not shrink.
pub(crate) fn compress(bytes: &[u8]) -> Option<Vec<u8>> {
    COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(bytes)).ok().filter(|packed| packed.len() < bytes.len())
}

pub(crate) fn decompress(packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let size = inflated_size(packed).filter(|size| *size <= limit).ok_or(io::ErrorKind::InvalidData)?;
    DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(packed, size))
}

fn inflated_size(packed: &[u8]) -> Option<usize> {
    zstd::zstd_safe::get_frame_content_size(packed).ok()??.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressing_twice_gives_the_same_payload_back() {
        let body = Bytes::from("{\"a\":1}".repeat(1000));
        let mut envelope = Envelope { body: body.clone(), ..Envelope::default() };
        envelope.compress();
        envelope.compress();
        assert!(envelope.body.len() < 100);
        assert_eq!(envelope.payload().unwrap(), body);
    }

    #[test]
    fn a_damaged_body_is_an_error() {
        let envelope = Envelope { body: "junk".into(), compression: Compression::Zstd as i32, ..Envelope::default() };
        assert!(envelope.payload().is_err());
    }
}
