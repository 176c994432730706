//! Finding a method's handler, for both routers.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, Result};

/// Handlers by method number, sorted.
pub(crate) struct Routes<H: ?Sized> {
    handlers: Vec<(u16, Arc<H>)>,
    pub(crate) fallback: Option<Arc<H>>,
}

impl<H: ?Sized> Routes<H> {
    #[track_caller]
    pub(crate) fn add(&mut self, method: u16, handler: Arc<H>) {
        match self.handlers.binary_search_by_key(&method, |(number, _)| *number) {
            Ok(_) => panic!("method {method} has two handlers"),
            Err(index) => self.handlers.insert(index, (method, handler)),
        }
    }

    #[inline]
    pub(crate) fn find(&self, method: u16) -> Result<&H> {
        match self.handlers.binary_search_by_key(&method, |(number, _)| *number) {
            Ok(index) => Ok(&self.handlers[index].1),
            Err(_) => self.fallback.as_deref().ok_or_else(|| Error::unknown_method(method)),
        }
    }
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
        f.debug_list().entries(self.handlers.iter().map(|(number, _)| number)).finish()
    }
}
