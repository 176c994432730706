//! What a send was given: bytes, several parts of one message, or a pool buffer.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};
use ringway::{Pool, SharedBuf};

use crate::buffer::{Buffer, Claim};
use crate::error::OrRaise;
use crate::memory::View;
use crate::message::Message;
use crate::wait;

/// Bytes that a send has to copy.
pub(crate) enum Bytes<'a> {
    Borrowed(&'a [u8]),
    Parts(Vec<View>),
}

impl<'a> Bytes<'a> {
    #[inline(always)]
    pub(crate) fn new(data: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        match data.cast_exact::<PyBytes>() {
            Ok(bytes) => Ok(Self::Borrowed(bytes.as_bytes())),
            Err(_) => Self::of_other_type(data),
        }
    }

    fn of_other_type(data: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(message) = data.cast::<Message>()
            && let Some(bytes) = message.get().read_only_bytes()
        {
            message.get().check_not_forked(data.py())?;
            return Ok(Self::Borrowed(bytes));
        }
        if data.is_instance_of::<PyList>() || data.is_instance_of::<PyTuple>() {
            let parts = data.try_iter()?.map(|part| View::new(&part?));
            return parts.collect::<PyResult<_>>().map(Self::Parts);
        }
        Ok(Self::Parts(vec![View::new(data)?]))
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Borrowed(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(View::len).fold(0, usize::saturating_add),
        }
    }

    /// All the bytes, if they are consecutive.
    #[inline(always)]
    pub(crate) fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Borrowed(bytes) => Some(bytes),
            Self::Parts(parts) if parts.len() == 1 => parts[0].as_slice(),
            Self::Parts(_) => None,
        }
    }

    /// The bytes of each part, if each one's are consecutive.
    pub(crate) fn as_slices(&self) -> Option<Vec<std::io::IoSlice<'_>>> {
        match self {
            Self::Borrowed(bytes) => Some(vec![std::io::IoSlice::new(bytes)]),
            Self::Parts(parts) => {
                parts.iter().map(|part| part.as_slice().map(std::io::IoSlice::new)).collect()
            }
        }
    }

    /// It panics unless `to` has their length.
    pub(crate) fn copy_to(&self, mut to: &mut [u8]) {
        match self {
            Self::Borrowed(bytes) => to.copy_from_slice(bytes),
            Self::Parts(parts) => {
                for part in parts {
                    part.copy_to(to.split_off_mut(..part.len()).expect("it has their length"));
                }
            }
        }
    }
}

pub(crate) enum Outgoing<'a> {
    Copied(Bytes<'a>),
    Pooled(Claim<'a>),
}

impl<'a> Outgoing<'a> {
    #[inline(always)]
    pub(crate) fn new(data: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        match data.cast_exact::<Buffer>() {
            Ok(buffer) => buffer.get().claim(data.py()).map(Self::Pooled),
            Err(_) => Bytes::new(data).map(Self::Copied),
        }
    }

    /// The pool buffer, or a copy of the bytes in one of `pool`. It never waits for the pool.
    pub(crate) fn to_shared(&self, py: Python<'_>, pool: &Pool) -> PyResult<SharedBuf> {
        match self {
            Self::Pooled(claim) => Ok(claim.shared.clone()),
            Self::Copied(bytes) => wait::copy(py, bytes.len(), || {
                let mut buf = pool.try_alloc(bytes.len())?;
                bytes.copy_to(&mut buf);
                Ok::<_, ringway::Error>(buf.freeze())
            })
            .or_raise(py),
        }
    }

    /// Consumes a pool buffer.
    #[inline(always)]
    pub(crate) fn mark_sent(self) {
        if let Self::Pooled(claim) = self {
            claim.mark_sent();
        }
    }
}

/// A short byte string that is given as bytes or as text, such as a secret or a reason.
#[derive(Default)]
pub(crate) struct ByteString(pub(crate) Vec<u8>);

impl FromPyObject<'_, '_> for ByteString {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<&str>() {
            Ok(text) => Ok(Self(text.into())),
            Err(_) => Ok(Self(View::new(&object)?.to_vec()?)),
        }
    }
}
