//! A broken RDMA set-up makes `bind` and `connect` fail with its cause and its remedy.
//!
//! Each case runs in a child with a mount namespace of its own, so nothing needs restoring.

use std::process::Command;

use ringway::{Connection, Listener};

const TEST: &str = "each_broken_set_up_is_named_by_bind_and_connect";
/// Set in the child, to the address that it tries.
const CHILD: &str = "RINGWAY_TEST_SETUP_ADDRESS";

/// The child's errors from `bind` and `connect`, after `damage`, as a user who is not root.
fn errors_after(damage: &str, address: &str) -> Vec<String> {
    let script = format!(
        "mount -t tmpfs none /dev/shm; install -m 755 \"$0\" /dev/shm/test
         cp -a /dev/infiniband /dev/shm/nodes; mount --bind /dev/shm/nodes /dev/infiniband
         {damage}
         exec setpriv --reuid=65534 --regid=65534 --clear-groups /dev/shm/test --ignored --nocapture {TEST}"
    );
    let mut command = Command::new("unshare");
    command.args(["-m", "sh", "-ec", &script]).arg(std::env::current_exe().unwrap());
    let output = command.env(CHILD, address).output().unwrap();
    assert!(output.status.success(), "{damage}: {output:?}");
    let stderr = String::from_utf8_lossy(&output.stderr);
    stderr.lines().filter_map(|line| line.strip_prefix("error ")).map(String::from).collect()
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn each_broken_set_up_is_named_by_bind_and_connect() {
    assert!(std::env::var_os("RINGWAY_TEST_GUEST").is_some(), "this needs root: run scripts/test");
    if let Ok(address) = std::env::var(CHILD) {
        eprintln!("error {:?}", Listener::bind(&address).unwrap_err());
        eprintln!("error {:?}", Connection::connect(&address).unwrap_err());
        return;
    }
    let ours = "rdma://192.0.2.1:7471";
    for (damage, address, kind, words) in [
        ("rm /dev/infiniband/*", ours, "Unavailable", "--device=/dev/infiniband"),
        ("chmod 600 /dev/infiniband/rdma_cm", ours, "PermissionDenied", "chmod a+rw"),
        ("chmod 600 /dev/infiniband/uverbs*", ours, "PermissionDenied", "chmod a+rw"),
        ("mount -t tmpfs none /etc/libibverbs.d", ours, "Unavailable", "ibverbs-providers"),
        // `bind` fails with `Unavailable` and `connect` with `Unreachable`, so only the start of
        // the kind is compared.
        ("", "rdma://203.0.113.1:7471", "Un", "203.0.113.1"),
    ] {
        let errors = errors_after(damage, address);
        assert_eq!(errors.len(), 2, "{damage}");
        for error in errors {
            assert!(error.starts_with(kind) && error.contains(words), "{damage}: {error}");
        }
    }
}
