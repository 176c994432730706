//! Reads fixed layouts out of bytes.
//!
//! A layout is a `#[repr(C)]` struct that derives `Pod`, so the compiler refuses any padding: every
//! spare byte is a named field. Its integers are native, which is the wire's byte order, since Ringway
//! builds only for little-endian targets.

use bytemuck::Pod;

const _: () = assert!(cfg!(target_endian = "little"));

/// Copies a `T` from the start of `bytes`, and returns it with the bytes that follow. `None` if `bytes`
/// is too short. No alignment is needed.
pub(crate) fn split_header<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (header, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(header), rest))
}
