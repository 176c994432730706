//! Making a region of a Python object's memory.

use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use ringway::rma::Region;

use super::view::{Owner, View};
use crate::error::invalid;

/// Ringway may drop a region's owner on a thread of its own, which must not wait for the GIL. A reference to
/// this can be dropped there: PyO3 then releases it during the next call from Python.
#[pyclass(frozen, module = "ringway._native")]
struct RegionOwner(#[expect(dead_code, reason = "it is there to be dropped")] View);

pub(crate) fn register_region(object: &Bound<'_, PyAny>) -> PyResult<Region> {
    let py = object.py();
    let view = View::new(object)?;
    // A tensor can be resized while it is exported, which frees its memory.
    if matches!(view.owner, Owner::Tensor(_)) {
        return Err(PyTypeError::new_err(
            "a region needs the buffer protocol; for a tensor, pass its `.numpy()`",
        ));
    }
    if view.len == 0 || !view.strides.is_contiguous() {
        return Err(invalid(
            py,
            "a region needs memory that is contiguous in C order, and not empty",
        ));
    }
    let first = NonNull::new(view.first).ok_or_else(|| invalid(py, "this object has no memory"))?;
    let memory = NonNull::slice_from_raw_parts(first, view.len);
    let is_writable = view.is_writable;
    let owner = Py::new(py, RegionOwner(view))?;
    // SAFETY: the view keeps the memory in place until `owner` is dropped. Python can still reach it through
    // the object, as a peer or a device can. Ringway only copies a region's bytes, so that can change what is
    // copied and nothing else.
    Ok(unsafe {
        if is_writable {
            Region::register(memory, owner)
        } else {
            Region::register_read_only(memory, owner)
        }
    })
}
