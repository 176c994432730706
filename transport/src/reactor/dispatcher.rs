//! Calling the user's handler. Invariant: a panic in a callback fails that connection, and nothing else.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::conn_state::ConnState;
use super::context::Context;
use super::control::Control;
use super::event::Event;
use crate::conn::Tx;
use crate::error::{Error, ErrorKind};

/// A short name for the handler's bound.
pub(super) trait Handler<S>: FnMut(&mut Context<'_, S>, &mut S, Event<'_>) {}

impl<S, H: FnMut(&mut Context<'_, S>, &mut S, Event<'_>)> Handler<S> for H {}

/// One core's handler, and what the core's connections need to know of the core.
pub(super) struct Dispatcher<S, H> {
    pub(super) handler: H,
    pub(super) control: Control<S>,
    /// The core's position in `Control::cores`.
    pub(super) core_index: usize,
    /// The core's number in the system.
    pub(super) core: usize,
    /// The core has had its `Command::Stop`.
    pub(super) is_stopping: bool,
}

impl<S, H: Handler<S>> Dispatcher<S, H> {
    /// `make_event` is a closure so that the event is built in place as the handler's argument. Copying
    /// an `Event` there would take longer than the rest of this call.
    #[inline(always)]
    pub(super) fn call<'e>(
        &mut self,
        tx: Option<&mut Tx>,
        conn_state: &mut ConnState,
        user_state: &mut S,
        make_event: impl FnOnce() -> Event<'e>,
    ) {
        let mut context = Context { tx, conn_state, control: &self.control, core: self.core };
        let call = AssertUnwindSafe(|| (self.handler)(&mut context, user_state, make_event()));
        if let Err(panic) = catch_unwind(call) {
            conn_state.fail(handler_panicked(&*panic));
        }
    }
}

#[cold]
fn handler_panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message");
    Error::new(ErrorKind::Aborted, format_args!("the handler panicked: {text}"))
}
