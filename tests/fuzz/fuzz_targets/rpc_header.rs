//! Any bytes are refused, or start with an RPC header that encodes to exactly those bytes.
#![no_main]

#[allow(dead_code)]
#[path = "../../rpc/src/wire.rs"]
mod wire;

use wire::{HEADER_LEN, Header};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(header) = Header::parse(bytes) else { return };
    assert_eq!(header.encode(), bytes[..HEADER_LEN]);
    if let Some(timeout) = header.timeout() {
        let mut again = Header { detail: 0, ..header };
        again.set_timeout(timeout);
        assert_eq!(again, header);
    }
});
