//! Claims IsSM on an InfiniBand port, for programs that are subnet managers.
//!
//! The kernel sets the bit while the port's issm file is open, and lets one process open that file
//! at a time. This is the only module that opens the file.

use std::fs;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};

use super::system::{DEVICES, System};
use crate::error::{Error, ErrorKind, Result};

/// The sysfs directory that describes each `issmN` device node.
const MAD_NODES: &str = "sys/class/infiniband_mad";

/// What a claim does if every port that it may take is held.
#[derive(Clone, Copy, PartialEq)]
enum IfHeld {
    Wait,
    Fail,
}

/// Holds IsSM on one InfiniBand port, which tells the subnet that a manager runs there.
///
/// Only a subnet manager should claim IsSM, since other managers will try to talk to the port. To read
/// the bit without claiming it, use [`Port::subnet_manager`](super::Port::subnet_manager).
///
/// The claim is exclusive on the host, and ends when the guard is dropped or the process dies. A
/// child that forks without `exec` shares the claim until that child ends.
#[derive(Debug)]
#[must_use = "dropping the guard clears IsSM"]
pub struct IsSmGuard {
    _file: OwnedFd,
    device: String,
    port: u8,
}

impl IsSmGuard {
    /// Claims IsSM, and blocks while somebody else holds it. If `port` is `None`, this takes
    /// the first InfiniBand port that is free, or else waits for the first port.
    ///
    /// # Errors
    ///
    /// As [`try_claim`](Self::try_claim), but never `InUse`.
    pub fn claim(device: &str, port: Option<u8>) -> Result<Self> {
        Self::claim_in(&System::real(), device, port, IfHeld::Wait)
    }

    /// Claims IsSM without blocking. If `port` is `None`, this takes the first InfiniBand port
    /// that is free.
    ///
    /// # Errors
    ///
    /// - [`InUse`](ErrorKind::InUse): somebody holds IsSM. The error names the process, if this
    ///   user may see that process.
    /// - [`Unavailable`](ErrorKind::Unavailable): there is no such device or port, the port is
    ///   a RoCE port, or the module `ib_umad` is not loaded.
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied): by default only root may claim IsSM.
    pub fn try_claim(device: &str, port: Option<u8>) -> Result<Self> {
        Self::claim_in(&System::real(), device, port, IfHeld::Fail)
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port that was claimed.
    pub fn port(&self) -> u8 {
        self.port
    }

    fn claim_in(system: &System, device: &str, port: Option<u8>, if_held: IfHeld) -> Result<Self> {
        let ports = infiniband_ports(system, device, port)?;
        // If no port can be claimed, the first port's error is the one to report.
        let error = match Self::open(system, device, ports[0], OFlags::NONBLOCK) {
            Ok(guard) => return Ok(guard),
            Err(error) => error,
        };
        for &other in &ports[1..] {
            if let Ok(guard) = Self::open(system, device, other, OFlags::NONBLOCK) {
                return Ok(guard);
            }
        }
        if if_held == IfHeld::Wait && error.kind() == ErrorKind::InUse {
            tracing::info!(%error, "waiting for IsSM");
            return Self::open(system, device, ports[0], OFlags::empty());
        }
        Err(error)
    }

    /// Opens the port's issm file. Without `OFlags::NONBLOCK` in `flags`, this waits for the holder.
    fn open(system: &System, device: &str, port: u8, flags: OFlags) -> Result<Self> {
        let action = format!("claim IsSM on {device} port {port}");
        let refusal = |kind, why: &str| Error::new(kind, format_args!("cannot {action}: {why}"));
        let Some(node) = issm_node(system, device, port) else {
            let why = "it has no issm file; run `sudo modprobe ib_umad` (a virtual function has none even then)";
            return Err(refusal(ErrorKind::Unavailable, why));
        };
        let path = system.path(format!("dev/infiniband/{node}"));
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        match retry_on_intr(|| rustix::fs::open(&path, flags, Mode::empty())) {
            Ok(file) => Ok(Self { _file: file, device: device.to_owned(), port }),
            Err(Errno::AGAIN) => {
                let unknown_holder =
                    || format!("another process (`sudo fuser -v {}` names it)", path.display());
                let holder = find_holder(system, &node).unwrap_or_else(unknown_holder);
                Err(refusal(ErrorKind::InUse, &format!("{holder} holds it")))
            }
            Err(errno @ Errno::PERM) => Err(Error::os(action, errno).with_advice(
                ErrorKind::PermissionDenied,
                "the device belongs to another network namespace, or a container's rules forbid it",
            )),
            Err(errno @ Errno::ACCESS) => Err(Error::os(action, errno).with_advice(
                ErrorKind::PermissionDenied,
                format_args!("run as root, or get access to {}", path.display()),
            )),
            Err(errno @ Errno::NOENT) => Err(Error::os(action, errno).with_advice(
                ErrorKind::Unavailable,
                format_args!("start a container with `--device={}`", path.display()),
            )),
            Err(errno) => Err(Error::os(action, errno)),
        }
    }
}

/// The InfiniBand ports to try: `port`, or all of the device's. The list is never empty.
fn infiniband_ports(system: &System, device: &str, port: Option<u8>) -> Result<Vec<u8>> {
    let refuse = |why: String| {
        Err(Error::new(ErrorKind::Unavailable, format_args!("cannot claim IsSM: {why}")))
    };
    let devices = system.list(DEVICES);
    if !devices.iter().any(|name| name == device) {
        return refuse(format!("there is no RDMA device {device:?}; this machine has {devices:?}"));
    }
    let mut ports: Vec<u8> = system.numbers(format!("{DEVICES}/{device}/ports"));
    if let Some(port) = port {
        if !ports.contains(&port) {
            return refuse(format!("{device} has no port {port}, only {ports:?}"));
        }
        ports = vec![port];
    }
    // Older kernels make an issm file for Ethernet ports too, so its presence proves nothing.
    ports.retain(|&port| {
        system.port_file(device, port, "link_layer").as_deref() != Some("Ethernet")
    });
    if ports.is_empty() {
        let port = port.map(|port| format!(" port {port}")).unwrap_or_default();
        return refuse(format!("{device}{port} is on Ethernet, and RoCE has no subnet manager"));
    }
    Ok(ports)
}

/// The name of the port's `issmN` node. `N` counts across the host, so the node's `ibdev` and
/// `port` files in sysfs are the only way to match it to a port.
fn issm_node(system: &System, device: &str, port: u8) -> Option<String> {
    system.list(MAD_NODES).into_iter().find(|node| {
        node.starts_with("issm")
            && system.read(format!("{MAD_NODES}/{node}/ibdev")).as_deref() == Some(device)
            && system.parse(format!("{MAD_NODES}/{node}/port")) == Some(port)
    })
}

/// The process that has the node open, among those whose file descriptors this user may list.
fn find_holder(system: &System, node: &str) -> Option<String> {
    let suffix = format!("infiniband/{node}");
    let has_node_open = |pid: &u32| {
        let fds = fs::read_dir(system.path(format!("proc/{pid}/fd"))).into_iter().flatten();
        fds.flatten().any(|fd| fs::read_link(fd.path()).is_ok_and(|path| path.ends_with(&suffix)))
    };
    let pid = system.numbers("proc").into_iter().find(has_node_open)?;
    let name = system.read(format!("proc/{pid}/comm")).unwrap_or_default();
    Some(format!("process {pid} ({})", name.escape_debug()))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::process::Command;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::fabric::system::fake::FakeSystem;

    /// A card with an Ethernet port and two InfiniBand ports, and the real /proc.
    fn fake_card() -> FakeSystem {
        let system = FakeSystem::new();
        for (port, link_layer, node) in
            [(1, "Ethernet", 5), (2, "InfiniBand", 4), (3, "InfiniBand", 3)]
        {
            system.write(format!("{DEVICES}/card/ports/{port}/link_layer"), link_layer);
            system.write(format!("{MAD_NODES}/issm{node}/ibdev"), "card");
            system.write(format!("{MAD_NODES}/issm{node}/port"), port);
            system.write(format!("dev/infiniband/issm{node}"), "");
        }
        system.write(format!("{MAD_NODES}/issm0/ibdev"), "other");
        system.write(format!("{MAD_NODES}/issm0/port"), 2);
        std::os::unix::fs::symlink("/proc", system.path("proc")).unwrap();
        system
    }

    /// A write lease makes a plain file act as issm does: until its last close, another open
    /// blocks, or fails with EAGAIN.
    #[allow(unsafe_code)]
    fn make_exclusive(guard: IsSmGuard) -> IsSmGuard {
        let fd = guard._file.as_raw_fd();
        // SAFETY: both take an integer. With no owner, a contested lease sends no SIGIO.
        let codes = unsafe {
            [libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK), libc::fcntl(fd, libc::F_SETOWN, 0)]
        };
        assert_eq!(codes, [0, 0], "the temporary directory must support leases");
        guard
    }

    #[test]
    fn a_claim_is_exclusive_names_its_holder_and_ends_on_drop() {
        let system = fake_card();
        let claim = |port| IsSmGuard::claim_in(&system, "card", port, IfHeld::Fail);
        let first = make_exclusive(claim(None).unwrap());
        let second = make_exclusive(claim(None).unwrap());
        assert_eq!((first.port(), second.port()), (2, 3));
        let refusal = claim(Some(3)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InUse);
        assert!(
            refusal.to_string().contains(&format!("process {} (", std::process::id())),
            "{refusal}"
        );

        thread::scope(|scope| {
            let (done, waiter) = mpsc::channel();
            let system = &system;
            scope.spawn(move || {
                done.send(IsSmGuard::claim_in(system, "card", Some(2), IfHeld::Wait))
            });
            assert!(waiter.recv_timeout(Duration::from_millis(100)).is_err(), "it did not wait");
            drop(first);
            assert_eq!(waiter.recv_timeout(Duration::from_secs(30)).unwrap().unwrap().port(), 2);
        });
    }

    #[test]
    fn a_claim_ends_when_its_process_is_killed() {
        let system = fake_card();
        // A holder is found by the node's name, so this one has a name that no other test holds.
        for directory in [MAD_NODES, "dev/infiniband"] {
            let node = |number| system.path(format!("{directory}/issm{number}"));
            fs::rename(node(4), node(9)).unwrap();
        }
        let claim = |if_held| IsSmGuard::claim_in(&system, "card", Some(2), if_held);
        // The child is left with the only file descriptor.
        let IsSmGuard { _file: file, .. } = make_exclusive(claim(IfHeld::Fail).unwrap());
        let mut holder = Command::new("sleep").arg("60").stdin(file).spawn().unwrap();
        let refusal = claim(IfHeld::Fail).unwrap_err().to_string();
        holder.kill().unwrap();
        holder.wait().unwrap();
        assert!(refusal.contains(&format!("process {} (", holder.id())), "{refusal}");
        assert_eq!(claim(IfHeld::Wait).unwrap().port(), 2);
    }

    #[test]
    fn a_port_that_cannot_be_claimed_says_why() {
        let system = fake_card();
        fs::remove_dir_all(system.path(format!("{MAD_NODES}/issm4"))).unwrap();
        fs::remove_file(system.path("dev/infiniband/issm3")).unwrap();
        for (device, port, words) in [
            ("card", 1, "RoCE has no subnet manager"),
            ("card", 2, "modprobe ib_umad"),
            ("card", 3, "--device="),
            ("card", 0, "no port 0"),
            ("../card", 2, "no RDMA device"),
        ] {
            let error = IsSmGuard::claim_in(&system, device, Some(port), IfHeld::Wait).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
