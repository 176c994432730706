//! Any text is refused, or is an address that survives a round trip, both through its text and
//! through its host and port.
#![no_main]

use ringway::{Address, Backend, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for scheme in ["", "shm://", "tcp://", "rdma://", "tls://", "auto://"] {
        check(&format!("{scheme}{text}"));
    }
});

fn check(text: &str) {
    let address = match text.parse::<Address>() {
        Ok(address) => address,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(!error.to_string().contains(char::is_control));
            return;
        }
    };
    assert_eq!(address.as_str().parse::<Address>().unwrap(), address);
    assert!(!address.as_str().contains(char::is_control));
    let (Some(host), Some(port)) = (address.host(), address.port()) else {
        assert_eq!(address.backend(), Backend::Shm);
        return;
    };
    let host_part = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let rebuilt: Address = format!("{}://{host_part}:{port}", address.backend()).parse().unwrap();
    assert_eq!((rebuilt.host(), rebuilt.port()), (Some(host), Some(port)));
}
