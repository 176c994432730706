//! Finding a method's handler, for both routers.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};

/// Whether a method's calls have streams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Unary,
    Stream,
}

/// Handlers by method number, sorted.
pub(crate) struct Routes<H: ?Sized> {
    handlers: Vec<(u16, Shape, Arc<H>)>,
    /// For unary calls only.
    pub(crate) fallback: Option<Arc<H>>,
}

impl<H: ?Sized> Routes<H> {
    #[track_caller]
    pub(crate) fn add(&mut self, method: u16, shape: Shape, handler: Arc<H>) {
        match self.handlers.binary_search_by_key(&method, |(number, ..)| *number) {
            Ok(_) => panic!("method {method} has two handlers"),
            Err(index) => self.handlers.insert(index, (method, shape, handler)),
        }
    }

    #[inline]
    pub(crate) fn find(&self, method: u16, has_streams: bool) -> Result<&H> {
        let shape = if has_streams { Shape::Stream } else { Shape::Unary };
        match self.handlers.binary_search_by_key(&method, |(number, ..)| *number) {
            Ok(index) if self.handlers[index].1 == shape => Ok(&self.handlers[index].2),
            Ok(_) => Err(wrong_shape(method, has_streams)),
            Err(_) => {
                let fallback = self.fallback.as_deref().filter(|_| !has_streams);
                fallback.ok_or_else(|| Error::unknown_method(method))
            }
        }
    }
}

#[cold]
fn wrong_shape(method: u16, has_streams: bool) -> Error {
    let remedy =
        if has_streams { "has no streams, so use `call`" } else { "has streams, so use `open`" };
    Error::new(ErrorKind::UnknownMethod, format_args!("the server's method {method} {remedy}"))
}

impl<H: ?Sized> Default for Routes<H> {
    fn default() -> Self {
        Self { handlers: Vec::new(), fallback: None }
    }
}

impl<H: ?Sized> Clone for Routes<H> {
    fn clone(&self) -> Self {
        Self { handlers: self.handlers.clone(), fallback: self.fallback.clone() }
    }
}

impl<H: ?Sized> fmt::Debug for Routes<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.handlers.iter().map(|(number, ..)| number)).finish()
    }
}
