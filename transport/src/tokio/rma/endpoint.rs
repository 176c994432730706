//! The async endpoint. Each call repeats a blocking one that does not wait.

use std::time::Duration;

use super::handles::{Grant, Transfer};
use super::wait::{unless_full, until};
use crate::backend::Info;
use crate::conn::{Rx, TryRecv, Tx};
use crate::error::{ErrorKind, Result, Returned};
use crate::pool::MrRef;
use crate::rma::{self, Access, Halves, Layout, Region, Remote, Stall};
use crate::timeout::Timeout;
use crate::tokio::connection::Connection;
use crate::tokio::memory::SLOW_BYTES;
use crate::tokio::runtime::{run_blocking, with_timeout};

/// The async counterpart of [`rma::Endpoint`], with the same rules. Dropping it never blocks, and closes it in
/// the background.
#[derive(Debug)]
pub struct Endpoint(rma::Endpoint);

impl Halves for Connection {
    fn halves(&mut self) -> (&mut Tx, &mut Rx) {
        (&mut self.outbound.tx, &mut self.inbound.rx)
    }
}

impl Endpoint {
    /// Turns a connection into an endpoint, as the blocking [`new`](rma::Endpoint::new) does. It never waits.
    ///
    /// # Errors
    /// As for the blocking call, and [`Full`](ErrorKind::Full) if a `Sink` has not been flushed.
    #[expect(clippy::result_large_err, reason = "it gives the connection back")]
    pub fn new(mut connection: Connection) -> Result<Self, Returned<Connection>> {
        if let Err(error) = connection.outbound.ready_tx()
            && error.kind() == ErrorKind::Full
        {
            return Err(Returned::new(error, connection));
        }
        connection.outbound.waiter.deregister();
        connection.inbound.waiter.deregister();
        rma::Endpoint::from_halves(connection).map(Self)
    }

    /// What the two ends of the connection agreed on.
    pub fn info(&self) -> &Info {
        self.0.info()
    }

    /// Registers a large region off the runtime, for a grant with `access` or else for a transfer. The call that
    /// follows finds it registered, or reports the failure.
    async fn register(&self, region: &Region, access: Option<Access>) -> Option<MrRef> {
        if region.len() < SLOW_BYTES {
            return None;
        }
        run_blocking(self.0.registration(region, access)?).await.ok()
    }

    /// Makes a grant as the blocking [`grant`](rma::Endpoint::grant) does. Cancel safe: if it is cancelled, nothing
    /// has been granted.
    ///
    /// # Errors
    /// As for the blocking call.
    pub async fn grant(
        &self,
        name: &str,
        region: &Region,
        bytes: impl Into<Layout>,
        access: Access,
    ) -> Result<Grant> {
        let _registration = self.register(region, Some(access)).await;
        self.0.grant(name, region, bytes, access).map(Grant)
    }

    /// Waits until the peer has a grant called `name`. Cancel safe.
    ///
    /// # Errors
    /// As for the blocking [`remote`](rma::Endpoint::remote).
    pub async fn remote(&self, name: &str) -> Result<Remote> {
        until(&self.0.shared, || self.try_remote(name)).await
    }

    /// Like [`remote`](Self::remote), but never waits.
    ///
    /// # Errors
    /// As for `remote`.
    pub fn try_remote(&self, name: &str) -> Result<Option<Remote>> {
        self.0.try_remote(name)
    }

    /// Like [`remote`](Self::remote), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `remote`, and [`TimedOut`](ErrorKind::TimedOut).
    pub async fn remote_timeout(&self, name: &str, timeout: Duration) -> Result<Remote> {
        with_timeout(timeout, self.remote(name)).await
    }

    /// Starts a transfer as the blocking [`read`](rma::Endpoint::read) does. Cancel safe: if it is cancelled,
    /// nothing has started.
    ///
    /// # Errors
    /// As for the blocking call.
    pub async fn read(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        let _registration = self.register(region, None).await;
        until(&self.0.shared, || unless_full(self.try_read(remote, there, region, here))).await
    }

    /// Like [`read`](Self::read), but never waits.
    ///
    /// # Errors
    /// As for the blocking [`try_read`](rma::Endpoint::try_read).
    pub fn try_read(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.0.try_read(remote, there, region, here).map(Transfer)
    }

    /// Like [`read`](Self::read), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for the blocking [`read_timeout`](rma::Endpoint::read_timeout).
    pub async fn read_timeout(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
        timeout: Duration,
    ) -> Result<Transfer> {
        with_timeout(timeout, self.read(remote, there, region, here)).await
    }

    /// Starts a transfer as the blocking [`write`](rma::Endpoint::write) does. Cancel safe: if it is cancelled,
    /// nothing has started.
    ///
    /// # Errors
    /// As for the blocking call.
    pub async fn write(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        let _registration = self.register(region, None).await;
        until(&self.0.shared, || unless_full(self.try_write(remote, there, region, here))).await
    }

    /// Like [`write`](Self::write), but never waits.
    ///
    /// # Errors
    /// As for the blocking [`try_write`](rma::Endpoint::try_write).
    pub fn try_write(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
    ) -> Result<Transfer> {
        self.0.try_write(remote, there, region, here).map(Transfer)
    }

    /// Like [`write`](Self::write), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for the blocking [`write_timeout`](rma::Endpoint::write_timeout).
    pub async fn write_timeout(
        &self,
        remote: &Remote,
        there: &Layout,
        region: &Region,
        here: &Layout,
        timeout: Duration,
    ) -> Result<Transfer> {
        with_timeout(timeout, self.write(remote, there, region, here)).await
    }

    /// Sends a notice as the blocking [`notify`](rma::Endpoint::notify) does. Cancel safe: if it is cancelled,
    /// nothing has been sent.
    ///
    /// # Errors
    /// As for the blocking call.
    pub async fn notify(&self, notice: &[u8]) -> Result<()> {
        until(&self.0.shared, || unless_full(self.try_notify(notice))).await
    }

    /// Like [`notify`](Self::notify), but never waits.
    ///
    /// # Errors
    /// As for `notify`, and [`Full`](ErrorKind::Full).
    pub fn try_notify(&self, notice: &[u8]) -> Result<()> {
        self.0.try_notify(notice)
    }

    /// Like [`notify`](Self::notify), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `notify`, and [`TimedOut`](ErrorKind::TimedOut).
    pub async fn notify_timeout(&self, notice: &[u8], timeout: Duration) -> Result<()> {
        with_timeout(timeout, self.notify(notice)).await
    }

    /// Waits for the peer's next notice. `None` means that the peer has closed, and all have been received.
    /// Cancel safe.
    ///
    /// # Errors
    /// As for the blocking [`recv_notice`](rma::Endpoint::recv_notice).
    pub async fn recv_notice(&self) -> Result<Option<Vec<u8>>> {
        until(&self.0.shared, || Ok(self.try_recv_notice()?.or_timed_out().ok())).await
    }

    /// Like [`recv_notice`](Self::recv_notice), but never waits.
    ///
    /// # Errors
    /// As for `recv_notice`.
    pub fn try_recv_notice(&self) -> Result<TryRecv<Vec<u8>>> {
        self.0.try_recv_notice()
    }

    /// Like [`recv_notice`](Self::recv_notice), but waits for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    /// As for `recv_notice`, and [`TimedOut`](ErrorKind::TimedOut).
    pub async fn recv_notice_timeout(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        with_timeout(timeout, self.recv_notice()).await
    }

    /// Closes as the blocking [`close`](rma::Endpoint::close) does. It needs the runtime's timers. If it is
    /// cancelled, the close goes on in the background.
    ///
    /// # Errors
    /// As for the blocking call.
    pub async fn close(self) -> Result<()> {
        self.close_within(Timeout::Never).await
    }

    /// Like [`close`](Self::close), but gives up after `timeout` even if the peer is making progress.
    ///
    /// # Errors
    /// As for `close`.
    pub async fn close_timeout(self, timeout: Duration) -> Result<()> {
        self.close_within(Timeout::After(timeout)).await
    }

    async fn close_within(self, mut timeout: Timeout) -> Result<()> {
        self.0.shared.fork_generation.check()?;
        let mut stall = Stall::default();
        loop {
            let changed = self.0.shared.tasks.notified();
            let Some(period) = self.0.advance_close(&mut timeout, &mut stall)? else {
                return Ok(());
            };
            // Either outcome calls for another check.
            let _ = tokio::time::timeout(period, changed).await;
        }
    }

    /// Ends the connection at once; see the blocking [`abort`](rma::Endpoint::abort).
    pub fn abort(self) {
        self.0.abort();
    }
}

/// The conversion needs no runtime.
impl From<rma::Endpoint> for Endpoint {
    fn from(endpoint: rma::Endpoint) -> Self {
        Self(endpoint)
    }
}
