//! Reserved huge pages, and a container's limit on them. Only the guest's may be changed.

use std::fs;

use ringway::{Config, Connection, Pool};
use ringway_tests::{Target, scenario};

use crate::network::shell;

const HUGE_PAGE: usize = 2 << 20;
const RESERVED: usize = 4;
const GROUP: &str = "/run/huge/limited";

/// Reserves huge pages, and makes a cgroup that may have one of them.
struct Reservation;

impl Reservation {
    fn new() -> Self {
        shell(&format!(
            "echo {RESERVED} > /proc/sys/vm/nr_hugepages
             mkdir /run/huge; mount -t cgroup2 none /run/huge
             echo +hugetlb > /run/huge/cgroup.subtree_control
             mkdir {GROUP}; echo {HUGE_PAGE} > {GROUP}/hugetlb.2MB.max"
        ));
        Self
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        shell(&format!(
            "rmdir {GROUP}; umount /run/huge; rmdir /run/huge; echo 0 > /proc/sys/vm/nr_hugepages"
        ));
    }
}

/// Fills a buffer of `pages` huge pages, and returns how many reserved ones that has taken.
fn pages_taken(pool: &Pool, pages: usize) -> usize {
    let mut buf = pool.alloc(pages * HUGE_PAGE).unwrap();
    buf.fill(1);
    let free = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    drop(buf);
    pool.trim();
    RESERVED - free.unwrap().trim().parse::<usize>().unwrap()
}

#[scenario(on(device_write), because = "it changes the guest's memory")]
fn huge_pages_are_taken_only_on_request_and_within_a_containers_limit(t: &Target) {
    let _reservation = Reservation::new();
    t.alone(|_| {
        fs::write(format!("{GROUP}/cgroup.procs"), "0").unwrap();
        // The first has its chunks in files, and the second in anonymous memory.
        for address in ["shm://", "tcp://127.0.0.1:0"] {
            let (by_default, _) = Connection::pair(address).unwrap();
            assert_eq!(pages_taken(by_default.pool(), 1), 0, "on {address}");
            let config = Config::default().pool_huge_pages(true);
            let (on_request, _) = Connection::pair_with(address, &config).unwrap();
            assert_eq!(pages_taken(on_request.pool(), 1), 1, "on {address}");
            assert_eq!(pages_taken(on_request.pool(), 2), 0, "on {address}");
        }
    });
}
