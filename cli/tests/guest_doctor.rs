//! Breaks each thing in turn, and expects `ringway doctor` to name it. Where the guest can run
//! the fix that the doctor prints, the fix must work.
//!
//! Files are broken in a private mount namespace, and links on a spare device.

mod common;

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use common::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const ADDRESS: &str = "rdma://192.0.2.1:7471";
const SPARE: &str = "rdma://198.51.100.3:7471";
/// A launcher that runs a command as the user nobody.
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

fn assert_guest() {
    assert!(
        std::env::var_os("RINGWAY_TEST_GUEST").is_some(),
        "this breaks devices: run scripts/test"
    );
}

/// The doctor's report after `damage`, in a mount namespace of its own, started by `launcher`.
fn doctor_after(damage: &str, launcher: &str, address: &str) -> Value {
    assert_guest();
    // A copy that any user may run, wherever the repository is.
    let script = format!(
        "[ -x /run/ringway ] || install -m 755 \"$0\" /run/ringway\n{damage}\n\
         exec {launcher} /run/ringway doctor --json {address}"
    );
    let output =
        Command::new("unshare").args(["-m", "sh", "-ec", &script, BINARY]).output().unwrap();
    let report = json(&output);
    assert_eq!(output.status.code(), Some(if report["ok"] == true { 0 } else { 3 }), "{output:?}");
    for finding in report["findings"].as_array().unwrap().iter().filter(|f| f["level"] != "ok") {
        assert_contains(&finding["fix"], "`");
    }
    report
}

fn doctor(address: &str) -> Value {
    doctor_after("", "", address)
}

/// The command in a finding's fix that holds these words.
fn fix(finding: &Value, words: &str) -> String {
    let mut commands = finding["fix"].as_str().unwrap().split('`').skip(1).step_by(2);
    let command = commands.find(|command| command.contains(words));
    command.unwrap_or_else(|| panic!("no {words:?} in {finding}")).replace("sudo ", "")
}

/// Runs a script on drop.
struct Restore(&'static str);

impl Drop for Restore {
    fn drop(&mut self) {
        let status = Command::new("sh").args(["-c", self.0]).status();
        assert!(std::thread::panicking() || status.unwrap().success(), "{}", self.0);
    }
}

/// An interface with the address of [`SPARE`], and no RDMA device yet.
fn spare_interface() -> Restore {
    assert_guest();
    shell(
        "ip link add odd type veth peer name even; ip link set odd up; ip link set even up
         ip address add 198.51.100.3/24 dev odd",
    );
    Restore("rdma link del rxe_odd; ip link del odd")
}

fn spare_device() -> Restore {
    let restore = spare_interface();
    shell("rdma link add rxe_odd type rxe netdev odd");
    restore
}

/// A script that replaces the device nodes with copies that can be broken. It sets `$node` to that of rxe0.
const COPY_NODES: &str = "mount -t tmpfs none /dev/shm; cp -a /dev/infiniband /dev/shm/nodes
    mount --bind /dev/shm/nodes /dev/infiniband
    node=/dev/infiniband/$(ls /sys/class/infiniband_verbs/*/ibdev | xargs grep -lx rxe0 | cut -d/ -f5)";

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_healthy_machine_passes_with_the_route_and_its_gid() {
    for (address, words) in [
        (ADDRESS, "192.0.2.1 on veth0: rxe0 port 1"),
        ("rdma://192.0.2.77:1", "(RoCE v2 over IPv4)"),
        ("rdma://[2001:db8::2]:1", "2001:db8::2 on veth1: rxe1 port 1"),
        ("rdma://[fe80::77%veth1]:1", "(RoCE v2 over IPv6)"),
    ] {
        let report = doctor_after("ulimit -l 8192", AS_NOBODY, address);
        assert_eq!(report["ok"], true, "{report:#}");
        assert_contains(&finding(&report, "ok", "route")["text"], words);
        assert_contains(&finding(&report, "ok", "subnet manager")["text"], "RoCE");
    }
    assert_contains(&doctor("")["verdict"], "Ready here: shm://, tcp://, rdma://.");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_missing_provider_or_kernel_module_is_named() {
    let report = doctor_after("mount -t tmpfs none /etc/libibverbs.d", "", ADDRESS);
    assert_contains(&finding(&report, "fail", "providers")["fix"], "ibverbs-providers");

    let damage =
        format!("{COPY_NODES}; rm /dev/infiniband/rdma_cm; mount -t tmpfs none /sys/class/misc");
    assert_contains(
        &finding(&doctor_after(&damage, "", ADDRESS), "fail", "kernel")["fix"],
        "modprobe rdma_ucm",
    );
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn missing_device_nodes_are_told_from_forbidden_ones() {
    for (damage, words, remedy) in [
        ("rm /dev/infiniband/*", "is missing", "--device=/dev/infiniband"),
        ("rm /dev/infiniband/uverbs*", "is missing", "--device=/dev/infiniband"),
        ("chmod 600 /dev/infiniband/uverbs*", "may not open /dev/infiniband/uverbs", "chmod"),
        ("chmod 600 /dev/infiniband/rdma_cm", "may not open /dev/infiniband/rdma_cm", "chmod"),
        ("chmod 600 $node", "may not open /dev/infiniband/uverbs", "chmod"),
    ] {
        let report = doctor_after(&format!("{COPY_NODES}; {damage}"), AS_NOBODY, ADDRESS);
        let failure = finding(&report, "fail", "device nodes");
        assert_contains(&failure["text"], words);
        assert_contains(&failure["fix"], remedy);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_broken_device_that_the_route_does_not_use_is_only_a_warning() {
    let report = doctor_after(&format!("{COPY_NODES}; rm $node"), "", "rdma://192.0.2.2:1");
    assert_eq!(report["ok"], true, "{report:#}");
    assert_contains(&finding(&report, "warn", "device nodes")["text"], "is missing");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_low_memlock_limit_fails_unless_the_process_is_exempt() {
    let low = doctor_after("ulimit -l 64", AS_NOBODY, ADDRESS);
    assert_contains(&finding(&low, "fail", "memlock")["text"], "64 KiB");
    assert_contains(&finding(&low, "fail", "memlock")["fix"], "limits.d");
    finding(&doctor_after("ulimit -l 1024", AS_NOBODY, ADDRESS), "warn", "memlock");
    finding(&doctor_after("ulimit -l 64", "", ADDRESS), "ok", "memlock");
    finding(&doctor_after("ulimit -l 64", "unshare --map-root-user", ADDRESS), "fail", "memlock");

    let soft = doctor_after("ulimit -Sl 64", AS_NOBODY, ADDRESS);
    let fixed = format!("ulimit -Sl 64; {}", fix(finding(&soft, "fail", "memlock"), "ulimit"));
    finding(&doctor_after(&fixed, AS_NOBODY, ADDRESS), "ok", "memlock");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn huge_pages_that_are_off_get_a_note() {
    assert_guest();
    let _restore = Restore("echo always >/sys/kernel/mm/transparent_hugepage/enabled");
    shell("echo never >/sys/kernel/mm/transparent_hugepage/enabled");
    shell(&fix(finding(&doctor(ADDRESS), "note", "huge pages"), "madvise"));
    assert_contains(&finding(&doctor(ADDRESS), "ok", "huge pages")["text"], "madvise");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn numa_node_interrupts_and_roce_mode_are_read_from_fake_system_files() {
    let card = "for tree in /sys/class/infiniband /sys/kernel/config /proc/irq; do mount -t tmpfs none $tree; done
        pci=/sys/class/infiniband/rxe0/device port=/sys/kernel/config/rdma_cm/rxe0/ports/1
        mkdir -p $pci $port; echo 1 >$pci/numa_node; echo 'IB/RoCE v1' >$port/default_roce_mode
        for n in 0 1; do
            mkdir -p $pci/msi_irqs/7$n /proc/irq/7$n/mlx5_comp$n@pci; echo 0 >/proc/irq/7$n/smp_affinity_list
        done";
    let report = doctor_after(card, "", ADDRESS);
    assert_contains(&finding(&report, "warn", "interrupts")["text"], "1 (IRQ 71) to 0");

    let script = format!("{card}; exec \"$0\" devices --json rxe0");
    let listed =
        json(&Command::new("unshare").args(["-m", "sh", "-ec", &script, BINARY]).output().unwrap());
    assert_eq!(listed["devices"][0]["numa_node"], 1);
    assert_eq!(listed["devices"][0]["ports"][0]["default_roce_version"], "v1");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn addresses_that_no_device_can_serve_fail() {
    for (address, check, words) in [
        ("rdma://127.0.0.1:1", "route", "loopback"),
        ("rdma://localhost:1", "route", "loopback"),
        ("rdma://203.0.113.1:1", "route", "no route"),
        ("rdma://[fe80::77]:1", "route", "names no interface"),
        ("tcp://[fe80::77]:1", "route", "names no interface"),
        ("tcp://203.0.113.1:1", "route", "no route"),
        ("rdma://nowhere.invalid:1", "name", "does not resolve"),
    ] {
        assert_contains(&finding(&doctor(address), "fail", check)["text"], words);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn an_interface_without_a_device_is_given_one_and_then_a_larger_mtu() {
    let _spare = spare_interface();
    let report = doctor("rdma://198.51.100.77:1");
    let failure = finding(&report, "fail", "route");
    assert_contains(&failure["text"], "198.51.100.3 on odd");
    assert_contains(&failure["fix"], "192.0.2.1 (rxe0)");
    shell(&fix(failure, "rdma link add"));

    let report = doctor(SPARE);
    assert_contains(&finding(&report, "ok", "route")["text"], "rxe_odd port 1");
    assert_contains(&finding(&report, "note", "mtu")["text"], "1024 bytes");
    shell(&fix(finding(&report, "note", "mtu"), "ip link set"));
    assert_contains(&finding(&doctor(SPARE), "ok", "mtu")["text"], "4096 bytes");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_port_that_is_down_fails_its_own_addresses_only() {
    let _spare = spare_device();
    shell("ip link set odd down");
    let report = doctor(SPARE);
    assert_contains(&finding(&report, "fail", "port")["text"], "rxe_odd port 1 is down");
    assert_eq!(doctor(ADDRESS)["ok"], true);
    assert_eq!(fix(finding(&report, "fail", "port"), "ip link"), "ip link set odd up");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_machine_with_no_device_is_told_what_works_and_how_to_get_soft_roce() {
    assert_guest();
    let _restore = Restore("for n in 0 1; do rdma link add rxe$n type rxe netdev veth$n; done");
    shell("rdma link del rxe0; rdma link del rxe1");
    assert_contains(&finding(&doctor(ADDRESS), "fail", "devices")["fix"], "type rxe");
    let machine = doctor("");
    assert_eq!(machine["ok"], true);
    assert_contains(&machine["verdict"], "Ready here: shm://, tcp://.");
    finding(&doctor_after("mount -t tmpfs none /sys/class", "", ADDRESS), "fail", "kernel");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn watching_prints_changes_and_ends_quietly_on_ctrl_c() {
    let _spare = spare_device();
    let mut child = interruptible(&["devices", "rxe_odd", "--watch", "--json"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap());
    stderr.read_line(&mut String::new()).unwrap();

    shell("ip link set odd down");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let down = r#"{"device":"rxe_odd","event":"port-down","port":1}"#;
    assert!(lines.any(|line| line.unwrap() == down));

    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    assert_eq!(stderr.bytes().count(), 0);
}
