//! Bytes and strings that are lent to C.

use std::ffi::{CString, c_void};
use std::fmt::Display;

use crate::arguments;
use crate::boundary::Result;

/// Borrowed bytes. This struct never grows. In those that Ringway gives, `data` is never NULL.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ringway_bytes {
    /// The first byte.
    pub data: *const c_void,
    /// The number of bytes.
    pub len: usize,
}

impl ringway_bytes {
    /// # Safety
    /// As for [`arguments::bytes`].
    pub(crate) unsafe fn as_slice<'a>(self, name: &str) -> Result<&'a [u8]> {
        // SAFETY: the caller promises what `bytes` asks for.
        unsafe { arguments::bytes(self.data, self.len, name) }
    }
}

impl Default for ringway_bytes {
    /// No bytes, at an address that `memcpy` accepts.
    #[inline(always)]
    fn default() -> Self {
        Self { data: c"".as_ptr().cast(), len: 0 }
    }
}

impl From<&[u8]> for ringway_bytes {
    #[inline(always)]
    fn from(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast(), len: bytes.len() }
    }
}

/// `text` as a C string, with any zero byte escaped.
pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}
