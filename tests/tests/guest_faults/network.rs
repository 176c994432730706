//! Makes and breaks the devices and links of one test. Invariant: it runs only in the guest, and
//! undoes its changes on drop.

use std::net::IpAddr;
use std::process::Command;

use ringway::{Config, Connection, Listener};

pub(crate) const NEAR: &str = "198.51.100.1";
pub(crate) const FAR: &str = "198.51.100.2";

pub(crate) fn shell(script: &str) {
    assert!(
        std::env::var_os("RINGWAY_TEST_GUEST").is_some(),
        "this breaks links: run scripts/test"
    );
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The Soft-RoCE devices `left` and `right`, on the veth pair `near` and `far`. The names are ones
/// from which nothing could guess that they are for RDMA.
pub(crate) struct DevicePair;

impl DevicePair {
    pub(crate) fn new() -> Self {
        Self::after("")
    }

    /// Runs `setup` before the devices are made. One CPU takes all arrivals, which keeps them in order.
    pub(crate) fn after(setup: &str) -> Self {
        shell(&format!(
            "ip -b - <<END
             link add near mtu 4200 type veth peer name far mtu 4200
             address add {NEAR}/24 dev near
             address add {FAR}/24 dev far
             link set near up
             link set far up\nEND
             for link in near far; do
                 echo 1 >/proc/sys/net/ipv4/conf/$link/accept_local
                 echo 1 >/sys/class/net/$link/queues/rx-0/rps_cpus
             done
             {setup}
             rdma link add left type rxe netdev near; rdma link add right type rxe netdev far"
        ));
        Self
    }

    pub(crate) fn listen(&self, config: &Config) -> Listener {
        Listener::bind_with(format!("rdma://{NEAR}:0"), config).unwrap()
    }

    /// A client on `right`, and a server on `left`.
    pub(crate) fn pair(&self, config: &Config) -> (Connection, Connection) {
        Connection::pair_with(format!("rdma://{NEAR}:0"), &config.clone().source(ip(FAR))).unwrap()
    }

    /// Impairs both directions of the link. `how` holds the options of tc-netem(8).
    pub(crate) fn impair(&self, how: &str) {
        shell(&format!(
            "for link in near far; do echo qdisc replace dev $link root netem {how}; done | tc -b -"
        ));
    }

    pub(crate) fn lose(&self, percent: u8) {
        self.impair(&format!("loss {percent}%"));
    }
}

impl Drop for DevicePair {
    fn drop(&mut self) {
        let script = "rdma link del left & rdma link del right; wait; ip link del near";
        let _ = Command::new("timeout").args(["-s", "KILL", "60", "sh", "-c", script]).status();
    }
}

/// Drops RoCE packets to `NEAR`. The guest has no packet filter, but a routing rule ahead of the local
/// table does the same.
pub(crate) struct RoceFilter;

impl RoceFilter {
    pub(crate) fn new() -> Self {
        shell(&format!(
            "ip rule add pref 1 iif near to {NEAR} ipproto 17 dport 4791 blackhole
             ip rule add pref 2 table local; ip rule del pref 0"
        ));
        Self
    }
}

impl Drop for RoceFilter {
    fn drop(&mut self) {
        shell("ip rule add pref 0 table local; ip rule del pref 1; ip rule del pref 2");
    }
}
