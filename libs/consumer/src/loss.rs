//! A consumer that finds that the broker has lost messages says so on the stream. The effects then relay their facts of that
//! time again, as no provider would. Each of them might not notice by itself, if it had not read that far.

use envelope::{Batch, Envelope};
use jiff::Timestamp;
use stream::{Publisher, Stream};

/// The lost messages were stored between these times.
pub type Loss = (Timestamp, Timestamp);

pub(crate) async fn tell(stream: &dyn Stream, (after, before): Loss) -> Result<(), stream::Error> {
    let body = format!("{after} {before}").into();
    let mut notice = Envelope { marks_of: Batch::LOSS.into(), body, ..Envelope::default() };
    notice.stamp(Timestamp::now());
    stream.publish(vec![Publisher::encode(notice)]).await
}

/// The losses that a batch tells of.
pub fn losses(batch: &Batch) -> impl Iterator<Item = Loss> {
    batch.marks.iter().filter(|notice| notice.marks_of == Batch::LOSS).filter_map(|notice| {
        let (after, before) = str::from_utf8(&notice.body).ok()?.split_once(' ')?;
        after.parse().ok().zip(before.parse().ok())
    })
}
