//! The handlers of a server on the reactor.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::answer::Answer;
use super::call::CallRef;
use super::routes::Routes;
use crate::error::Result;
use crate::method::Method;

type Handler = dyn Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync;

/// The methods of a [`Server`](crate::Server).
///
/// A handler runs on the thread that serves its connection, and other connections wait meanwhile, so
/// slow work should be [deferred](Answer::defer). If it returns an error or panics before it has
/// answered, that call alone fails.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router(pub(super) Routes<Handler>);

impl Router {
    /// A router with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a method whose handler sees the bytes where they landed.
    ///
    /// # Panics
    /// If the number is taken.
    #[track_caller]
    pub fn raw(
        mut self,
        method: u16,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.add(method, Arc::new(handler));
        self
    }

    /// Adds a typed method. One that needs an attachment, its deadline or a worker is added with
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
        self.raw(method.number(), move |call, answer| {
            answer.send(method.response(&handler(method.argument(call.body())?)?)?)
        })
    }

    /// Handles every other method, in place of failing with
    /// [`UnknownMethod`](crate::ErrorKind::UnknownMethod).
    pub fn fallback(
        mut self,
        handler: impl Fn(CallRef<'_>, Answer<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.0.fallback = Some(Arc::new(handler));
        self
    }
}
