//! Which bytes of a region a grant or a transfer means.

use std::ops::Range;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PySlice};
use ringway::rma;

use crate::error::invalid;
use crate::settings::{Size, number};

/// Bytes of a region, in the order in which they are transferred. `len` gives how many.
///
/// Wherever a layout is taken, one `range`, `slice` or `(start, stop)` will do as well.
#[pyclass(frozen, module = "ringway.rma")]
pub(crate) struct Layout(pub(super) rma::Layout);

/// A `range`, a `slice` or a pair. A slice may leave out its start.
fn byte_range(object: &Bound<'_, PyAny>) -> PyResult<Range<usize>> {
    let py = object.py();
    let (start, stop) = if object.is_instance_of::<PyRange>() || object.is_instance_of::<PySlice>()
    {
        if object.getattr("step")?.extract::<Option<isize>>()?.is_some_and(|step| step != 1) {
            return Err(invalid(
                py,
                "a range of bytes has no step; use Layout.pages or Layout.ranges",
            ));
        }
        let start: Option<Size> = object.getattr("start")?.extract()?;
        (start.map_or(0, |Size(start)| start), number(&object.getattr("stop")?)?)
    } else if object.len().is_ok_and(|len| len == 2) {
        (number(&object.get_item(0)?)?, number(&object.get_item(1)?)?)
    } else {
        return Err(PyTypeError::new_err(
            "a Layout, a range, a slice or (start, stop) is required",
        ));
    };
    if start > stop {
        return Err(invalid(
            py,
            format_args!("the range from {start} to {stop} ends before it starts"),
        ));
    }
    Ok(start..stop)
}

/// What a call was given as a layout.
pub(super) struct AnyLayout(pub(super) rma::Layout);

impl FromPyObject<'_, '_> for AnyLayout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.cast::<Layout>() {
            Ok(layout) => Ok(Self(layout.get().0.clone())),
            Err(_) => Ok(Self(byte_range(&object)?.into())),
        }
    }
}

#[pymethods]
impl Layout {
    /// The pages with these `indices`, where page 0 starts the region and each has `page_size` bytes.
    #[staticmethod]
    fn pages(page_size: Size, indices: &Bound<'_, PyAny>) -> PyResult<Self> {
        let indices: Vec<usize> =
            indices.try_iter()?.map(|each| number(&each?)).collect::<PyResult<_>>()?;
        Ok(Self(rma::Layout::pages(page_size.0, &indices)))
    }

    /// These ranges of bytes, each a `range`, a `slice` or `(start, stop)`.
    #[staticmethod]
    fn ranges(ranges: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ranges: Vec<_> =
            ranges.try_iter()?.map(|each| byte_range(&each?)).collect::<PyResult<_>>()?;
        Ok(Self(rma::Layout::ranges(ranges)))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    /// Its ranges of bytes, each as `(start, stop)`.
    fn tolist(&self) -> Vec<(usize, usize)> {
        self.0.iter().map(|range| (range.start, range.end)).collect()
    }

    fn __repr__(&self) -> String {
        format!("<Layout of {} bytes in {} ranges>", self.0.len(), self.0.iter().len())
    }
}
