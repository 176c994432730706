//! Borrowing a tensor by DLPack. The layouts are those of its header, version 1.

use std::ffi::c_void;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use super::strided::Strides;
use super::view::{Owner, View};

/// `kDLCPU`, and the pinned host memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const FLAG_READ_ONLY: u64 = 1;

/// `DLTensor`, which is also the start of an unversioned `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In items. It is null for a tensor that is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct VersionedTensor {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The capsule is kept, and not renamed, so its own destructor releases the tensor.
pub(super) fn import(object: &Bound<'_, PyAny>) -> PyResult<View> {
    let py = object.py();
    let versioned = [("max_version", (1, 0))].into_py_dict(py)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&versioned)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            object.call_method0("__dlpack__")?
        }
        exported => exported?,
    };
    let capsule = capsule.cast_into::<PyCapsule>()?;
    let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: in every version, a capsule of this name points to the major version first.
            if unsafe { pointer.cast::<u32>().read() } != 1 {
                return Err(PyBufferError::new_err("this tensor is not of DLPack's version 1"));
            }
            // SAFETY: it is of version 1, and lives as long as the capsule.
            let managed = unsafe { pointer.cast::<VersionedTensor>().as_ref() };
            (&managed.tensor, managed.flags)
        }
        // SAFETY: a capsule of this name points to a tensor, which lives as long as the capsule.
        Err(_) => (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref() }, 0),
    };
    let (len, strides) = layout(tensor)?;
    Ok(View {
        first: tensor.data.wrapping_add(tensor.byte_offset as usize),
        len,
        strides,
        is_writable: flags & FLAG_READ_ONLY == 0,
        owner: Owner::Tensor(capsule.into_any().unbind()),
    })
}

/// The length in bytes, and the strides.
fn layout(tensor: &Tensor) -> PyResult<(usize, Strides)> {
    if !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(PyBufferError::new_err(
            "this tensor is in a device's memory; copy it to the CPU first",
        ));
    }
    let item_bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if item_bits % 8 != 0 {
        return Err(PyBufferError::new_err(
            "this tensor's items are not whole bytes; view it as uint8",
        ));
    }
    let item_size = item_bits / 8;
    let indices = 0..usize::try_from(tensor.ndim).unwrap_or(0);
    // SAFETY: `shape` has `ndim` numbers.
    let extent = |index| unsafe { *tensor.shape.add(index) } as usize;
    let len = indices.clone().map(extent).fold(item_size, usize::saturating_mul);
    if len > isize::MAX as usize {
        return Err(PyBufferError::new_err("this tensor is larger than memory"));
    }
    if len == 0 || tensor.strides.is_null() {
        return Ok((len, Strides::new(len, [].into_iter())));
    }
    // SAFETY: `strides` is not null, and so has `ndim` numbers.
    let stride = |index| unsafe { *tensor.strides.add(index) } as isize * item_size as isize;
    Ok((len, Strides::new(item_size, indices.map(|index| (extent(index), stride(index))))))
}
