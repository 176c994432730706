//! An async connection as a stream of bytes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Connection;
use crate::api::stream::{Unread, write};
use crate::backend::Info;
use crate::error::Result;
use crate::timeout::Timeout;

/// The async counterpart of [`ByteStream`](crate::ByteStream), for code that expects a `TcpStream`.
///
/// Reads and writes are cancel safe, and two tasks may do one each through `tokio::io::split`.
/// `shutdown` half-closes. A read gives 0 only after the peer has finished in order.
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    unread: Unread,
}

impl ByteStream {
    /// Treats `connection` as a stream from now on.
    pub fn new(connection: Connection) -> Self {
        Self { connection, unread: Unread::default() }
    }

    /// Half-closes, as `shutdown` does. It never waits.
    ///
    /// # Errors
    /// As for [`Connection::finish`].
    pub fn finish(&mut self) -> Result<()> {
        self.connection.finish()
    }

    /// Closes and waits, as [`Connection::close`] does.
    /// Cancelling it is like cancelling `Connection::close`.
    ///
    /// # Errors
    /// As for `Connection::close`.
    pub async fn close(self) -> Result<()> {
        self.connection.close().await
    }

    /// Ends the connection at once; see [`Connection::abort`].
    pub fn abort(self) {
        self.connection.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`](crate::Connection::abort_with).
    pub fn abort_with(self, reason: &[u8]) {
        self.connection.abort_with(reason);
    }

    /// What the two ends agreed on, and the path that they use.
    pub fn info(&self) -> &Info {
        self.connection.info()
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { connection: Connection { inbound, .. }, unread } = self.get_mut();
        // Even if there are unread bytes: in a forked child they lie in memory that the parent reuses.
        inbound.rx.end.common.fork_generation.check()?;
        while unread.is_empty() {
            let Some(received) = ready!(inbound.poll_take(context))? else { break };
            *unread = Unread::new(&mut inbound.rx, received);
        }
        Poll::Ready(Ok(unread.bytes(&inbound.rx)))
    }

    fn consume(self: Pin<&mut Self>, len: usize) {
        let Self { connection, unread } = self.get_mut();
        unread.consume(&mut connection.inbound.rx, len);
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A read of bytes that were received earlier must spend the task's cooperative budget too.
        let coop = ready!(tokio::task::coop::poll_proceed(context));
        if to.remaining() > 0 {
            ready!(self.as_mut().poll_fill_buf(context))?;
        }
        let Self { connection, unread } = self.get_mut();
        unread.drain(&mut connection.inbound.rx, to.remaining(), |bytes| to.put_slice(bytes));
        coop.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outbound = &mut self.connection.outbound;
        outbound.poll(context, |tx| write(tx, parts, Timeout::Zero)).map_err(Into::into)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.outbound.poll_flush(context).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        Poll::Ready(Ok(self.connection.finish()?))
    }
}
