//! Entry points for the fuzz targets in tests/fuzz. Only `cargo fuzz` compiles this module.

use crate::wire::{HEADER_LEN, Header};

/// Panics unless `bytes` are refused, or start with a header that encodes to exactly those bytes.
pub fn check_header(bytes: &[u8]) {
    let Ok(header) = Header::parse(bytes) else { return };
    assert_eq!(header.encode(), bytes[..HEADER_LEN]);
    if let Some(timeout) = header.timeout() {
        let mut rebuilt = Header { detail: 0, ..header };
        rebuilt.set_timeout(timeout);
        assert_eq!(rebuilt, header);
    }
}
