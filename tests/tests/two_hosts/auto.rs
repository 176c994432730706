//! `auto://` between two hosts that have the same name, with RDMA working and with RDMA filtered.

use std::process::Command;
use std::time::Duration;

use ringway::{Backend, Config, Connection, ErrorKind, Listener};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, assert_pattern, pattern, scenario};

use crate::host::Host;
use crate::route::{Cable, Side};

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Drops the RoCE packets that reach this host. The guest has no packet filter, but a routing rule ahead of the
/// local table does the same.
fn filter_roce() {
    shell(
        "for link in eth0 eth1; do ip rule add pref 1 iif $link ipproto 17 dport 4791 blackhole; done
         ip rule add pref 2 table local; ip rule del pref 0",
    );
}

/// Removes the filter for later tests, also if this one fails.
struct UnfilterOnDrop;

impl Drop for UnfilterOnDrop {
    fn drop(&mut self) {
        shell(
            "ip rule | grep -q blackhole || exit 0
             ip rule add pref 0 table local; ip rule del pref 1; ip rule del pref 1; ip rule del pref 2",
        );
    }
}

#[scenario(on(device), one_device_mode, because = "it needs two hosts")]
fn a_client_gets_rdma_and_where_that_is_filtered_tcp_with_the_reason(t: &Target) {
    let _unfilter = UnfilterOnDrop;
    t.alone(|_| {
        let host = Host::join();
        shell("echo twin >/proc/sys/kernel/hostname");
        let config = Config::default().secret(b"any bytes, at least 16 of them");
        let listener = (host.side == Side::A)
            .then(|| Listener::bind_with("auto://0.0.0.0:0", &config).unwrap());
        let port =
            host.share_port(listener.as_ref().and_then(|listener| listener.local_addr().port()));
        let address = format!("auto://{}:{port}", Cable::Second.ip(Side::A));
        let assert_gets = |backend, config: &Config| {
            let mut conn = match &listener {
                Some(listener) => listener.accept_timeout(HANG_TIMEOUT).unwrap(),
                None => Connection::connect_with(&address, config).unwrap(),
            };
            let info = conn.info().clone();
            assert_eq!(info.backend, backend, "{info:?}");
            assert!(info.passed_over[0].reason.contains("another host"), "{info:?}");
            conn.send(&pattern(1, 50_000)).unwrap();
            assert_pattern(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap(), 1, 50_000);
            conn.close().unwrap();
            host.meet("closed");
            info
        };

        let info = assert_gets(Backend::Rdma, &config.clone().min_backend(Backend::Rdma));
        // The address that the client dialled is preferred.
        assert_eq!(info.rdma.unwrap().device, "rxe1");

        filter_roce();
        host.meet("filtered");
        let config = config.connect_timeout(Duration::from_secs(8));
        let info = assert_gets(Backend::Tcp, &config);
        assert!(info.passed_over[1].reason.contains("UDP port 4791"), "{info:?}");
        if listener.is_none() {
            let connected = Connection::connect_with(&address, &config.min_backend(Backend::Rdma));
            assert_fails(connected, ErrorKind::Unavailable, &["not shm: ", "not rdma: "]);
        }
        host.meet("the floor has held");
    });
}
