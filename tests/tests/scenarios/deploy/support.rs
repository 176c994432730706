use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ringway::{Config, Connection, Listener, Request};
use ringway_tests::{HANG_TIMEOUT, Target, assert_pattern, pattern};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

pub(super) const SECRET: &[u8] = b"any bytes, at least 16 of them";
pub(super) const AUTO: &str = "auto://127.0.0.1:0";

/// Connects to `listener`, whose next request another thread gives to `answer`.
pub(super) fn connect_and_answer<T: Send>(
    t: &Target,
    listener: &Listener,
    config: &Config,
    answer: impl FnOnce(Request) -> T + Send,
) -> (ringway::Result<Connection>, T) {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            answer(listener.request_timeout(HANG_TIMEOUT).unwrap())
        });
        (Connection::connect_with(listener.local_addr(), config), server.join().unwrap())
    })
}

/// Connects to `address`, while another thread accepts at `listener`.
pub(super) fn pair_at(
    t: &Target,
    listener: &Listener,
    address: &str,
    config: &Config,
) -> (Connection, Connection) {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            t.enter();
            listener.accept_timeout(HANG_TIMEOUT).unwrap()
        });
        (Connection::connect_with(address, config).unwrap(), server.join().unwrap())
    })
}

pub(super) fn assert_carries_messages((mut client, mut server): (Connection, Connection)) {
    for len in [10, 50_000] {
        client.send(&pattern(1, len)).unwrap();
        assert_pattern(&server.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, len);
        server.send(&pattern(2, len)).unwrap();
        assert_pattern(&client.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 2, len);
    }
}

/// All that this process logs. Only one can be started in a process.
pub(super) struct Log(Arc<File>);

impl Log {
    pub(super) fn start() -> Self {
        let file = Arc::new(File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap()));
        // A memfd's offset has no lock, so two threads' lines could otherwise overwrite each other.
        fcntl_setfl(&file, OFlags::APPEND).unwrap();
        let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        logger.with_writer(file.clone()).init();
        Self(file)
    }

    pub(super) fn text(&self) -> String {
        // A second open has an offset of its own.
        std::fs::read_to_string(format!("/proc/self/fd/{}", self.0.as_raw_fd())).unwrap()
    }
}
