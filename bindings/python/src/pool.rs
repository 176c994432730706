//! A pool, as a Python object.

use std::time::Duration;

use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::invalid;
use crate::records;
use crate::settings::Size;
use crate::wait::{Seconds, Timeout, is_zero, wait_to_copy};

const DEFAULT_IDLE_TIMEOUT: Timeout = Some(Seconds(Duration::from_secs(10)));

/// The memory of large messages. Each connection has its own, unless `pool=` gives several one to share.
/// Their peers must then trust each other, since each can read all of it.
///
/// `limit` is the most bytes that it takes from the system, 4 GiB by default. Memory that is not used for
/// `idle_timeout` seconds is given back, or never if that is `None`. `huge_pages` lets it take reserved ones.
#[pyclass(frozen, eq, module = "ringway")]
#[derive(PartialEq)]
pub(crate) struct Pool(pub(crate) ringway::Pool);

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (limit=None, *, idle_timeout=DEFAULT_IDLE_TIMEOUT, huge_pages=false))]
    fn new(
        py: Python<'_>,
        limit: Option<Size>,
        idle_timeout: Timeout,
        huge_pages: bool,
    ) -> PyResult<Self> {
        if is_zero(idle_timeout) {
            return Err(invalid(py, "idle_timeout must not be zero"));
        }
        let pool =
            limit.map_or_else(ringway::Pool::new, |Size(limit)| ringway::Pool::with_limit(limit));
        pool.set_idle_timeout(idle_timeout.map(|Seconds(time)| time));
        pool.set_huge_pages(huge_pages);
        Ok(Self(pool))
    }

    /// Allocates a buffer of `size` bytes. At the limit it waits while buffers are in flight, and otherwise
    /// raises `PoolExhaustedError`.
    #[pyo3(signature = (size, timeout=None))]
    pub(crate) fn alloc(&self, py: Python<'_>, size: Size, timeout: Timeout) -> PyResult<Buffer> {
        // Growing the pool takes about as long as a copy.
        wait_to_copy(py, size.0, timeout, |time| self.0.alloc_timeout(size.0, time))
            .map(Buffer::from)
    }

    /// The most bytes that it takes from the system.
    #[getter]
    fn limit(&self) -> usize {
        self.0.limit()
    }

    /// Its counters.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::pool_stats(py, &self.0.stats())
    }

    /// Gives the memory that is not in use back to the system.
    fn trim(&self, py: Python<'_>) {
        py.detach(|| self.0.trim());
    }
}
