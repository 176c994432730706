//! What surrounds every call from C: no panic gets out, and a failure becomes the last error.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringway::{Error, ErrorKind, TryRecv};

use crate::last_error;
use crate::result::ringway_result;

/// Why a call does not give `RINGWAY_OK`.
pub(crate) enum Failure {
    Error(Error),
    WouldBlock,
    Finished,
    /// The error holds only the text.
    Panic(Error),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::Error(Error::new(ErrorKind::InvalidInput, text))
    }

    #[cold]
    pub(crate) fn unavailable(text: impl Display) -> Self {
        Self::Error(Error::new(ErrorKind::Unavailable, text))
    }

    /// `value` is none of the constants of the C type `type_name`.
    #[cold]
    pub(crate) fn unknown(type_name: &str, value: u32) -> Self {
        Self::invalid(format_args!("{value} is not a {type_name}"))
    }

    #[cold]
    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = match payload.downcast_ref::<String>() {
            Some(text) => text,
            None => payload.downcast_ref::<&str>().copied().unwrap_or("no text"),
        };
        Self::Panic(Error::new(ErrorKind::Other, format_args!("a bug in Ringway: {text}")))
    }

    pub(crate) fn result(&self) -> ringway_result {
        match self {
            Self::Error(error) => error.kind().into(),
            Self::WouldBlock => ringway_result::RINGWAY_WOULD_BLOCK,
            Self::Finished => ringway_result::RINGWAY_FINISHED,
            Self::Panic(_) => ringway_result::RINGWAY_PANIC,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// Runs the body of a function that returns a `ringway_result`.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result) -> ringway_result {
    match catch(body) {
        Ok(()) => ringway_result::RINGWAY_OK,
        Err(failure) => last_error::record(failure),
    }
}

/// Runs the body of a function that returns a value, which is zero or null after a failure.
#[inline(always)]
pub(crate) fn get<T: Default>(body: impl FnOnce() -> Result<T>) -> T {
    catch(body).unwrap_or_else(|failure| {
        last_error::record(failure);
        T::default()
    })
}

/// The body of a `_free` function.
pub(crate) fn free<T: Send>(handle: Option<Box<T>>) {
    get(|| {
        drop(handle);
        Ok(())
    })
}

#[inline(always)]
fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // After a panic the caller may only free the handles that it passed.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(Failure::from_panic(payload)))
}

/// The outcome of a receive that may wait.
#[inline(always)]
pub(crate) fn received<T>(outcome: ringway::Result<Option<T>>) -> Result<T> {
    outcome?.ok_or(Failure::Finished)
}

/// The outcome of a receive that does not wait.
#[inline(always)]
pub(crate) fn received_at_once<T>(outcome: ringway::Result<TryRecv<T>>) -> Result<T> {
    match outcome? {
        TryRecv::Message(message) => Ok(message),
        TryRecv::Empty => Err(Failure::WouldBlock),
        TryRecv::Closed => Err(Failure::Finished),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::last_error::ringway_last_error_text;

    fn last_text() -> String {
        // SAFETY: the text is a C string that lasts until this thread's next failure.
        unsafe { CStr::from_ptr(ringway_last_error_text()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_result_with_its_text() {
        assert_eq!(call(|| panic!("plain")), ringway_result::RINGWAY_PANIC);
        assert_eq!(last_text(), "a bug in Ringway: plain");
        let number = 7;
        assert_eq!(get::<usize>(|| panic!("number {number}")), 0);
        assert_eq!(last_text(), "a bug in Ringway: number 7");
    }

    #[test]
    fn a_panic_while_freeing_is_caught() {
        struct Panics;
        impl Drop for Panics {
            fn drop(&mut self) {
                panic!("in a drop");
            }
        }
        free(Some(Box::new(Panics)));
        assert_eq!(last_text(), "a bug in Ringway: in a drop");
    }
}
