//! GIDs, the addresses of a port. The network is derived from a GID's type and value on each
//! call, so the two can never disagree.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ringway_verbs_sys::*;

use super::system::System;
use crate::error::Result;
use crate::sys::verbs::device::{DeviceContext, interface_name};

/// A version of RDMA over Converged Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum RoceVersion {
    /// Directly over Ethernet. This version does not cross routers.
    V1,
    /// Over UDP port 4791.
    V2,
}

impl RoceVersion {
    /// Parses the kernel's name for a GID type.
    pub(super) fn from_kernel(name: &str) -> Option<Self> {
        match name {
            "IB/RoCE v1" => Some(Self::V1),
            "RoCE v2" => Some(Self::V2),
            _ => None,
        }
    }
}

impl fmt::Display for RoceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V1 => "RoCE v1",
            Self::V2 => "RoCE v2",
        })
    }
}

/// What the packets of a [`Gid`] travel over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Network {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE v1, whatever address the GID was made from.
    RoceV1,
    /// RoCE v2 over IPv4.
    RoceV2Ipv4,
    /// RoCE v2 over IPv6.
    RoceV2Ipv6,
}

impl Network {
    /// The RoCE version. `None` for InfiniBand.
    pub fn roce_version(self) -> Option<RoceVersion> {
        match self {
            Self::InfiniBand => None,
            Self::RoceV1 => Some(RoceVersion::V1),
            Self::RoceV2Ipv4 | Self::RoceV2Ipv6 => Some(RoceVersion::V2),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2Ipv4 => "RoCE v2 over IPv4",
            Self::RoceV2Ipv6 => "RoCE v2 over IPv6",
        })
    }
}

/// One entry of a port's GID table. It displays as its address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gid {
    pub(super) index: u32,
    pub(super) value: Ipv6Addr,
    /// The entry's type. `None` means InfiniBand.
    pub(super) version: Option<RoceVersion>,
    pub(super) interface: Option<String>,
}

impl Gid {
    /// The slot in the table. It differs between hosts, and changes as addresses are added and
    /// removed.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The 16 bytes, in network order.
    pub fn octets(&self) -> [u8; 16] {
        self.value.octets()
    }

    /// The GID as an address: IPv4 if it is IPv4-mapped, else IPv6. On RoCE this is an address
    /// of the [`interface`](Self::interface); an InfiniBand GID only looks like one.
    pub fn address(&self) -> IpAddr {
        self.value.to_canonical()
    }

    /// The network interface that a RoCE GID belongs to.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }

    /// What this GID's packets travel over.
    pub fn network(&self) -> Network {
        match (self.version, self.address()) {
            (None, _) => Network::InfiniBand,
            (Some(RoceVersion::V1), _) => Network::RoceV1,
            (Some(RoceVersion::V2), IpAddr::V4(_)) => Network::RoceV2Ipv4,
            (Some(RoceVersion::V2), IpAddr::V6(_)) => Network::RoceV2Ipv6,
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.address(), f)
    }
}

/// A port's GIDs, without the empty slots. This asks the kernel once for each slot, and a table may
/// have 1,024.
pub(super) fn read_gids(context: &DeviceContext, port: u8) -> Result<Vec<Gid>> {
    let slots = context.port(port)?.gid_tbl_len.max(0) as u32;
    (0..slots).filter_map(|index| gid_at(context, port, index).transpose()).collect()
}

/// One slot of a port's table, or `None` if the slot is empty.
pub(crate) fn gid_at(context: &DeviceContext, port: u8, index: u32) -> Result<Option<Gid>> {
    let sysfs_attribute = |name: &str| {
        System::real().port_file(&context.name(), port, &format!("gid_attrs/{name}/{index}"))
    };
    let type_in_sysfs = || {
        if context.port(port).ok()?.link_layer != IBV_LINK_LAYER_ETHERNET {
            return Some(IBV_GID_TYPE_IB);
        }
        match sysfs_attribute("types").and_then(|name| RoceVersion::from_kernel(&name)) {
            Some(RoceVersion::V2) => Some(IBV_GID_TYPE_ROCE_V2),
            // Kernels that show no type know only version 1.
            Some(RoceVersion::V1) | None => Some(IBV_GID_TYPE_ROCE_V1),
        }
    };
    let Some(entry) = context.gid(port, index, type_in_sysfs)? else { return Ok(None) };
    let version = match entry.gid_type {
        IBV_GID_TYPE_IB => None,
        IBV_GID_TYPE_ROCE_V1 => Some(RoceVersion::V1),
        IBV_GID_TYPE_ROCE_V2 => Some(RoceVersion::V2),
        // A type that this release does not know, and that no connection can use.
        _ => return Ok(None),
    };
    let interface = interface_name(entry.ndev_ifindex).or_else(|| sysfs_attribute("ndevs"));
    Ok(Some(Gid { index, value: entry.gid.raw.into(), version, interface }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_network_follows_from_type_and_value() {
        for (version, value, network, shown) in [
            (None, "fe80::2:c903:1:2", Network::InfiniBand, "fe80::2:c903:1:2"),
            (Some(RoceVersion::V1), "::ffff:192.0.2.1", Network::RoceV1, "192.0.2.1"),
            (Some(RoceVersion::V2), "::ffff:192.0.2.1", Network::RoceV2Ipv4, "192.0.2.1"),
            (Some(RoceVersion::V2), "2001:db8::1", Network::RoceV2Ipv6, "2001:db8::1"),
            (Some(RoceVersion::V2), "::c000:201", Network::RoceV2Ipv6, "::c000:201"),
        ] {
            let gid = Gid { index: 0, value: value.parse().unwrap(), version, interface: None };
            assert_eq!((gid.network(), gid.to_string().as_str()), (network, shown));
            assert_eq!(gid.network().roce_version(), version);
        }
    }
}
