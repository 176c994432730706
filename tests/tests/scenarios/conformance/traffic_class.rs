//! Which packets `Config::traffic_class` marks.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use ringway::{Connection, Listener};
use ringway_tests::*;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{getsockname, sockopt};

use super::support::*;

const CLASS: u8 = 0x68;

/// The class of IPv4 packets and that of IPv6 packets, for each socket of this process at `port`.
fn classes_at(port: u16) -> Vec<(u8, u32)> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    let numbers =
        entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap());
    let classes = numbers.filter_map(|number| {
        // SAFETY: the descriptor is only queried, which fails harmlessly if it has been closed.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        let address = SocketAddr::try_from(getsockname(fd).ok()?).ok()?;
        (address.port() == port)
            .then(|| (sockopt::ip_tos(fd).unwrap(), sockopt::ipv6_tclass(fd).unwrap()))
    });
    classes.collect()
}

#[scenario(on(tcp), because = "only an IPv6 socket sends both kinds of packet")]
fn a_listener_for_both_ip_versions_marks_its_packets_to_an_ipv4_client(t: &Target) {
    t.alone(|t| {
        let listener =
            Listener::bind_with("tcp://[::]:0", &t.config().traffic_class(CLASS)).unwrap();
        let port = listener.local_addr().port().unwrap();
        let mut server = None;
        let _client = run_both(
            || server = listener.accept_timeout(HANG_TIMEOUT).ok(),
            || Connection::connect(format!("tcp://127.0.0.1:{port}")).unwrap(),
        );
        // The listening socket, and the accepted one.
        assert_eq!(classes_at(port), [(CLASS, CLASS.into()); 2]);
    });
}

#[scenario(on(roce_write), because = "the mode and the card do not matter")]
fn on_rdma_the_client_sets_the_class_and_a_listener_with_another_warns(t: &Target) {
    t.alone(|t| {
        let log = Arc::new(File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap()));
        tracing_subscriber::fmt().with_ansi(false).with_writer(log.clone()).init();
        for class in [CLASS, 0x20] {
            let ends =
                t.pair_of(&t.config().traffic_class(class), &t.config().traffic_class(CLASS));
            let used = [ends.0, ends.1].map(|end| end.info().rdma.as_ref().unwrap().traffic_class);
            assert_eq!(used, [class; 2]);
        }
        let read_log = || fs::read_to_string(format!("/proc/self/fd/{}", log.as_raw_fd())).unwrap();
        eventually("the listener warns", || read_log().contains("configured=104 used=32"));
        assert_eq!(read_log().matches("the client sets the traffic class").count(), 1);
    });
}
