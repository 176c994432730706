//! The device, port, GID and vector of a connection: chosen, checked and reported.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use ringway_verbs_sys as ffi;

use crate::backend::RdmaInfo;
use crate::background::{Task, TaskHandle, TaskStatus, next_tick};
use crate::config::{Config, Vector};
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::fabric::{self, PortState, RoceVersion};
use crate::sys::linux::poll::WaitSet;
use crate::sys::linux::process::{ForkGeneration, PerProcess, unique};
use crate::sys::lock;
use crate::sys::verbs::cm::{self, CmId, ReadDepths};
use crate::sys::verbs::device::{BorrowedContext, DeviceContext};
use crate::sys::verbs::qp::QueuePair;
use crate::sys::verbs::removal::{may_have_removed_devices, release_removed_devices};
use crate::wire::handshake::RdmaMode;

/// How often to check for removed devices that librdmacm holds open although we have no id on them. No
/// event reports those, and their removal blocks until `release_removed_devices` has run.
pub(crate) const RESCAN: Duration = Duration::from_secs(2);

struct RescanTask;

impl Task for RescanTask {
    fn run(&mut self, _: &mut WaitSet) -> TaskStatus {
        if may_have_removed_devices() {
            release_removed_devices();
        }
        TaskStatus::Wait(next_tick(RESCAN))
    }
}

/// A new rdma_cm id. `about` is the address that an error should be explained for.
pub(crate) fn new_id(about: IpAddr) -> Result<CmId> {
    static RESCANNING: PerProcess<bool> = PerProcess::new();
    static FIRST_USER: OnceLock<ForkGeneration> = OnceLock::new();
    if !FIRST_USER.get_or_init(ForkGeneration::current).is_current() {
        // librdmacm would hand out the parent's device context, whose doorbell is not ours.
        let text = "the parent process used RDMA before the fork, so this one cannot; fork before \
            the first RDMA call, or exec";
        return Err(Error::new(ErrorKind::Forked, text));
    }
    let id =
        CmId::new(cm::load()?).map_err(|cause| explain("create an rdma_cm id", about, cause))?;
    let mut rescanning = lock(RESCANNING.get());
    if !*rescanning {
        TaskHandle::new()?.start(RescanTask);
        *rescanning = true;
    }
    Ok(id)
}

/// The error for a failed rdma_cm call. One `errno` stands for many causes there, so `fabric` examines the
/// machine to find the real one.
pub(crate) fn explain(action: &str, about: IpAddr, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        // An event for a device that librdmacm cannot open has status -1, which reads as EPERM.
        Some(libc::ENODEV | libc::ENOENT | libc::EACCES | libc::EPERM | libc::EADDRNOTAVAIL) => {
            fabric::explain_no_device(Some(about).filter(|about| !about.is_unspecified()))
        }
        _ => Error::os(action, cause),
    }
}

pub(crate) fn refuse_loopback(address: SocketAddr) -> Result<()> {
    if !address.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let text = "RDMA does not run over loopback, and a listener there would be open to every host; \
        use the address of an RDMA interface (see `ringway devices`), or shm:// on one host";
    Err(Error::new(ErrorKind::InvalidInput, text))
}

/// The IP addresses of the active ports of `device`, or of all devices.
pub(crate) fn own_addresses(device: Option<&str>) -> Result<Vec<IpAddr>> {
    let mut devices = fabric::devices()?;
    let names: Vec<_> = devices.iter().map(|device| device.name().to_owned()).collect();
    if let Some(name) = device {
        devices.retain(|device| device.name() == name);
        if devices.is_empty() {
            let text = format!("there is no RDMA device {name:?}; this machine has {names:?}");
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
    }
    let ports = devices.iter().flat_map(|device| device.ports());
    let active = ports.filter(|port| port.state() == PortState::Active);
    let addresses = active.flat_map(|port| {
        // A RoCE GID holds an IP address, which counts even if no visible interface has it.
        let roce = port.gids().iter().filter(|gid| gid.network().roce_version().is_some());
        port.addresses().map(|(_, address)| address).chain(roce.map(|gid| gid.address()))
    });
    Ok(addresses.collect())
}

/// A local address on `device`, or on any device, with the IP version and the scope of `like`.
pub(crate) fn own_address(device: Option<&str>, like: IpAddr) -> Result<Option<IpAddr>> {
    let scope = |address: IpAddr| match address {
        IpAddr::V4(_) => None,
        IpAddr::V6(address) => Some(address.is_unicast_link_local()),
    };
    let addresses =
        own_addresses(device)?.into_iter().filter(|&address| scope(address) == scope(like));
    Ok(addresses.min_by_key(|&address| distance(address, like)))
}

/// The longer the prefix that two addresses share, the smaller this is, and the likelier they are on one network.
pub(crate) fn distance(one: IpAddr, other: IpAddr) -> u128 {
    let bits = |address: IpAddr| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    bits(one) ^ bits(other)
}

/// The device that rdma_cm has given `id`, if it is supported and `config` allows it.
pub(crate) fn check_device<'a>(id: &'a CmId, config: &Config) -> Result<BorrowedContext<'a>> {
    let unavailable = |text: String| Err(Error::new(ErrorKind::Unavailable, text));
    let Some((device, _)) = id.device() else { return Err(fabric::explain_no_device(None)) };
    match (device.name(), &config.device) {
        (name, _) if device.is_iwarp() => {
            unavailable(format!("{name} is an iWARP device, which is not supported; use tcp://"))
        }
        (name, Some(wanted)) if name != *wanted => unavailable(format!(
            "the address leads to {name}, and Config::device asks for {wanted}; use an address of \
             that device, or set Config::source to one"
        )),
        _ => Ok(device),
    }
}

/// The bytes of an `IBV_MTU_*` value.
fn mtu_bytes(mtu: u32) -> u32 {
    128 << mtu.min(5)
}

/// On RoCE a client takes the path's MTU from its own port, and nothing checks that ours carries it.
/// The connection would come up, and die at its first long message.
pub(crate) fn check_mtu(request: &CmId) -> Result<()> {
    let Some((device, port)) = request.device() else { return Ok(()) };
    let Some(theirs) = request.path_mtu() else { return Ok(()) };
    let ours = mtu_bytes(device.port(port)?.active_mtu);
    let theirs = mtu_bytes(theirs);
    if theirs <= ours {
        return Ok(());
    }
    let text = format!(
        "the RDMA MTU is {theirs} at the client but {ours} at the listener; give both interfaces \
         the same MTU"
    );
    Err(Error::new(ErrorKind::Unavailable, text))
}

/// The traffic class that a RoCE client has chosen for both directions. `None` on InfiniBand, whose
/// requests do not show it, and if the client has given up.
pub(crate) fn requested_traffic_class(request: &CmId) -> Option<u8> {
    let (device, port) = request.device()?;
    let is_roce = device.port(port).ok()?.link_layer == ffi::IBV_LINK_LAYER_ETHERNET;
    Some(request.path().ok().filter(|_| is_roce)?.ah_attr.grh.traffic_class)
}

/// Records the read depths in the peer's request or acceptance, or fails if they rule out large messages.
pub(crate) fn accept_peer_reads(id: &CmId, reads: ReadDepths) -> Result<()> {
    if !reads.allow_reads() {
        return Err(Error::protocol("a read depth of 0"));
    }
    id.record_peer_reads(reads);
    Ok(())
}

pub(crate) fn choose_vector(device: &DeviceContext, config: &Config) -> Result<u32> {
    // The start is random, or the first connections of all processes would share one interrupt. It orders
    // nothing, so accesses are relaxed.
    static NEXT_VECTOR: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(unique() as u32 / 2));
    let count = device.completion_vectors().max(1);
    match &config.vector {
        Vector::Any => Ok(NEXT_VECTOR.fetch_add(1, Ordering::Relaxed) % count),
        Vector::ForCore { cores, index } => {
            Ok(fabric::vector_for_core(&device.name(), count, cores, *index))
        }
        &Vector::Fixed(vector) if vector < count => Ok(vector),
        Vector::Fixed(vector) => Err(Error::invalid(format_args!(
            "Config::completion_vector is {vector}, and {} has vectors 0 to {}",
            device.name(),
            count - 1
        ))),
    }
}

/// The path that a connected queue pair uses, or an error if `config` requires another RoCE version.
pub(crate) fn describe(
    id: &CmId,
    qp: &QueuePair,
    mode: RdmaMode,
    vector: u32,
    config: &Config,
) -> Result<RdmaInfo> {
    let (device, port) = id.device().expect("a connected id has a device");
    // rdma_cm is asked first, since some drivers, the E810's among them, do not report a queue pair's path.
    // But rdma_cm has forgotten the path if the peer has disconnected already, and such a connection must
    // still be set up so that its messages can be read.
    let path = id.path().or_else(|_| qp.path())?;
    let gid = fabric::gid_at(&device, port, path.ah_attr.grh.sgid_index.into())?;
    let info = RdmaInfo {
        mode,
        device: device.name(),
        port,
        roce_version: gid.as_ref().and_then(|gid| gid.network().roce_version()),
        gid,
        completion_vector: vector,
        mtu: mtu_bytes(path.path_mtu),
        traffic_class: path.ah_attr.grh.traffic_class,
        max_inline: qp.max_inline(),
    };
    check_version(&device, port, info.roce_version, config)?;
    Ok(info)
}

/// Checks a request's RoCE version while the client can still be told why it is refused.
pub(crate) fn check_request(request: &CmId, config: &Config) -> Result<()> {
    if config.roce_version.is_none() {
        return Ok(());
    }
    let Some((device, port)) = request.device() else { return Ok(()) };
    let path = request.path().cannot("examine the request's path")?;
    let gid = fabric::gid_at(&device, port, path.ah_attr.grh.sgid_index.into())?;
    check_version(&device, port, gid.and_then(|gid| gid.network().roce_version()), config)
}

fn check_version(
    device: &DeviceContext,
    port: u8,
    used: Option<RoceVersion>,
    config: &Config,
) -> Result<()> {
    let Some(wanted) = config.roce_version.filter(|&wanted| used != Some(wanted)) else {
        return Ok(());
    };
    let device = device.name();
    let mode = if wanted == RoceVersion::V1 { "IB/RoCE v1" } else { "RoCE v2" };
    // A refused client is shown only the first hundred bytes or so.
    let text = match used {
        None => format!("{wanted} is required, and port {port} of {device} is InfiniBand"),
        Some(used) => format!(
            "{wanted} is required, and the connecting host's rdma_cm setting default_roce_mode \
             chose {used}. That holds for a whole port: if the port has the other version (see \
             `ringway devices`), run there `mkdir -p /sys/kernel/config/rdma_cm/{device} && echo \
             '{mode}' > /sys/kernel/config/rdma_cm/{device}/ports/{port}/default_roce_mode`"
        ),
    };
    Err(Error::new(ErrorKind::Unavailable, text))
}
