//! Showing our memory to Python, by the buffer protocol.
//!
//! Invariant: a Python object that has exported memory keeps that memory allocated until it is destroyed.
//! Counting views is not enough, since `numpy.ndarray(buffer=...)` and `torch.frombuffer` release their view at
//! once, and keep only the object.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use ringway::{Buf, SharedBuf, rma};

/// Bytes that the exporting object owns.
#[derive(Clone, Copy)]
pub(crate) struct Export {
    bytes: NonNull<[u8]>,
    is_writable: bool,
}

// SAFETY: it is only an address, which Python's threads use under Python's own rules.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    pub(crate) fn read_only(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: false }
    }

    pub(crate) fn writable(bytes: &mut [u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: true }
    }

    pub(crate) fn len(self) -> usize {
        self.bytes.len()
    }

    /// Answers `__getbuffer__`.
    ///
    /// # Safety
    /// `view` must be the pointer that Python passed, and the bytes must stay allocated while `owner` lives.
    pub(crate) unsafe fn fill(
        self,
        owner: &Bound<'_, PyAny>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        if flags & ffi::PyBUF_WRITABLE != 0 && !self.is_writable {
            return Err(PyBufferError::new_err(
                "this memory is read-only; copy it, or on a connection use recv(writable=True)",
            ));
        }
        let (start, len) = (self.bytes.as_ptr().cast(), self.bytes.len() as isize);
        let is_read_only = c_int::from(!self.is_writable);
        // SAFETY: the GIL is held, and the view takes a reference to `owner`, which keeps the bytes.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, is_read_only, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(owner.py())),
        }
    }
}

/// How many views of an object live. Only a thread with the GIL uses it.
#[derive(Default)]
pub(crate) struct Exports(AtomicUsize);

impl Exports {
    pub(crate) fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(crate) fn remove(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    /// Fails if there is a view. `action` completes "cannot ...".
    pub(crate) fn check_none(&self, action: &str) -> PyResult<()> {
        match self.0.load(Relaxed) {
            0 => Ok(()),
            count => Err(PyBufferError::new_err(format!(
                "cannot {action} while {count} array or memoryview of it lives; `del` that first, or call \
                 its `release()`"
            ))),
        }
    }
}

/// A pool buffer that is ready to be sent, and the address through which Python fills it before that.
pub(crate) struct Frozen {
    pub(crate) shared: SharedBuf,
    start: Export,
}

impl Frozen {
    pub(crate) fn new(mut buf: Buf) -> Self {
        let start = Export::writable(&mut buf);
        Self { shared: buf.freeze(), start }
    }

    pub(crate) fn export(&self, is_writable: bool) -> Export {
        let bytes = NonNull::slice_from_raw_parts(self.start.bytes.cast(), self.shared.len());
        Export { bytes, is_writable }
    }
}

/// A hold on bytes of a region, and their address.
pub(crate) struct Locked {
    pub(crate) export: Export,
    _guard: Box<dyn Send + Sync>,
}

impl From<rma::Guard> for Locked {
    fn from(mut guard: rma::Guard) -> Self {
        Self { export: Export::writable(&mut guard), _guard: Box::new(guard) }
    }
}

impl From<rma::SharedGuard> for Locked {
    fn from(guard: rma::SharedGuard) -> Self {
        Self { export: Export::read_only(&guard), _guard: Box::new(guard) }
    }
}
