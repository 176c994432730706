//! Any text is refused, or is an address whose text parses to itself and whose parts make it up again.
#![no_main]

use ringway::{Address, Backend, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for scheme in ["", "shm://", "tcp://", "rdma://"] {
        check(&format!("{scheme}{text}"));
    }
});

fn check(text: &str) {
    let address = match text.parse::<Address>() {
        Ok(address) => address,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            return assert!(!error.to_string().contains(char::is_control));
        }
    };
    assert_eq!(address.as_str().parse::<Address>().unwrap(), address);
    assert!(!address.as_str().contains(char::is_control));
    let (Some(host), Some(port)) = (address.host(), address.port()) else {
        return assert_eq!(address.backend(), Backend::Shm);
    };
    let host_part = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let again: Address = format!("{}://{host_part}:{port}", address.backend()).parse().unwrap();
    assert_eq!((again.host(), again.port()), (Some(host), Some(port)));
}
