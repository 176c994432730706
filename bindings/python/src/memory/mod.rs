//! All of this crate's unsafe code.

mod dlpack;
mod export;
mod region;
mod strided;
mod view;

pub(crate) use export::{Export, Exports, Frozen, Locked};
use pyo3::prelude::*;
pub(crate) use region::register_region;
pub(crate) use view::View;

/// Has `hook` called once the interpreter has shut down.
pub(crate) fn after_finalization(_: Python<'_>, hook: extern "C" fn()) {
    // SAFETY: the GIL is held, and an extension module is never unloaded. It fails only after 32 other hooks,
    // and then connections that are left open end as in a crash.
    unsafe { pyo3::ffi::Py_AtExit(Some(hook)) };
}
