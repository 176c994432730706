//! The async router: a tower service that passes each call to its method's handler.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::method::Method;
use crate::outgoing::{Body, Response};
use crate::server::Call;
use crate::server::async_handler::{AsyncHandler, BoxedResponse, raw_stream};
use crate::server::routes::{Routes, Shape};
use crate::service::Service;
use crate::stream::{StreamReceiver, StreamSender};

/// A [`Service`](tower_service::Service) that hands each call to its method's handler. It is cheap to
/// clone, and always ready. Bodies pass through the heap, so large values are better as attachments.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router(Arc<Routes<AsyncHandler>>);

impl Router {
    /// A router with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method of raw bytes.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn raw<B: Body, F: Future<Output = Result<Response<B>>> + Send + 'static>(
        mut self,
        method: u16,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).add(method, Shape::Unary, boxed(handler));
        self
    }

    /// Handles every other method without streams, in place of failing with
    /// [`UnknownMethod`](crate::ErrorKind::UnknownMethod).
    pub fn fallback<B: Body, F: Future<Output = Result<Response<B>>> + Send + 'static>(
        mut self,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).fallback = Some(boxed(handler));
        self
    }

    /// Adds a typed method.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn typed<A, R, F>(
        mut self,
        method: Method<A, R>,
        handler: impl Fn(A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let boxed = move |call: Call| -> BoxedResponse {
            let response = method.argument(call.body()).map(&handler);
            Box::pin(async move { method.response(&response?.await?) })
        };
        Arc::make_mut(&mut self.0).add(method.number(), Shape::Unary, Arc::new(boxed));
        self
    }

    /// Like [`typed`](Self::typed), and the handler also gets a clone of `state`, and the call, which tells who is
    /// calling. An `async` closure that captures state itself is not accepted, since its future would borrow from it.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn typed_with<S, A, R, F>(
        mut self,
        method: Method<A, R>,
        state: S,
        handler: impl Fn(S, Call, A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static,
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        F: Future<Output = Result<R>> + Send + 'static,
    {
        let boxed = move |call: Call| -> BoxedResponse {
            let argument = method.argument(call.body());
            let response = argument.map(|argument| handler(state.clone(), call, argument));
            Box::pin(async move { method.response(&response?.await?) })
        };
        Arc::make_mut(&mut self.0).add(method.number(), Shape::Unary, Arc::new(boxed));
        self
    }

    /// Adds a method with a stream of raw bytes in each direction, for [`Client::open`](super::Client::open). The
    /// call ends when the handler fails, or when it has returned and both handles are gone, so it may leave the
    /// streams to another task or a list of subscribers. Middleware sees all of that as one call.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn stream<F: Future<Output = Result<()>> + Send + 'static>(
        mut self,
        method: u16,
        handler: impl Fn(Call, StreamReceiver, StreamSender) -> F + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).add(method, Shape::Stream, raw_stream(handler));
        self
    }

    /// Adds the methods of a [declared service](crate::service).
    ///
    /// # Panics
    /// If one of their numbers is taken.
    #[track_caller]
    pub fn service(mut self, service: Service) -> Self {
        for (method, shape, handler) in service.methods {
            Arc::make_mut(&mut self.0).add(method, shape, handler);
        }
        self
    }
}

/// Erases a handler's type. The body of its response is copied to a vector.
fn boxed<B: Body, F: Future<Output = Result<Response<B>>> + Send + 'static>(
    handler: impl Fn(Call) -> F + Send + Sync + 'static,
) -> Arc<AsyncHandler> {
    Arc::new(move |call: Call| -> BoxedResponse {
        let limit = call.max_message_size();
        let response = handler(call);
        Box::pin(async move {
            let Response { body, attachment, metadata } = response.await?;
            Ok(Response { body: crate::send::to_vec(0, body, limit)?, attachment, metadata })
        })
    })
}

impl tower_service::Service<Call> for Router {
    type Response = Response;
    type Error = Error;
    type Future = RouterFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> RouterFuture {
        RouterFuture(match self.0.find(call.method(), call.channel.is_some()) {
            Ok(handler) => handler(call),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        })
    }
}

/// The answer of one of a [`Router`]'s handlers. Dropping it drops the handler's future.
#[must_use = "it does nothing unless it is polled"]
pub struct RouterFuture(BoxedResponse);

impl Future for RouterFuture {
    type Output = Result<Response>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Response>> {
        self.0.as_mut().poll(cx)
    }
}

impl fmt::Debug for RouterFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouterFuture").finish_non_exhaustive()
    }
}
