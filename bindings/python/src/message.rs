//! A received message, as a Python object with the buffer protocol.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PySlice};
use pyo3::{IntoPyObjectExt, ffi};
use ringway::{ForkGuard, MessageRef};

use crate::error::OrRaise;
use crate::memory::{Export, View};

/// Up to this length, copying a message to the heap is quicker than making it an owned one.
const SHORT_LEN: usize = 1 << 10;

/// What owns the bytes. Each is boxed, since a larger enum stalls the processor whenever PyO3 moves it.
enum Storage {
    /// A copy of a short message that has no header.
    Short(Box<[u8]>),
    Received(Box<ringway::Message>),
    /// A sample, or a part of a call or a reply.
    Layered(Box<dyn AsRef<[u8]> + Send + Sync>),
    Writable(Box<Writable>),
}

struct Writable {
    export: Export,
    header: Vec<u8>,
    _owner: Box<dyn Send + Sync>,
}

/// One of the byte strings of `owner`.
struct Part<T> {
    owner: Arc<T>,
    select: fn(&T) -> &[u8],
}

impl<T> AsRef<[u8]> for Part<T> {
    fn as_ref(&self) -> &[u8] {
        (self.select)(&self.owner)
    }
}

/// Received bytes, with the buffer protocol and DLPack. They are read-only, unless `writable=True` was given.
///
/// A large message lies in the memory that it arrived in, which is reused only when the message and all its
/// views are gone. It compares equal to the same bytes. Unlike `bytes` it is true even if it is empty, so
/// `while message := conn.recv()` ends only at the end.
#[pyclass(frozen, subclass, sequence, module = "ringway")]
pub(crate) struct Message {
    storage: Storage,
    fork_guard: ForkGuard,
}

impl From<MessageRef<'_>> for Message {
    #[inline(always)]
    fn from(message: MessageRef<'_>) -> Self {
        if message.len() > SHORT_LEN || !message.header().is_empty() {
            return Self::new(Storage::Received(Box::new(message.into_owned())));
        }
        Self::new(Storage::Short(message[..].into()))
    }
}

impl Message {
    #[inline(always)]
    fn new(storage: Storage) -> Self {
        Self { storage, fork_guard: ForkGuard::new() }
    }

    /// Comes before Python is given any of its bytes. In a forked child they may be in memory that the parent
    /// reuses. A short copy is refused too, so that a program does not work for some lengths alone.
    #[inline(always)]
    pub(crate) fn check_not_forked(&self, py: Python<'_>) -> PyResult<()> {
        self.fork_guard.check().or_raise(py)
    }

    pub(crate) fn part_of<T: Send + Sync + 'static>(
        owner: &Arc<T>,
        select: fn(&T) -> &[u8],
    ) -> Self {
        Self::new(Storage::Layered(Box::new(Part { owner: owner.clone(), select })))
    }

    /// Keeps a message that has landed in our own pool, and copies any other.
    pub(crate) fn into_writable(self) -> Self {
        let header = self.header().to_vec();
        let landed = match self.storage {
            Storage::Received(message) => message
                .into_buf()
                .map_err(|message| Self::new(Storage::Received(Box::new(message)))),
            other => Err(Self::new(other)),
        };
        let (export, owner): (_, Box<dyn Send + Sync>) = match landed {
            Ok(mut buf) => (Export::writable(&mut buf), Box::new(buf)),
            Err(message) => {
                let Some(original) = message.read_only_bytes() else { return message };
                let mut words = vec![0u128; original.len().div_ceil(size_of::<u128>())];
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..original.len()];
                bytes.copy_from_slice(original);
                (Export::writable(bytes), Box::new(words))
            }
        };
        Self::new(Storage::Writable(Box::new(Writable { export, header, _owner: owner })))
    }

    #[inline]
    fn export(&self) -> Export {
        match &self.storage {
            Storage::Writable(writable) => writable.export,
            _ => Export::read_only(self.read_only_bytes().unwrap_or_default()),
        }
    }

    /// The bytes, if nothing can change them.
    #[inline]
    pub(crate) fn read_only_bytes(&self) -> Option<&[u8]> {
        match &self.storage {
            Storage::Short(bytes) => Some(bytes),
            Storage::Received(message) => Some(message),
            Storage::Layered(owner) => Some((**owner).as_ref()),
            Storage::Writable(_) => None,
        }
    }
}

#[pymethods]
impl Message {
    #[allow(unsafe_code)]
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        this.get().check_not_forked(this.py())?;
        // SAFETY: `view` is Python's, and the storage is frozen inside the object.
        unsafe { this.get().export().fill(this.as_any(), view, flags) }
    }

    pub(crate) fn __len__(&self) -> usize {
        self.export().len()
    }

    fn __bool__(&self) -> bool {
        true
    }

    fn __bytes__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::tobytes(this)
    }

    /// An index gives a number, and a slice a `memoryview`.
    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        PyMemoryView::from(this.as_any())?.get_item(key)
    }

    fn __eq__(this: &Bound<'_, Self>, other: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let mine = View::new(this.as_any())?;
        match View::new(other) {
            Ok(theirs) if theirs.as_slice().is_some() => {
                (mine.as_slice() == theirs.as_slice()).into_py_any(this.py())
            }
            _ => Ok(this.py().NotImplemented()),
        }
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        const SHOWN: usize = 32;
        let (name, len) = (this.get_type().name()?, this.get().__len__());
        if this.get().fork_guard.check().is_err() {
            return Ok(format!("<{name} of {len} bytes, of the parent process>"));
        }
        let start = Self::__getitem__(this, &PySlice::new(this.py(), 0, SHOWN as isize, 1))?;
        let start = start.call_method0("tobytes")?.repr()?;
        let rest = if len > SHOWN { "..." } else { "" };
        Ok(format!("<{name} of {len} bytes: {start}{rest}>"))
    }

    /// A copy of the bytes.
    fn tobytes<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.get().check_not_forked(this.py())?;
        match this.get().read_only_bytes() {
            Some(bytes) => Ok(PyBytes::new(this.py(), bytes).into_any()),
            None => PyMemoryView::from(this.as_any())?.call_method0("tobytes"),
        }
    }

    /// The bytes as text, as `bytes.decode` gives them.
    #[pyo3(signature = (encoding="utf-8", errors="strict"))]
    fn decode<'py>(
        this: &Bound<'py, Self>,
        encoding: &str,
        errors: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::tobytes(this)?.call_method1("decode", (encoding, errors))
    }

    /// The header that a peer in Rust or C has sent beside a shared payload. Else it is empty.
    #[getter]
    fn header(&self) -> &[u8] {
        match &self.storage {
            Storage::Received(message) => message.header(),
            Storage::Short(_) | Storage::Layered(_) => &[],
            Storage::Writable(writable) => &writable.header,
        }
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

/// DLPack's type and number for the CPU.
pub(crate) const CPU_DEVICE: (i32, i32) = (1, 0);

/// NumPy makes the capsule. It marks read-only memory as such, and refuses it to a consumer that is too old to
/// know that mark.
pub(crate) fn export_tensor<'py>(
    object: &Bound<'py, PyAny>,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let array = object.py().import("numpy")?.call_method1("frombuffer", (object, "uint8"))?;
    array.call_method("__dlpack__", (), options)
}
