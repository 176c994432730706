//! A pool buffer, as a Python object that is filled through views and then sent with no copy.

use std::ffi::c_int;
use std::sync::Mutex;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};
use ringway::{Buf, ForkGuard, SharedBuf};

use crate::error::{OrRaise, invalid};
use crate::handle::lock;
use crate::memory::{Exports, Frozen};
use crate::message::{CPU_DEVICE, export_tensor};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Writable,
    ReadOnly,
    /// A send has it, and gives it back if it fails.
    Claimed,
    Sent,
}

struct Inner {
    /// It stays after a send; `memory/export.rs` says why.
    memory: Frozen,
    state: State,
}

/// A buffer of a pool, from `alloc`. It holds zeros, or whatever it held before.
///
/// Fill it through a view, such as `numpy.frombuffer(buf)` or `memoryview(buf)`, or by assigning to a slice.
/// Sending it copies nothing and consumes it, and raises `BufferError` while a view lives. The pool reuses the
/// memory when the peer is done with it and this object is gone.
#[pyclass(frozen, sequence, module = "ringway")]
pub(crate) struct Buffer {
    /// It is locked only with the GIL held, and no Python code runs meanwhile.
    inner: Mutex<Inner>,
    views: Exports,
    fork_guard: ForkGuard,
}

impl From<Buf> for Buffer {
    fn from(buf: Buf) -> Self {
        let inner = Inner { memory: Frozen::new(buf), state: State::Writable };
        Self { inner: Mutex::new(inner), views: Exports::default(), fork_guard: ForkGuard::new() }
    }
}

impl Buffer {
    /// Fails unless it is writable or read-only, and returns which.
    fn is_writable(&self, py: Python<'_>) -> PyResult<bool> {
        // In a forked child the memory may be shared with the parent, or not be mapped.
        self.fork_guard.check().or_raise(py)?;
        match lock(&self.inner).state {
            State::Writable => Ok(true),
            State::ReadOnly => Ok(false),
            State::Claimed => Err(PyBufferError::new_err("this buffer is being sent")),
            State::Sent => Err(PyBufferError::new_err(
                "this buffer has been sent; allocate another, or `freeze()` it before the first send",
            )),
        }
    }

    /// Takes it for a send.
    pub(crate) fn claim(&self, py: Python<'_>) -> PyResult<Claim<'_>> {
        if self.is_writable(py)? {
            self.views.check_none("send this buffer")?;
            lock(&self.inner).state = State::Claimed;
        }
        Ok(Claim { buffer: self, shared: lock(&self.inner).memory.shared.clone() })
    }
}

/// A send's right to a buffer. Dropping it gives the buffer back. It must be dropped with the GIL held.
pub(crate) struct Claim<'a> {
    buffer: &'a Buffer,
    pub(crate) shared: SharedBuf,
}

impl Claim<'_> {
    pub(crate) fn mark_sent(self) {
        self.release(State::Sent);
    }

    fn release(&self, next: State) {
        let state = &mut lock(&self.buffer.inner).state;
        if *state == State::Claimed {
            *state = next;
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.release(State::Writable);
    }
}

#[pymethods]
impl Buffer {
    #[allow(unsafe_code)]
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let buffer = this.get();
        let is_writable = buffer.is_writable(this.py())?;
        let export = lock(&buffer.inner).memory.export(is_writable);
        // SAFETY: `view` is Python's, and the object keeps the pool buffer in every state.
        unsafe { export.fill(this.as_any(), view, flags) }?;
        buffer.views.add();
        Ok(())
    }

    #[allow(unsafe_code)]
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {
        self.views.remove();
    }

    fn __len__(&self) -> usize {
        lock(&self.inner).memory.shared.len()
    }

    /// An index gives a number, and a slice a `memoryview`.
    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        PyMemoryView::from(this.as_any())?.get_item(key)
    }

    fn __setitem__(
        this: &Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        PyMemoryView::from(this.as_any())?.set_item(key, value)
    }

    fn __repr__(&self) -> String {
        let state = match lock(&self.inner).state {
            State::Writable => "writable",
            State::ReadOnly => "frozen",
            State::Claimed | State::Sent => "sent",
        };
        format!("<Buffer of {} bytes, {state}>", self.__len__())
    }

    /// Shortens it to `size` bytes, for a message whose length was not known beforehand.
    fn truncate(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        self.is_writable(py)?;
        let len = self.__len__();
        if size > len {
            return Err(invalid(py, format_args!("a buffer of {len} bytes cannot grow to {size}")));
        }
        let shared = &mut lock(&self.inner).memory.shared;
        *shared = shared.slice(..size);
        Ok(())
    }

    /// Makes it read-only, and returns it. It can then be sent any number of times, on all the connections that
    /// share its pool.
    fn freeze(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let buffer = this.get();
        if buffer.is_writable(this.py())? {
            buffer.views.check_none("freeze this buffer")?;
            lock(&buffer.inner).state = State::ReadOnly;
        }
        Ok(this)
    }

    /// Exports the bytes as a tensor of `uint8`, which needs NumPy.
    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        export_tensor(this.as_any(), options)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        CPU_DEVICE
    }
}
