//! Checks host names, and what `tcp://` and `shm://` need. Nothing here connects to a listener.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use ringway::{Address, Config, ErrorKind, Listener};
use rustix::fs::{Access, MemfdFlags, SealFlags, access, fcntl_add_seals, memfd_create};

use super::limits;
use super::report::{DoctorReport, Severity};

/// Resolves a `tcp://` or `rdma://` address. If that fails, it adds a failure and returns no addresses.
pub(super) fn resolve(report: &mut DoctorReport, address: &Address) -> Vec<SocketAddr> {
    let host = address.host().unwrap_or_default();
    let port = address.port().unwrap_or(0);
    (host, port).to_socket_addrs().map(Vec::from_iter).unwrap_or_else(|cause| {
        let fix = format!("check the name with `getent ahosts {host}`, or give an IP address");
        report.problem(
            Severity::Failure,
            "name",
            format_args!("{host} does not resolve: {cause}"),
            fix,
        );
        Vec::new()
    })
}

pub(super) fn check_tcp(report: &mut DoctorReport, address: &Address) {
    let targets = resolve(report, address);
    let Some(first) = targets.first() else { return };
    let ip = first.ip();
    if targets.iter().all(lacks_zone) {
        let text = format!("{ip} is link-local, and names no interface");
        let fix = format!("write it as [{ip}%INTERFACE]; `ip -6 address` lists them");
        return report.problem(Severity::Failure, "route", text, fix);
    }
    let found = describe_route(first).or_else(|cause| {
        targets[1..].iter().find_map(|target| describe_route(target).ok()).ok_or(cause)
    });
    match found {
        Ok(text) => report.ok("route", text),
        Err(cause) => {
            let fix = format!(
                "see `ip route get {ip}`, and add one with `sudo ip route add {ip} via GATEWAY`"
            );
            report.problem(
                Severity::Failure,
                "route",
                format_args!("no route leads to {ip}: {cause}"),
                fix,
            );
        }
    }
}

fn lacks_zone(address: &SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0)
}

/// Asks the routing table for the source address, by connecting a UDP socket, which sends nothing.
fn describe_route(target: &SocketAddr) -> io::Result<String> {
    let socket = match target {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(target)?;
    Ok(format!("{} is reached from {}", target.ip(), socket.local_addr()?.ip()))
}

pub(super) fn check_shm(report: &mut DoctorReport, address: Option<&Address>) {
    let sealed = memfd_create("ringway-doctor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .and_then(|file| fcntl_add_seals(file, SealFlags::SHRINK));
    match sealed {
        Ok(()) if refuses_untrusted_peers() => report.problem(
            Severity::Warning,
            "shared memory",
            "this kernel cannot seal memory against a peer's writes, so shm:// works only without \
             Config::untrusted",
            "use tcp:// for untrusted peers, or leave gVisor; `uname -r` must show Linux 5.1 or later",
        ),
        Ok(()) => report.ok("shared memory", "sealed memory files work"),
        Err(cause) => report.problem(
            Severity::Failure,
            "shared memory",
            format_args!("cannot make a sealed memory file: {cause}"),
            "`uname -r` must show Linux 4.18 or later, and a seccomp profile must allow memfd_create",
        ),
    }
    limits::check_file_size(report);
    let rest = address.and_then(|address| address.as_str().strip_prefix("shm://"));
    if let Some(path) = rest.filter(|rest| rest.starts_with('/')) {
        check_socket_file(report, Path::new(path));
    }
}

/// The library tries the kernel's write seal before it binds. The name is a fresh one, and is free again
/// at once.
fn refuses_untrusted_peers() -> bool {
    let bound = Listener::bind_with("shm://", &Config::default().untrusted(true));
    bound.is_err_and(|error| error.kind() == ErrorKind::Unavailable)
}

/// Checks that this user can connect to a socket file at `path`, or can listen there.
fn check_socket_file(report: &mut DoctorReport, path: &Path) {
    const CHECK: &str = "socket file";
    let folder = path.parent().unwrap_or(path);
    let file = path.display();
    let parent = folder.display();
    let is_writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    let (text, fix) = match fs::metadata(path) {
        Ok(found) if !found.file_type().is_socket() => {
            (format!("{file} is not a socket"), format!("choose another path; see `ls -ld {file}`"))
        }
        Ok(_) if is_writable(path) => {
            let text = format!("this user may connect to {file}, if it has a listener");
            return report.ok(CHECK, text);
        }
        Ok(_) => (
            format!("this user may not connect to {file}"),
            format!("run `sudo setfacl -m u:$USER:rw {file}`"),
        ),
        Err(_) if !folder.is_dir() => (
            format!("the folder {parent} is missing or hidden"),
            format!("run `mkdir -p {parent}`"),
        ),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => (
            format!("cannot look at {file}: {cause}"),
            format!("choose another path; see `namei -l {file}`"),
        ),
        Err(_) if is_writable(folder) => {
            return report.ok(CHECK, format!("nobody listens at {file} yet, and this user may"));
        }
        Err(_) => (
            format!("nobody listens at {file}, and this user may not write to {parent}"),
            format!(
                "start the listener, listen in another folder, or run `sudo setfacl -m u:$USER:rwx {parent}`"
            ),
        ),
    };
    report.problem(Severity::Failure, CHECK, text, fix);
}
