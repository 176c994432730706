//! The async client, and the future of one call.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ringway::tokio::Connection;
use ringway::{Info, Pool, Stats};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call_timer::CallTimer;
use super::driver::{self, SharedState};
use super::wait::now;
use crate::client::dialer::Dialer;
use crate::client::table::{CallResult, CallState};
use crate::client::{CallId, ClientOptions};
use crate::codec::{Decoder, Encoder};
use crate::error::{Error, Result};
use crate::incoming::Payload;
use crate::method::Method;
use crate::outgoing::{Body, Request};
use crate::stream::{Channel, StreamReceiver, StreamSender};
use crate::wire::Kind;

/// Makes calls on one connection from any number of tasks. Clones share the connection, which closes
/// when the last clone and the last call's future are gone.
///
/// Replies are read by a task in the runtime that the client was made in. A call that is awaited in
/// another runtime is answered only while the first is driven, but meets its deadline in any case.
///
/// As a [`Service`](tower_service::Service) it is ready while its window has room. Readiness reserves
/// nothing: a call that finds no room waits in the client.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

/// What the clones of a [`Client`] share. Dropping it stops the driver task.
struct ClientInner {
    shared: SharedState,
    address: String,
}

impl Drop for ClientInner {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.lock() {
            state.stop("the client was dropped");
        }
    }
}

impl Client {
    /// Connects with the default settings, and spawns the task that reads replies. Cancelling it leaves
    /// nothing behind.
    ///
    /// # Errors
    /// As for the blocking [`connect`](crate::Client::connect).
    pub async fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &ClientOptions::default()).await
    }

    /// Like [`connect`](Self::connect), with settings. It tries once, whatever their back-off.
    ///
    /// # Errors
    /// As for `connect`, and for a bad setting.
    pub async fn connect_with(address: impl AsRef<str>, options: &ClientOptions) -> Result<Self> {
        Self::connect_any([address], options).await
    }

    /// Connects to the first of `addresses` that works, and tries each once. A reconnect starts over at the first.
    ///
    /// # Errors
    /// As for [`connect_with`](Self::connect_with). The text says why each address failed.
    pub async fn connect_any(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
    ) -> Result<Self> {
        let mut dialer = Dialer::new(addresses, options, now())?;
        loop {
            match Connection::connect_with(dialer.address(), &dialer.config).await {
                Ok(conn) => return Ok(Self::new(Some(conn), dialer, options)),
                Err(error) => dialer.try_next_address(Error::from_connect(error))?,
            }
        }
    }

    /// Like the blocking [`connect_lazy`](crate::Client::connect_lazy).
    ///
    /// # Errors
    /// As for that.
    ///
    /// # Panics
    /// Outside a runtime.
    pub fn connect_lazy(
        addresses: impl IntoIterator<Item: AsRef<str>>,
        options: &ClientOptions,
    ) -> Result<Self> {
        Ok(Self::new(None, Dialer::lazy(addresses, options, now())?, options))
    }

    /// Like the blocking [`from_connection`](crate::Client::from_connection).
    ///
    /// # Errors
    /// As for that.
    ///
    /// # Panics
    /// Outside a runtime.
    pub fn from_connection(connection: Connection, options: &ClientOptions) -> Result<Self> {
        let dialer = Dialer::for_connection(&connection.info().peer_addr, options)?;
        Ok(Self::new(Some(connection), dialer, options))
    }

    fn new(conn: Option<Connection>, dialer: Dialer, options: &ClientOptions) -> Self {
        let address = dialer.address().to_owned();
        Self(Arc::new(ClientInner { shared: driver::spawn(conn, dialer, options), address }))
    }

    /// Starts a call at once, before its future is polled. Dropping the future cancels the call: at no
    /// cost if it still waits here, and else by telling the server, which may have run it already.
    ///
    /// To share a write, the call may wait briefly for others: for those of callers that their replies
    /// have just woken, or for the rest of a burst.
    pub fn call(&self, request: Request<impl Body>) -> ResponseFuture {
        ResponseFuture(self.start_call(Kind::Call, request))
    }

    /// Calls a typed method, when it is first polled. Cancelling it cancels the call.
    ///
    /// # Errors
    /// See [`ErrorKind`](crate::ErrorKind).
    pub async fn invoke<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<A, R>,
        argument: &A,
    ) -> Result<R> {
        method.result(&self.call(method.request(argument)?).await?)
    }

    /// Makes a call that gets no answer and takes no place in the window. It starts when it is first
    /// polled, and is done when the connection has taken it, behind any calls that wait. If cancelled,
    /// it is sent whole or not at all.
    ///
    /// # Errors
    /// As for a call, but none that the server would report.
    pub async fn notify(&self, request: Request<impl Body>) -> Result<()> {
        let mut call = self.start_call(Kind::OneWay, request);
        std::future::poll_fn(|cx| call.poll(cx)).await.map(drop)
    }

    /// Starts a call that has a stream in each direction, at once. The receiver reports any failure, and dropping
    /// it cancels the call. The handles keep the connection open, as a clone of the client does.
    ///
    /// ```
    /// use ringway_rpc::Request;
    /// use ringway_rpc::tokio::{Client, Router, Server};
    ///
    /// # tokio::runtime::Runtime::new().unwrap().block_on(async {
    /// let router = Router::new().stream(1, async |call, _input, mut output| {
    ///     for word in call.body().split(|&byte| byte == b' ') {
    ///         output.send(word).await?;
    ///     }
    ///     Ok(())
    /// });
    /// let server = Server::bind("shm://").await?;
    /// let client = Client::connect_lazy([server.local_addr()], &Default::default())?;
    /// tokio::spawn(server.serve(router));
    ///
    /// let (_, mut words) = client.open(Request::new(1, "one two"));
    /// assert_eq!(words.recv().await?.unwrap(), b"one");
    /// assert_eq!(words.recv().await?.unwrap(), b"two");
    /// assert_eq!(words.recv().await?, None);
    /// # Ok::<(), ringway_rpc::Error>(()) }).unwrap();
    /// ```
    #[must_use = "dropping the receiver cancels the call"]
    pub fn open(&self, request: Request<impl Body>) -> (StreamSender, StreamReceiver) {
        self.open_with(request, Encoder::RAW, Decoder::RAW)
    }

    pub(crate) fn open_with<I: ?Sized, O>(
        &self,
        request: Request<impl Body>,
        encoder: Encoder<I>,
        decoder: Decoder<O>,
    ) -> (StreamSender<I>, StreamReceiver<O>) {
        let channel =
            self.0.shared.lock().map_or_else(Channel::failed, |mut state| state.open(request));
        let sender = StreamSender::new(channel.clone(), encoder, Some(self.0.clone()));
        (sender, StreamReceiver::new(channel, decoder, Some(self.0.clone())))
    }

    fn start_call(&self, kind: Kind, request: Request<impl Body>) -> OpenCall {
        let Ok(mut state) = self.0.shared.lock() else {
            // This is a forked child. Polling the call fails to lock too, and returns that error.
            return OpenCall { client: self.clone(), id: None, timer: None, has_waited: false };
        };
        let deadline = state.session.deadline_of(&request);
        let id = state.start_call(kind, request, deadline);
        state.wake_driver_if_needed();
        drop(state);
        let timer = deadline.map(CallTimer::new);
        OpenCall { client: self.clone(), id: Some(id), timer, has_waited: false }
    }

    /// The pool to take attachments from. A reconnect brings a new one, unless
    /// [`Config::pool`](ringway::Config::pool) is set. Its `try_alloc` never blocks the runtime.
    pub fn pool(&self) -> Pool {
        // A forked child gets one of its own, since it can take nothing from its parent's.
        self.0.shared.lock().map_or_else(|_| Pool::new(), |state| state.pool.clone())
    }

    /// Whether it has a connection, as far as it knows.
    pub fn is_connected(&self) -> bool {
        self.0.shared.lock().is_ok_and(|state| state.tx.is_some())
    }

    /// What the connection's two ends agreed on, while it has one.
    pub fn info(&self) -> Option<Info> {
        self.0.shared.lock().ok()?.tx.as_ref().map(|tx| tx.info().clone())
    }

    /// The connection's counters, while it has one.
    pub fn stats(&self) -> Option<Stats> {
        let state = self.0.shared.lock().ok()?;
        let mut stats = state.tx.as_ref()?.stats();
        stats.messages_received = state.recv_stats.messages_received;
        stats.bytes_received = state.recv_stats.bytes_received;
        stats.copies += state.recv_stats.copies;
        Some(stats)
    }

    /// Fails the pending and future calls of every clone, and waits until the server can read all
    /// one-way calls. If cancelled, the close goes on.
    ///
    /// # Errors
    /// As for [`ringway::Connection::close`].
    pub async fn close(&self) -> Result<()> {
        let Some(tx) = self.0.shared.lock()?.stop("the client was closed") else { return Ok(()) };
        Ok(tx.close().await?)
    }
}

impl<B: Body> tower_service::Service<Request<B>> for Client {
    type Response = Payload;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.0.shared.lock()?;
        if state.session.has_room() {
            return Poll::Ready(Ok(()));
        }
        if !state.ready_wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            state.ready_wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn call(&mut self, request: Request<B>) -> ResponseFuture {
        Self::call(self, request)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.address).finish()
    }
}

/// A call that has been started. Dropping it before its result is taken cancels the call.
struct OpenCall {
    client: Client,
    /// `None` once the result is taken, or if the call was made in a forked child.
    id: Option<CallId>,
    timer: Option<CallTimer>,
    /// Whether it has registered a waker, which the end of the call wakes.
    has_waited: bool,
}

/// This is part of the `Debug` output of [`ResponseFuture`].
impl fmt::Debug for OpenCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { client, id, timer, .. } = self;
        f.debug_struct("Open")
            .field("client", client)
            .field("id", id)
            .field("timer", timer)
            .finish()
    }
}

impl OpenCall {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CallResult> {
        let state = &mut *self.client.0.shared.lock()?;
        let id = self.id.expect("a call's future was polled after it was ready");
        let session = &mut state.session;
        if session.table.state(id) != CallState::Ended {
            let expiry = match &mut self.timer {
                Some(timer) => timer.poll(cx, &session.clock),
                None => Poll::Pending,
            };
            if expiry.is_pending() {
                session.table.register_waker(id, cx.waker());
                self.has_waited = true;
                return Poll::Pending;
            }
            session.table.abandon(id, Error::deadline());
            state.wake_driver_if_needed();
        }
        if self.has_waited {
            state.coalescer.remove_woken_caller();
        }
        self.id = None;
        Poll::Ready(state.session.table.take(id))
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if let Some(id) = self.id
            && let Ok(mut state) = self.client.0.shared.lock()
        {
            if self.has_waited && state.session.table.state(id) == CallState::Ended {
                state.coalescer.remove_woken_caller();
            }
            state.session.table.cancel(id);
            state.wake_driver_if_needed();
        }
    }
}

/// The reply to one call. [`PayloadRef::into_owned`](crate::PayloadRef::into_owned) says what is copied.
#[derive(Debug)]
#[must_use = "dropping it cancels the call"]
pub struct ResponseFuture(OpenCall);

impl Future for ResponseFuture {
    type Output = Result<Payload>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Payload>> {
        self.0.poll(cx).map_ok(|payload| payload.expect("only a one-way call has no reply"))
    }
}
