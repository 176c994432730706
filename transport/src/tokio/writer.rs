//! Messages that a serializer writes, in a task.

use std::{fmt, io};

use super::outbound::Outbound;
use crate::conn::{Draft, Flush, Unsent, Urgency};
use crate::error::Result;
use crate::timeout::Timeout;

/// The counterpart of [`MessageWriter`](crate::MessageWriter), for serializers that are not async. Writing
/// never waits: with no room in the ring it goes to a pool buffer, and fails if the pool has none.
///
/// ```
/// use std::io::Write;
///
/// # let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
/// # runtime.block_on(async {
/// let (mut a, mut b) = ringway::tokio::Connection::pair("shm://").await?;
/// let mut writer = a.writer();
/// write!(writer, "{} + {} = {}", 1, 2, 1 + 2)?;
/// writer.send().await?;
/// assert_eq!(&b.recv().await?.unwrap()[..], b"1 + 2 = 3");
/// # Ok::<(), ringway::Error>(()) }).unwrap();
/// ```
#[must_use = "a writer sends nothing until `send` is called"]
pub struct MessageWriter<'a> {
    outbound: &'a mut Outbound,
    draft: Draft,
}

impl<'a> MessageWriter<'a> {
    pub(super) fn new(outbound: &'a mut Outbound) -> Self {
        let mut draft = Draft::default();
        // An item that a `Sink` could not send yet must go before this message.
        draft.avoids_ring = outbound.ready_tx().is_err();
        Self { outbound, draft }
    }

    /// Sends what has been written. It waits for room if the message is not in the ring. If it is
    /// cancelled, nothing is sent.
    ///
    /// # Errors
    /// As for the blocking [`send`](crate::MessageWriter::send).
    pub async fn send(self) -> Result<()> {
        match self.draft.finish(&mut self.outbound.tx)? {
            Unsent::Nothing => Ok(()),
            Unsent::Short(buf) => {
                self.outbound
                    .send(buf.as_deref().unwrap_or(&[]), Urgency::Normal, Flush::OnSend)
                    .await
            }
            Unsent::Large(buf) => Ok(self.outbound.send_buf(buf, None).await?),
        }
    }
}

impl io::Write for MessageWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.draft.write(&mut self.outbound.tx, bytes, Timeout::Zero)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for MessageWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageWriter").field("len", &self.draft.len).finish()
    }
}
