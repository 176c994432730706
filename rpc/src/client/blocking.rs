//! The blocking, pipelining client. It has no thread: calls make progress only inside its methods.

use std::fmt;
use std::time::Instant;

use ringway::{Batch, Connection, Info, Pool, Stats};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dialer::Dialer;
use super::driver::{BlockingDriver, Mode};
use super::options::ClientOptions;
use super::session::ClientSession;
use super::stream::ClientStream;
use super::table::{CallId, CallState};
use crate::clock::Clock;
use crate::codec::{Decoder, Encoder};
use crate::error::{Error, ErrorKind, Result};
use crate::incoming::{Payload, PayloadRef};
use crate::method::Method;
use crate::outgoing::{Body, Request};
use crate::send::Limits;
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
    pub(super) driver: BlockingDriver,
    pub(super) session: ClientSession,
}

impl Client {
    /// Connects with the default settings. It blocks as [`Connection::connect`] does.
    ///
    /// # Errors
    /// [`Transport`](crate::ErrorKind::Transport), [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// for a malformed address, or the status with which the server [refuses](crate::ServerOptions::on_connect).
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &ClientOptions::default())
    }

    /// Like [`connect`](Self::connect), with settings. It tries once, whatever their back-off.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting.
    pub fn connect_with(address: impl AsRef<str>, options: &ClientOptions) -> Result<Self> {
        Self::connect_any([address], options)
    }

    /// Connects to the first of `addresses` that works, and tries each once. A reconnect starts over at the first.
    ///
    /// # Errors
    /// As for [`connect_with`](Self::connect_with). The text says why each address failed.
    pub fn connect_any(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
    ) -> Result<Self> {
        let mut dialer = Dialer::new(addresses, options, Instant::now())?;
        loop {
            match Connection::connect_with(dialer.address(), &dialer.config) {
                Ok(conn) => return Ok(Self::new(Some(conn), dialer, options)),
                Err(error) => dialer.try_next_address(Error::from_connect(error))?,
            }
        }
    }

    /// Makes a client that connects when a call needs it, to the first of `addresses` that works. So it can be made
    /// before its server is up. It always [reconnects](ClientOptions::reconnect), by default with the default back-off.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed address or a bad setting.
    pub fn connect_lazy(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
    ) -> Result<Self> {
        Ok(Self::new(None, Dialer::lazy(addresses, options, Instant::now())?, options))
    }

    /// Makes calls on a connection that was made elsewhere. It has streams and metadata only if that was done with
    /// the [`connection_config`](ClientOptions::connection_config) of the same `options`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a bad setting, or for one to reconnect.
    pub fn from_connection(connection: Connection, options: &ClientOptions) -> Result<Self> {
        let dialer = Dialer::for_connection(&connection.info().peer_addr, options)?;
        Ok(Self::new(Some(connection), dialer, options))
    }

    fn new(conn: Option<Connection>, dialer: Dialer, options: &ClientOptions) -> Self {
        let limits = conn.as_ref().map(|conn| Limits::of(conn.info()));
        let session = ClientSession::new(options, dialer, limits, Clock::System);
        Self { driver: BlockingDriver::new(conn), session }
    }

    /// Makes a call, and blocks for its reply. [`PayloadRef::into_owned`] says what is copied.
    ///
    /// # Errors
    /// See [`ErrorKind`](crate::ErrorKind). Only `Transport`, `Protocol` and `ShuttingDown` can concern
    /// other calls too.
    #[inline]
    pub fn call(&mut self, request: Request<impl Body>) -> Result<Payload> {
        let id = self.start(request);
        self.wait(id)
    }

    /// Like [`call`](Self::call), but `read` borrows the reply from the connection, with no copy. Only a
    /// body that has metadata beside it is copied, or one of over 240 bytes that has an attachment.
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
        match self.wait_with(id, read) {
            Ok(value) => Ok(value),
            Err(read) => self.take_reply(id).map(|reply| read(reply.into_ref())),
        }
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
        let id = self.start_call(Kind::OneWay, request);
        while self.session.table.state(id) == CallState::Queued {
            // No reply is wanted here, so those that come are stored in the table.
            self.driver.turn(&mut self.session, Mode::Blocking, |_| false, |_, _| ());
        }
        self.session.table.take(id).map(drop)
    }

    /// Like [`notify`](Self::notify), but never blocks.
    ///
    /// # Errors
    /// As for `notify`, and [`Full`](crate::ErrorKind::Full) if it would have had to wait. Nothing was sent then.
    pub fn try_notify(&mut self, request: Request<impl Body>) -> Result<()> {
        let id = self.start_call(Kind::OneWay, request);
        while self.session.table.state(id) == CallState::Queued {
            let has_received =
                self.driver.turn(&mut self.session, Mode::NonBlocking, |_| false, |_, _| ());
            if !has_received && self.session.table.state(id) == CallState::Queued {
                self.cancel(id);
                return Err(Error::new(ErrorKind::Full, "the call cannot be sent yet").unsent());
            }
        }
        self.session.table.take(id).map(drop)
    }

    /// Starts a call, and never blocks. Its outcome, also a failure to send it, comes exactly once,
    /// from [`wait`](Self::wait) or [`drain`](Self::drain), unless it is [cancelled](Self::cancel).
    #[inline]
    pub fn start(&mut self, request: Request<impl Body>) -> CallId {
        self.start_call(Kind::Call, request)
    }

    #[inline(always)]
    fn start_call(&mut self, kind: Kind, request: Request<impl Body>) -> CallId {
        let mut sink = self.driver.conn.as_mut().map(Connection::batch);
        self.session.start(sink.as_mut(), kind, request)
    }

    /// Starts a call that has a stream in each direction, and never blocks. Its handle reports any failure.
    pub fn open(&mut self, request: Request<impl Body>) -> ClientStream {
        self.open_with(request, Encoder::RAW, Decoder::RAW)
    }

    pub(crate) fn open_with<I: ?Sized, O>(
        &mut self,
        request: Request<impl Body>,
        encoder: Encoder<I>,
        decoder: Decoder<O>,
    ) -> ClientStream<I, O> {
        let mut sink = self.driver.conn.as_mut().map(Connection::batch);
        ClientStream::new(self.session.open(sink.as_mut(), request), encoder, decoder)
    }

    /// Starts many calls with one doorbell, which rings when the batch is dropped.
    #[inline]
    pub fn batch(&mut self) -> CallBatch<'_> {
        CallBatch {
            sink: self.driver.conn.as_mut().map(Connection::batch),
            session: &mut self.session,
        }
    }

    /// Blocks until a call has ended. Replies to other calls are stored meanwhile.
    ///
    /// # Errors
    /// As for [`call`](Self::call), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the call is
    /// not open.
    #[inline]
    pub fn wait(&mut self, id: CallId) -> Result<Payload> {
        self.wait_with(id, |reply| reply.into_owned()).or_else(|_| self.take_reply(id))
    }

    /// Blocks until call `id` is no longer pending. If its reply arrives meanwhile, `read` borrows the
    /// reply. Otherwise `read` is returned unused, and [`take_reply`](Self::take_reply) has the outcome.
    #[inline(always)]
    fn wait_with<T, F: FnOnce(PayloadRef<'_>) -> T>(
        &mut self,
        id: CallId,
        read: F,
    ) -> Result<T, F> {
        let mut read = Some(read);
        let mut value = None;
        while self.session.table.is_pending(id) {
            let deliver = |_, reply: PayloadRef<'_>| value = read.take().map(|read| read(reply));
            self.driver.turn(&mut self.session, Mode::Blocking, |replied| replied == id, deliver);
        }
        self.send_backlog();
        value.ok_or_else(|| read.expect("not called yet"))
    }

    /// Removes an ended call from the table, and returns its stored outcome.
    fn take_reply(&mut self, id: CallId) -> Result<Payload> {
        Ok(self.session.table.take(id)?.expect("a one-way call's id is never shown"))
    }

    /// Blocks until some call has ended, and then passes `each` the outcome of every ended call, with
    /// no copy. It returns how many, which is 0 only if no call is open.
    #[inline]
    pub fn drain(&mut self, each: impl FnMut(CallId, Result<PayloadRef<'_>>)) -> usize {
        self.drain_with(Mode::Blocking, each)
    }

    /// Like [`drain`](Self::drain), but never blocks.
    pub fn try_drain(&mut self, each: impl FnMut(CallId, Result<PayloadRef<'_>>)) -> usize {
        self.drain_with(Mode::NonBlocking, each)
    }

    #[inline]
    fn drain_with(
        &mut self,
        mode: Mode,
        mut each: impl FnMut(CallId, Result<PayloadRef<'_>>),
    ) -> usize {
        let mut count = 0;
        let mut may_have_messages = true;
        loop {
            while let Some(id) = self.session.table.first_ended() {
                count += 1;
                each(id, self.take_reply(id).map(Payload::into_ref));
            }
            // Only the first outcome is waited for.
            let mode = if count == 0 { mode } else { Mode::NonBlocking };
            if self.open_calls() == 0 || (!may_have_messages && mode == Mode::NonBlocking) {
                self.send_backlog();
                return count;
            }
            may_have_messages = self.driver.turn(
                &mut self.session,
                mode,
                |_| true,
                #[inline(always)]
                |id, reply| {
                    count += 1;
                    each(id, Ok(reply));
                },
            );
        }
    }

    /// Cancels a call, and never blocks. If the call was sent the server is told, though it may have
    /// run already. Returns false if the call is not open.
    pub fn cancel(&mut self, id: CallId) -> bool {
        let was_open = self.session.table.cancel(id);
        self.send_backlog();
        was_open
    }

    /// Sends the queued calls and cancellations that can go now. Methods end with this, since the
    /// client has no thread, and the backlog would otherwise wait for the application's next call.
    #[inline]
    pub(super) fn send_backlog(&mut self) {
        if self.session.has_output()
            && let Some(conn) = &mut self.driver.conn
        {
            self.session.send_backlog(&mut conn.batch());
        }
    }

    /// How many calls have been started, and neither collected nor cancelled. Those with streams do not count.
    #[inline]
    pub fn open_calls(&self) -> usize {
        self.session.table.open - self.session.table.channels
    }

    /// The pool to take attachments from. A reconnect brings a new one, unless
    /// [`Config::pool`](ringway::Config::pool) is set.
    pub fn pool(&self) -> &Pool {
        &self.driver.pool
    }

    /// Whether it has a connection, as far as it knows.
    pub fn is_connected(&self) -> bool {
        self.driver.conn.is_some()
    }

    /// What the connection's two ends agreed on, while it has one.
    pub fn info(&self) -> Option<Info> {
        self.driver.conn.as_ref().map(|conn| conn.info().clone())
    }

    /// The connection's counters, while it has one.
    pub fn stats(&self) -> Option<Stats> {
        self.driver.conn.as_ref().map(Connection::stats)
    }

    /// Cancels the calls that are open, and blocks until the server can read all one-way calls.
    ///
    /// # Errors
    /// As for [`Connection::close`].
    pub fn close(self) -> Result<()> {
        self.driver.fork_guard.check()?;
        if let Some(conn) = self.driver.conn {
            conn.close()?;
        }
        Ok(())
    }
}

impl AsMut<Client> for Client {
    fn as_mut(&mut self) -> &mut Client {
        self
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.session.dialer.address()).finish()
    }
}

/// Calls that share one doorbell; from [`Client::batch`].
pub struct CallBatch<'a> {
    sink: Option<Batch<'a>>,
    session: &'a mut ClientSession,
}

impl CallBatch<'_> {
    /// Like [`Client::start`], but the call may stay unsent until the batch is dropped.
    #[inline]
    pub fn start(&mut self, request: Request<impl Body>) -> CallId {
        self.session.start(self.sink.as_mut(), Kind::Call, request)
    }
}

impl fmt::Debug for CallBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallBatch").finish_non_exhaustive()
    }
}
