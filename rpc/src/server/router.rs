//! The handlers of a server on the reactor.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::answer::{Answer, CancelFlag, Deferred};
use super::async_handler::{AsyncHandler, raw_stream};
use super::call::{Call, CallRef};
use super::caller::Caller;
use super::routes::{Routes, Shape};
use super::session::HandlerOutcome;
use crate::error::{Error, Result};
use crate::method::Method;
use crate::service::Service;
use crate::sink::MessageSink;
use crate::stream::{StreamReceiver, StreamSender};

type Handler = dyn Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync;

/// The methods of a [`Server`](crate::Server).
///
/// A handler runs on the thread that serves its connection, and other connections wait meanwhile, so
/// slow work should be [deferred](Answer::defer). If it returns an error or panics before it has
/// answered, that call alone fails.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router(Routes<Handler>);

impl Router {
    /// A router with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method whose handler borrows the bytes from the connection.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn raw(
        mut self,
        method: u16,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.add(method, Shape::Unary, Arc::new(handler));
        self
    }

    /// Adds a typed method. One that attaches or defers its reply is added with
    /// [`raw`](Self::raw), and uses [`Method::argument`] and [`Method::response`].
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn typed<A: DeserializeOwned + 'static, R: Serialize + 'static>(
        self,
        method: Method<A, R>,
        handler: impl Fn(A) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        self.typed_with(method, (), move |(), _, argument| handler(argument))
    }

    /// Like [`typed`](Self::typed), and the handler also gets `state`, and the call, which tells who is calling.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn typed_with<S, A, R>(
        self,
        method: Method<A, R>,
        state: S,
        handler: impl Fn(&S, &CallRef<'_>, A) -> Result<R> + Send + Sync + 'static,
    ) -> Self
    where
        S: Send + Sync + 'static,
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
    {
        self.raw(method.number(), move |call, answer| {
            answer.send(method.response(&handler(&state, &call, method.argument(call.body())?)?)?)
        })
    }

    /// Adds a method with a stream of raw bytes in each direction, for [`Client::open`](crate::Client::open).
    ///
    /// The handler's future runs on the thread of its connection, with no runtime. It may await the streams, and
    /// whatever else needs no runtime, such as a channel. It is dropped when the client cancels or leaves, or at
    /// the deadline. The call ends when it fails, or when it has returned and both handles are gone, so it may
    /// leave the streams to a thread or a list of subscribers.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn stream<F: Future<Output = Result<()>> + Send + 'static>(
        self,
        method: u16,
        handler: impl Fn(Call, StreamReceiver, StreamSender) -> F + Send + Sync + 'static,
    ) -> Self {
        self.add_async(method, Shape::Stream, raw_stream(handler))
    }

    /// Adds the methods of a [declared service](crate::service). They run as a [`stream`](Self::stream)'s handler does.
    ///
    /// # Panics
    /// If one of their numbers is taken.
    #[track_caller]
    pub fn service(mut self, service: Service) -> Self {
        for (method, shape, handler) in service.methods {
            self = self.add_async(method, shape, handler);
        }
        self
    }

    #[track_caller]
    fn add_async(mut self, method: u16, shape: Shape, handler: Arc<AsyncHandler>) -> Self {
        let handler = move |call: CallRef<'_>, answer: Answer<'_>| {
            if answer.caller.is_one_way() {
                // Its future could not outlive the connection.
                return Err(Error::invalid_argument("a declared method takes no one-way calls"));
            }
            answer.send_async(handler(call.into_owned()))
        };
        self.0.add(method, shape, Arc::new(handler));
        self
    }

    /// Handles every other method without streams, in place of failing with
    /// [`UnknownMethod`](crate::ErrorKind::UnknownMethod).
    pub fn fallback(
        mut self,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.fallback = Some(Arc::new(handler));
        self
    }

    /// Runs the handler of `call`. `outcome` is always set afterwards, also if the handler fails,
    /// panics or gives no answer.
    ///
    /// `IS_FAST_PATH` gives that path its own copy of `catch_unwind`, which is inlined only if it has one caller.
    #[inline(always)]
    pub(super) fn dispatch<const IS_FAST_PATH: bool>(
        &self,
        call: CallRef<'_>,
        caller: &Caller,
        sink: &mut impl MessageSink,
        deferred: &mut Deferred,
        outcome: &mut Option<HandlerOutcome<CancelFlag>>,
    ) {
        let CallRef { method, deadline, .. } = call;
        let returned = catch_unwind(AssertUnwindSafe(|| {
            let handler = self.0.find(method, caller.is_stream())?;
            handler(call, Answer { caller, deadline, sink, deferred, outcome })
        }));
        if outcome.is_none() {
            *outcome = Some(HandlerOutcome::Finished(match returned {
                Ok(Ok(())) => caller.fail_unanswered(),
                Ok(Err(error)) => caller.fail(&error),
                Err(_) => caller.fail_panicked(),
            }));
        }
    }
}
