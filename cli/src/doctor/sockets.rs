//! Checks host names, and what `tcp://` and `shm://` need. Nothing here connects to a listener.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use ringway::Address;
use rustix::fs::{Access, MemfdFlags, SealFlags, access, fcntl_add_seals, memfd_create};

use super::limits;
use super::report::{Level, Report};

/// The socket addresses of a `tcp://` or `rdma://` address. With none, the report has a failure.
pub(super) fn resolve(report: &mut Report, address: &Address) -> Vec<SocketAddr> {
    let (host, port) = (address.host().unwrap_or_default(), address.port().unwrap_or(0));
    (host, port).to_socket_addrs().map(Vec::from_iter).unwrap_or_else(|cause| {
        let fix = format!("check the name with `getent ahosts {host}`, or give an IP address");
        report.flaw(Level::Failure, "name", format_args!("{host} does not resolve: {cause}"), fix);
        Vec::new()
    })
}

pub(super) fn tcp(report: &mut Report, address: &Address) {
    let targets = resolve(report, address);
    let Some(first) = targets.first() else { return };
    let ip = first.ip();
    if targets.iter().all(lacks_zone) {
        let text = format!("{ip} is link-local, and names no interface");
        let fix = format!("write it as [{ip}%INTERFACE]; `ip -6 address` lists them");
        return report.flaw(Level::Failure, "route", text, fix);
    }
    let found = source_for(first).or_else(|cause| {
        targets[1..].iter().find_map(|target| source_for(target).ok()).ok_or(cause)
    });
    match found {
        Ok(text) => report.ok("route", text),
        Err(cause) => {
            let fix = format!(
                "see `ip route get {ip}`, and add one with `sudo ip route add {ip} via GATEWAY`"
            );
            report.flaw(
                Level::Failure,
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

/// Asks the routing table: connecting a UDP socket sends nothing.
fn source_for(target: &SocketAddr) -> io::Result<String> {
    let socket = match target {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(target)?;
    Ok(format!("{} is reached from {}", target.ip(), socket.local_addr()?.ip()))
}

pub(super) fn shm(report: &mut Report, address: Option<&Address>) {
    let sealed = memfd_create("ringway-doctor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .and_then(|file| fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::FUTURE_WRITE));
    match sealed {
        Ok(()) => report.ok("shared memory", "sealed memory files work"),
        Err(cause) => report.flaw(
            Level::Failure,
            "shared memory",
            format_args!("cannot make a sealed memory file: {cause}"),
            "`uname -r` must show Linux 5.1 or later, and a seccomp profile must allow memfd_create",
        ),
    }
    limits::file_size(report);
    let rest = address.and_then(|address| address.as_str().strip_prefix("shm://"));
    if let Some(path) = rest.filter(|rest| rest.starts_with('/')) {
        match socket_file(Path::new(path)) {
            Ok(text) => report.ok("socket file", text),
            Err((text, fix)) => report.flaw(Level::Failure, "socket file", text, fix),
        }
    }
}

/// What can be done at the path, or else the flaw and its fix.
fn socket_file(path: &Path) -> Result<String, (String, String)> {
    let folder = path.parent().unwrap_or(path);
    let (file, parent) = (path.display(), folder.display());
    let writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    match fs::metadata(path) {
        Ok(found) if !found.file_type().is_socket() => Err((
            format!("{file} is not a socket"),
            format!("choose another path; see `ls -ld {file}`"),
        )),
        Ok(_) if writable(path) => {
            Ok(format!("this user may connect to {file}, if it has a listener"))
        }
        Ok(_) => Err((
            format!("this user may not connect to {file}"),
            format!("run `sudo setfacl -m u:$USER:rw {file}`"),
        )),
        Err(_) if !folder.is_dir() => Err((
            format!("the folder {parent} is missing or hidden"),
            format!("run `mkdir -p {parent}`"),
        )),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err((
            format!("cannot look at {file}: {cause}"),
            format!("choose another path; see `namei -l {file}`"),
        )),
        Err(_) if writable(folder) => {
            Ok(format!("nobody listens at {file} yet, and this user may"))
        }
        Err(_) => Err((
            format!("nobody listens at {file}, and this user may not write to {parent}"),
            format!(
                "start the listener, listen in another folder, or run `sudo setfacl -m u:$USER:rwx {parent}`"
            ),
        )),
    }
}
