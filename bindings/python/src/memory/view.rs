//! Borrowing the memory of a Python object.
//!
//! While the GIL is released, another thread can change the bytes, as it can during `socket.send`. They are
//! only ever copied, so that changes what is sent and nothing else.

use std::ffi::{CStr, c_int};

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use super::dlpack;
use super::strided::Strides;

/// The bytes of an object that has the buffer protocol or DLPack. They stay where they are while this lives.
pub(crate) struct View {
    pub(super) first: *mut u8,
    pub(super) len: usize,
    pub(super) strides: Strides,
    pub(super) is_writable: bool,
    /// What keeps the bytes.
    pub(super) owner: Owner,
}

// SAFETY: the bytes may be read from any thread, and the owner takes the GIL to release them.
unsafe impl Send for View {}
// SAFETY: no method changes it.
unsafe impl Sync for View {}

#[expect(dead_code, reason = "it is there to be dropped")]
pub(super) enum Owner {
    Buffer(RawBuffer),
    /// A capsule, whose destructor releases the tensor.
    Tensor(Py<PyAny>),
}

/// It is boxed, since an exporter may point into it.
pub(super) struct RawBuffer(Box<ffi::Py_buffer>);

impl RawBuffer {
    fn get(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: the GIL is held, and both pointers are valid.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *raw, flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        Ok(Self(raw))
    }

    /// Whether an item has a pointer to a Python object. The names of fields stand between colons.
    fn has_objects(&self) -> bool {
        // SAFETY: a format is a C string, which lives as long as the buffer.
        let format = (!self.0.format.is_null()).then(|| unsafe { CStr::from_ptr(self.0.format) });
        format.is_some_and(|format| {
            format
                .to_bytes()
                .split(|&byte| byte == b':')
                .step_by(2)
                .any(|types| types.contains(&b'O'))
        })
    }

    fn strides(&self) -> Strides {
        let raw = &self.0;
        // ctypes gives no strides, and is contiguous.
        if raw.len == 0 || raw.shape.is_null() || raw.strides.is_null() {
            return Strides::new(raw.len as usize, [].into_iter());
        }
        let dimension = |index| {
            // SAFETY: both arrays have `ndim` numbers.
            unsafe { (*raw.shape.add(index) as usize, *raw.strides.add(index)) }
        };
        Strides::new(raw.itemsize as usize, (0..raw.ndim as usize).map(dimension))
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled by `PyObject_GetBuffer`, and the GIL is held. With no interpreter
        // left there is nothing to release.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

impl View {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the GIL is held, and the object lives.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            return Self::from_buffer(object);
        }
        if object.hasattr(intern!(object.py(), "__dlpack__"))? {
            return dlpack::import(object);
        }
        let remedy = if object.is_instance_of::<PyString>() {
            "encode it first"
        } else {
            "to send any object, use send_pickle"
        };
        let name = object.get_type().name()?;
        Err(PyTypeError::new_err(format!(
            "bytes or an array is required, and not {name}; {remedy}"
        )))
    }

    fn from_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (buffer, has_objects) = match RawBuffer::get(object, ffi::PyBUF_RECORDS_RO) {
            Ok(buffer) => {
                let has_objects = buffer.has_objects();
                (buffer, has_objects)
            }
            // NumPy has no format for some types, such as datetime64.
            Err(error) => {
                let Some(dtype) = object.getattr_opt("dtype")? else { return Err(error) };
                let has_objects = dtype.getattr("hasobject")?.is_truthy()?;
                (RawBuffer::get(object, ffi::PyBUF_STRIDED_RO)?, has_objects)
            }
        };
        if has_objects {
            return Err(PyTypeError::new_err(
                "this array holds pointers, which mean nothing to a peer; use send_pickle",
            ));
        }
        Ok(Self {
            first: buffer.0.buf.cast(),
            len: buffer.0.len as usize,
            strides: buffer.strides(),
            is_writable: buffer.0.readonly == 0,
            owner: Owner::Buffer(buffer),
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The bytes, if they are consecutive in C order.
    pub(crate) fn as_slice(&self) -> Option<&[u8]> {
        if self.len == 0 {
            return Some(&[]);
        }
        // SAFETY: the owner keeps `len` bytes at `first`.
        self.strides
            .is_contiguous()
            .then(|| unsafe { std::slice::from_raw_parts(self.first, self.len) })
    }

    /// Copies the bytes in C order. It panics unless `to` has their length.
    pub(crate) fn copy_to(&self, to: &mut [u8]) {
        assert_eq!(to.len(), self.len);
        if self.len > 0 {
            // SAFETY: the owner keeps the array that `first` and `strides` describe.
            unsafe { self.strides.copy(self.first, to) };
        }
    }

    /// It can fail, since a broadcast array may be larger than memory.
    pub(crate) fn to_vec(&self) -> PyResult<Vec<u8>> {
        let mut bytes =
            bytemuck::try_zeroed_vec(self.len).map_err(|()| PyMemoryError::new_err(()))?;
        self.copy_to(&mut bytes);
        Ok(bytes)
    }
}
