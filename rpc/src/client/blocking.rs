//! The blocking, pipelining client. It has no thread: calls move on only inside its methods.

use std::fmt;

use ringway::{Batch, Connection, Info, Pool, Stats};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::calls::Calls;
use super::line::Line;
use super::options::ClientOptions;
use super::table::{CallId, Stage};
use crate::clock::Clock;
use crate::error::Result;
use crate::frame::Limits;
use crate::incoming::{Payload, PayloadRef};
use crate::method::Method;
use crate::outgoing::{Body, Request};
use crate::wire::Kind;

/// Makes calls on one connection from one thread: one at a time with [`call`](Self::call), or many at
/// once with [`start`](Self::start). Replies come in any order.
///
/// It has no thread of its own. A call that cannot be sent at once, because the window or the
/// connection is full, waits here and goes during a later method. Dropping the client never blocks,
/// and cancels the calls that are open.
///
/// ```
/// use ringway_rpc::{Client, Request, Router, Server};
///
/// let server = Server::bind("shm://", Router::new().raw(1, |call, answer| answer.send(call.body())))?;
/// let mut client = Client::connect(server.local_addr())?;
/// assert_eq!(&client.call(Request::new(1, b"one"))?[..], b"one");
///
/// let ids = ["two", "three"].map(|text| client.start(Request::new(1, text)));
/// assert_eq!(&client.wait(ids[1])?[..], b"three");
/// assert_eq!(&client.wait(ids[0])?[..], b"two");
/// # Ok::<(), ringway_rpc::Error>(())
/// ```
pub struct Client {
    line: Line,
    calls: Calls,
}

impl Client {
    /// Connects with the default settings. It blocks as [`Connection::connect`] does.
    ///
    /// # Errors
    /// [`Transport`](crate::ErrorKind::Transport), or [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// for a malformed address.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &ClientOptions::default())
    }

    /// Like [`connect`](Self::connect), with settings. It tries once, whatever their back-off.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting.
    pub fn connect_with(address: impl AsRef<str>, options: &ClientOptions) -> Result<Self> {
        options.check()?;
        let conn = Connection::connect_with(&address, &options.config)?;
        let calls = Calls::new(options, Limits::of(conn.info()), Clock::System);
        Ok(Self { line: Line::new(conn, options.config.clone(), address.as_ref().into()), calls })
    }

    /// Makes a call, and blocks for its reply, which is kept as [`PayloadRef::into_owned`] says.
    ///
    /// # Errors
    /// See [`ErrorKind`](crate::ErrorKind). Only `Transport`, `Protocol` and `ShuttingDown` can concern
    /// other calls too.
    #[inline]
    pub fn call(&mut self, request: Request<impl Body>) -> Result<Payload> {
        let id = self.start(request);
        self.wait(id)
    }

    /// Like [`call`](Self::call), but lends the reply to `read` where it landed, with no copy.
    ///
    /// # Errors
    /// As for `call`.
    #[inline]
    pub fn call_ref<T>(
        &mut self,
        request: Request<impl Body>,
        read: impl FnOnce(PayloadRef<'_>) -> T,
    ) -> Result<T> {
        let id = self.start(request);
        self.wait_with(id, read).or_else(|read| self.take(id).map(|kept| read(kept.lend())))
    }

    /// Calls a typed method, and blocks for its result.
    ///
    /// # Errors
    /// As for [`call`](Self::call).
    pub fn invoke<A: Serialize, R: DeserializeOwned>(
        &mut self,
        method: Method<A, R>,
        argument: &A,
    ) -> Result<R> {
        self.call_ref(method.request(argument)?, |reply| method.result(&reply))?
    }

    /// Makes a call that gets no answer and takes no place in the window. It blocks until the
    /// connection has taken it, behind any calls that wait.
    ///
    /// # Errors
    /// As for [`call`](Self::call), but none that the server would report.
    pub fn notify(&mut self, request: Request<impl Body>) -> Result<()> {
        let id = self.open(Kind::OneWay, request);
        while self.calls.table.stage(id) == Stage::Waiting {
            self.line.turn(&mut self.calls, true, |_| false, |_, _| ());
        }
        self.calls.table.take(id).map(drop)
    }

    /// Starts a call, and never blocks. Its outcome, also a failure to send it, comes exactly once,
    /// from [`wait`](Self::wait) or [`drain`](Self::drain), unless it is [cancelled](Self::cancel).
    #[inline]
    pub fn start(&mut self, request: Request<impl Body>) -> CallId {
        self.open(Kind::Call, request)
    }

    #[inline(always)]
    fn open(&mut self, kind: Kind, request: Request<impl Body>) -> CallId {
        let mut out = self.line.conn.as_mut().map(Connection::batch);
        self.calls.start(out.as_mut(), kind, request)
    }

    /// Starts many calls with one doorbell, which rings when the batch is dropped.
    #[inline]
    pub fn batch(&mut self) -> CallBatch<'_> {
        CallBatch { out: self.line.conn.as_mut().map(Connection::batch), calls: &mut self.calls }
    }

    /// Blocks until a call has ended. Replies to other calls are kept meanwhile.
    ///
    /// # Errors
    /// As for [`call`](Self::call), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the call is
    /// not open.
    #[inline]
    pub fn wait(&mut self, id: CallId) -> Result<Payload> {
        self.wait_with(id, |reply| reply.into_owned()).or_else(|_| self.take(id))
    }

    /// Gives `read` back if the call's outcome is in the table.
    #[inline(always)]
    fn wait_with<T, F: FnOnce(PayloadRef<'_>) -> T>(
        &mut self,
        id: CallId,
        read: F,
    ) -> Result<T, F> {
        let (mut read, mut outcome) = (Some(read), None);
        while matches!(self.calls.table.stage(id), Stage::Waiting | Stage::Sent) {
            let deliver = |_, reply: PayloadRef<'_>| outcome = read.take().map(|read| read(reply));
            self.line.turn(&mut self.calls, true, |of| of == id, deliver);
        }
        self.pump();
        outcome.ok_or_else(|| read.expect("not called yet"))
    }

    fn take(&mut self, id: CallId) -> Result<Payload> {
        Ok(self.calls.table.take(id)?.expect("a one-way call's id is never shown"))
    }

    /// Blocks until some call has ended, and then lends `each` the outcome of every one that has, with
    /// no copy. It returns how many, which is 0 only if no call is open.
    #[inline]
    pub fn drain(&mut self, each: impl FnMut(CallId, Result<PayloadRef<'_>>)) -> usize {
        self.collect(true, each)
    }

    /// Like [`drain`](Self::drain), but never blocks.
    pub fn try_drain(&mut self, each: impl FnMut(CallId, Result<PayloadRef<'_>>)) -> usize {
        self.collect(false, each)
    }

    #[inline]
    fn collect(
        &mut self,
        wait: bool,
        mut each: impl FnMut(CallId, Result<PayloadRef<'_>>),
    ) -> usize {
        let (mut count, mut more) = (0, true);
        loop {
            while let Some(id) = self.calls.table.first_ended() {
                count += 1;
                each(id, self.take(id).map(Payload::lend));
            }
            let wait = wait && count == 0;
            if self.calls.table.open == 0 || !(more || wait) {
                self.pump();
                return count;
            }
            more = self.line.turn(
                &mut self.calls,
                wait,
                |_| true,
                #[inline(always)]
                |id, reply| {
                    count += 1;
                    each(id, Ok(reply));
                },
            );
        }
    }

    /// Gives up a call, and never blocks. If the call was sent the server is told, though it may have
    /// run already. Returns false if the call is not open.
    pub fn cancel(&mut self, id: CallId) -> bool {
        let was_open = self.calls.table.cancel(id);
        self.pump();
        was_open
    }

    /// So that what has become free to go does not wait for the application's next method.
    #[inline]
    fn pump(&mut self) {
        if self.calls.has_backlog()
            && let Some(conn) = &mut self.line.conn
        {
            self.calls.pump(&mut conn.batch());
        }
    }

    /// How many calls have been started, and neither collected nor cancelled.
    #[inline]
    pub fn open_calls(&self) -> usize {
        self.calls.table.open
    }

    /// The pool to take attachments from. A reconnect brings a new one, unless
    /// [`Config::pool`](ringway::Config::pool) is set.
    pub fn pool(&self) -> &Pool {
        &self.line.pool
    }

    /// Whether it has a connection, as far as it knows.
    pub fn is_connected(&self) -> bool {
        self.line.conn.is_some()
    }

    /// What the connection's two ends agreed on, while it has one.
    pub fn info(&self) -> Option<Info> {
        self.line.conn.as_ref().map(|conn| conn.info().clone())
    }

    /// The connection's counters, while it has one.
    pub fn stats(&self) -> Option<Stats> {
        self.line.conn.as_ref().map(Connection::stats)
    }

    /// Cancels the calls that are open, and blocks until the server can read all one-way calls.
    ///
    /// # Errors
    /// As for [`Connection::close`].
    pub fn close(self) -> Result<()> {
        self.line.process.check()?;
        Ok(self.line.conn.map_or(Ok(()), Connection::close)?)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.line.address).finish()
    }
}

/// Calls that share one doorbell; from [`Client::batch`].
pub struct CallBatch<'a> {
    out: Option<Batch<'a>>,
    calls: &'a mut Calls,
}

impl CallBatch<'_> {
    /// Like [`Client::start`], but the call may stay unsent until the batch is dropped.
    #[inline]
    pub fn start(&mut self, request: Request<impl Body>) -> CallId {
        self.calls.start(self.out.as_mut(), Kind::Call, request)
    }
}

impl fmt::Debug for CallBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallBatch").finish_non_exhaustive()
    }
}
