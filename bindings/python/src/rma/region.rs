//! A region, and the guards through which Python reaches its bytes.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Mutex;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyTuple};
use ringway::{ForkGuard, rma};

use crate::error::{OrRaise, invalid};
use crate::handle::lock;
use crate::memory::{Exports, Locked, View, register_region};
use crate::message::{CPU_DEVICE, export_tensor};
use crate::settings::Size;
use crate::wait::copy;

/// Memory for one-sided access: `size` bytes of zeros. Any number of endpoints and threads may use it.
///
/// Whatever uses some bytes holds them, and a call that meets a hold in its way raises `InUseError`. So a page is
/// never reused while a transfer or a peer may touch it.
#[pyclass(frozen, module = "ringway.rma")]
pub(crate) struct Region(pub(super) rma::Region);

impl Region {
    fn range(&self, start: Size, stop: Option<Size>) -> Range<usize> {
        start.0..stop.map_or(self.0.len(), |Size(stop)| stop)
    }

    /// Fails before memory is taken for a copy that cannot fit.
    fn check_size(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        if size <= self.0.len() {
            return Ok(());
        }
        Err(invalid(py, format_args!("the region has {} bytes, and not {size}", self.0.len())))
    }

    fn guard(&self, locked: impl Into<Locked>) -> Guard {
        Guard {
            locked: Mutex::new(Some(locked.into())),
            views: Exports::default(),
            _region: self.0.clone(),
            fork_guard: ForkGuard::new(),
        }
    }
}

#[pymethods]
impl Region {
    #[new]
    fn new(py: Python<'_>, size: Size) -> PyResult<Self> {
        py.detach(|| rma::Region::new(size.0)).map(Self).or_raise(py)
    }

    /// Makes a region of the memory of a contiguous array or buffer, with no copy. It is read-only if that is.
    ///
    /// Holds cannot stop access through the object itself, so leave its bytes alone while they are granted or
    /// in a transfer. On shared memory a peer's transfers then take two copies in place of one.
    #[staticmethod]
    fn register(memory: &Bound<'_, PyAny>) -> PyResult<Self> {
        register_region(memory).map(Self)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<Region of {} bytes>", self.0.len())
    }

    /// Borrows the bytes from `start` to `stop` to read and write, with no copy. Nothing else may hold them.
    #[pyo3(signature = (start=Size(0), stop=None))]
    fn lock(&self, py: Python<'_>, start: Size, stop: Option<Size>) -> PyResult<Guard> {
        Ok(self.guard(self.0.lock(self.range(start, stop)).or_raise(py)?))
    }

    /// Borrows the bytes from `start` to `stop` to read, beside any others that only read them.
    #[pyo3(signature = (start=Size(0), stop=None))]
    fn lock_shared(&self, py: Python<'_>, start: Size, stop: Option<Size>) -> PyResult<Guard> {
        Ok(self.guard(self.0.lock_shared(self.range(start, stop)).or_raise(py)?))
    }

    /// A copy of `size` bytes at `offset`, even if they are granted.
    fn read_at<'py>(
        &self,
        py: Python<'py>,
        offset: Size,
        size: Size,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.check_size(py, size.0)?;
        PyBytes::new_with(py, size.0, |to| {
            copy(py, size.0, || self.0.read_at(offset.0, to)).or_raise(py)
        })
    }

    /// Copies `data` to the bytes at `offset`, even if they are granted.
    fn write_at(&self, py: Python<'_>, offset: Size, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let view = View::new(data)?;
        let region = self.0.as_ptr().addr()..self.0.as_ptr().addr() + self.0.len();
        // `data` may be a view of this same region.
        let is_apart = |bytes: &&[u8]| {
            let start = bytes.as_ptr().addr();
            start >= region.end || start + bytes.len() <= region.start
        };
        self.check_size(py, view.len())?;
        copy(py, view.len(), || match view.as_slice().filter(is_apart) {
            Some(bytes) => Ok(self.0.write_at(offset.0, bytes)),
            None => view.to_vec().map(|bytes| self.0.write_at(offset.0, &bytes)),
        })?
        .or_raise(py)
    }
}

/// A hold on bytes of a region, with the buffer protocol and DLPack. It ends with its `with` block, at `release`,
/// or when it and its views are gone.
#[pyclass(frozen, sequence, module = "ringway.rma")]
pub(crate) struct Guard {
    /// It is locked only with the GIL held.
    locked: Mutex<Option<Locked>>,
    views: Exports,
    /// It stays after the release; `memory/export.rs` says why.
    _region: rma::Region,
    fork_guard: ForkGuard,
}

#[pymethods]
impl Guard {
    #[allow(unsafe_code)]
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let guard = this.get();
        guard.fork_guard.check().or_raise(this.py())?;
        let export = lock(&guard.locked).as_ref().map(|locked| locked.export);
        let export =
            export.ok_or_else(|| PyBufferError::new_err("this guard has been released"))?;
        // SAFETY: `view` is Python's, and the object keeps the region.
        unsafe { export.fill(this.as_any(), view, flags) }?;
        guard.views.add();
        Ok(())
    }

    #[allow(unsafe_code)]
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {
        self.views.remove();
    }

    fn __len__(&self) -> usize {
        lock(&self.locked).as_ref().map_or(0, |locked| locked.export.len())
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

    /// Ends the hold. It raises `BufferError` while a view lives.
    fn release(&self) -> PyResult<()> {
        self.views.check_none("release this guard")?;
        let locked = lock(&self.locked).take();
        drop(locked);
        Ok(())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let has_failed = exception.get_item(0).is_ok_and(|kind| !kind.is_none());
        // A traceback may keep a view, and its exception matters more.
        self.release().or_else(|error| if has_failed { Ok(()) } else { Err(error) })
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
