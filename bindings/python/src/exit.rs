//! Ending what is still open when the process exits. Python does not promise to destroy its objects then, and a
//! peer would take a connection that was never closed for one whose process has crashed.

use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;

use crate::handle::lock;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    InOrder,
    Abort,
}

/// What has peers that must learn of its end.
pub(crate) trait End: Send + Sync {
    /// Does nothing if it has ended. It may wait, so release the GIL first.
    fn end(&self, ending: Ending);
}

/// It is locked only with the GIL held, or when the interpreter is gone. So a fork never finds it locked.
static OPEN: Mutex<Vec<Weak<dyn End>>> = Mutex::new(Vec::new());

/// Has `value` ended at the exit, if it still lives then.
pub(crate) fn register<T: End + 'static>(_: Python<'_>, value: T) -> Arc<T> {
    let value = Arc::new(value);
    let mut open = lock(&OPEN);
    if open.len() == open.capacity() {
        open.retain(|each| each.strong_count() > 0);
        let len = open.len();
        open.reserve(len);
    }
    open.push(Arc::downgrade(&value) as Weak<dyn End>);
    value
}

fn take_open() -> Vec<Arc<dyn End>> {
    let open = std::mem::take(&mut *lock(&OPEN));
    open.iter().filter_map(Weak::upgrade).collect()
}

#[pyfunction]
pub(crate) fn end_all(py: Python<'_>, abort: bool) {
    let ending = if abort { Ending::Abort } else { Ending::InOrder };
    let open = take_open();
    py.detach(move || open.into_iter().for_each(|each| each.end(ending)));
}

#[pyfunction]
pub(crate) fn prepare_exit(py: Python<'_>) {
    py.detach(ringway::prepare_exit);
}

/// The hook runs after all Python code. Ringway's own hook then waits for the delivery.
pub(crate) fn register_hook(py: Python<'_>) {
    extern "C" fn end_in_order() {
        take_open().into_iter().for_each(|each| each.end(Ending::InOrder));
    }
    crate::memory::after_finalization(py, end_in_order);
}

/// Runs `end`, which may wait, from a `Drop`.
pub(crate) fn end_on_drop(value: &impl End) {
    if Python::try_attach(|py| py.detach(|| value.end(Ending::InOrder))).is_none() {
        value.end(Ending::InOrder);
    }
}
