//! A snapshot of one port. Taking it never opens the port's issm file, which would set IsSM.

use std::fmt;
use std::net::IpAddr;

use ringway_verbs_sys::*;

use super::gid::{Gid, RoceVersion, read_gids};
use super::system::System;
use crate::error::Result;
use crate::sys::verbs::device::DeviceContext;

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, and waits for a subnet manager.
    Initializing,
    /// A subnet manager is bringing the port up.
    Armed,
    /// The port carries data.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Armed => "armed",
            Self::Active => "active",
        })
    }
}

/// The kind of link that a port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Native InfiniBand.
    InfiniBand,
    /// Ethernet: RoCE or iWARP.
    Ethernet,
    /// Neither of those, as on AWS EFA. `rdma://` cannot use such a port.
    Unspecified,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "Ethernet",
            Self::Unspecified => "unspecified",
        })
    }
}

/// A port's capability mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortCapabilities(u32);

/// Pairs each constant with its name.
macro_rules! with_names {
    ($($flag:ident),* $(,)?) => { [$(($flag, stringify!($flag))),*] };
}

impl PortCapabilities {
    /// The mask, as `ibv_devinfo -v` prints it.
    pub fn bits(self) -> u32 {
        self.0
    }

    /// The bits that are set, by their verbs names without `IBV_PORT_`, such as `CM_SUP`.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let flags = with_names![
            IBV_PORT_SM,
            IBV_PORT_NOTICE_SUP,
            IBV_PORT_TRAP_SUP,
            IBV_PORT_OPT_IPD_SUP,
            IBV_PORT_AUTO_MIGR_SUP,
            IBV_PORT_SL_MAP_SUP,
            IBV_PORT_MKEY_NVRAM,
            IBV_PORT_PKEY_NVRAM,
            IBV_PORT_LED_INFO_SUP,
            IBV_PORT_SYS_IMAGE_GUID_SUP,
            IBV_PORT_PKEY_SW_EXT_PORT_TRAP_SUP,
            IBV_PORT_EXTENDED_SPEEDS_SUP,
            IBV_PORT_CAP_MASK2_SUP,
            IBV_PORT_CM_SUP,
            IBV_PORT_SNMP_TUNNEL_SUP,
            IBV_PORT_REINIT_SUP,
            IBV_PORT_DEVICE_MGMT_SUP,
            IBV_PORT_VENDOR_CLASS_SUP,
            IBV_PORT_DR_NOTICE_SUP,
            IBV_PORT_CAP_MASK_NOTICE_SUP,
            IBV_PORT_BOOT_MGMT_SUP,
            IBV_PORT_LINK_LATENCY_SUP,
            IBV_PORT_CLIENT_REG_SUP,
            IBV_PORT_IP_BASED_GIDS,
        ];
        let set = flags.into_iter().filter(move |(bit, _)| self.0 & bit != 0);
        set.map(|(_, name)| name.trim_start_matches("IBV_PORT_"))
    }
}

/// What an InfiniBand port knows of its subnet manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubnetManager {
    lid: Option<u16>,
    reachable: bool,
    is_sm: bool,
}

impl SubnetManager {
    /// Whether a manager has configured the port since its link last came up.
    ///
    /// No packet is sent to find out. A subnet goes on working after its manager dies, and the
    /// result stays `true`; new connections then time out while resolving their route.
    pub fn is_reachable(&self) -> bool {
        self.reachable
    }

    /// The LID of the master manager, as last reported. It is this port's own if the master runs here.
    pub fn lid(&self) -> Option<u16> {
        self.lid
    }

    /// Whether IsSM is set: a manager, master or standby, runs on this very port.
    pub fn is_sm(&self) -> bool {
        self.is_sm
    }
}

/// A snapshot of one port of a [`Device`](super::Device).
#[derive(Clone, Debug)]
pub struct Port {
    pub(super) number: u8,
    pub(super) attr: ibv_port_attr,
    pub(super) rate: Option<u64>,
    pub(super) gids: Vec<Gid>,
    /// The IP addresses of the port, each paired with the name of its interface.
    pub(super) addresses: Vec<(String, IpAddr)>,
    /// The port's `default_roce_mode` in configfs, if it is set.
    pub(super) chosen_version: Option<RoceVersion>,
}

impl Port {
    /// `addresses` lists the IP addresses of all interfaces. The port keeps those that match its
    /// GIDs.
    pub(super) fn read(
        system: &System,
        context: &DeviceContext,
        number: u8,
        addresses: &[(String, IpAddr)],
    ) -> Result<Self> {
        let device = context.name();
        let mut attr = context.port(number)?;
        let has_infiniband_transport = context.has_infiniband_transport();
        // Old InfiniBand drivers leave the link layer unspecified.
        if has_infiniband_transport && attr.link_layer == IBV_LINK_LAYER_UNSPECIFIED {
            attr.link_layer = IBV_LINK_LAYER_INFINIBAND;
        }
        // On iWARP and EFA the table holds another kind of address, under a type that means nothing.
        let gids = if has_infiniband_transport { read_gids(context, number)? } else { Vec::new() };
        let mode_path =
            format!("sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_mode");
        let is_on_this_port = |(interface, ip): &&(String, IpAddr)| {
            gids.iter().any(|gid| gid_matches_address(system, gid, interface, *ip))
        };
        Ok(Self {
            number,
            attr,
            // Verbs caps the speed code at what fits a byte, so the rate in sysfs is preferred.
            rate: system
                .port_file(&device, number, "rate")
                .and_then(|text| parse_rate(&text))
                .or_else(|| rate_from_attributes(&attr)),
            addresses: addresses.iter().filter(is_on_this_port).cloned().collect(),
            chosen_version: system.read(mode_path).and_then(|name| RoceVersion::from_kernel(&name)),
            gids,
        })
    }

    /// The port's number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The port's logical state.
    pub fn state(&self) -> PortState {
        match self.attr.state {
            IBV_PORT_INIT => PortState::Initializing,
            IBV_PORT_ARMED => PortState::Armed,
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            _ => PortState::Down,
        }
    }

    /// The kind of link that the port is attached to.
    pub fn link_layer(&self) -> LinkLayer {
        match self.attr.link_layer {
            IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            IBV_LINK_LAYER_INFINIBAND => LinkLayer::InfiniBand,
            _ => LinkLayer::Unspecified,
        }
    }

    /// The payload bytes in one packet: 256 to 4,096. On RoCE it follows the interface's MTU.
    pub fn mtu(&self) -> u32 {
        mtu_bytes(self.attr.active_mtu)
    }

    /// The largest [`mtu`](Self::mtu) that the port could have.
    pub fn max_mtu(&self) -> u32 {
        mtu_bytes(self.attr.max_mtu)
    }

    /// The link's rate in bits per second, if the driver reports it. Software devices report an
    /// invented rate.
    pub fn rate(&self) -> Option<u64> {
        self.rate
    }

    /// The most bytes that one work request can move.
    pub fn max_transfer(&self) -> u32 {
        self.attr.max_msg_sz
    }

    /// The capability flags.
    pub fn capabilities(&self) -> PortCapabilities {
        PortCapabilities(self.attr.port_cap_flags)
    }

    /// The port's LID. `None` on Ethernet, and until a subnet manager has assigned one.
    pub fn lid(&self) -> Option<u16> {
        match self.link_layer() {
            LinkLayer::InfiniBand => unicast_lid(self.attr.lid),
            LinkLayer::Ethernet | LinkLayer::Unspecified => None,
        }
    }

    /// What the port knows of its subnet manager. `None` on Ethernet, which has none.
    pub fn subnet_manager(&self) -> Option<SubnetManager> {
        if self.link_layer() != LinkLayer::InfiniBand {
            return None;
        }
        let lid = unicast_lid(self.attr.sm_lid);
        Some(SubnetManager {
            lid,
            reachable: lid.is_some()
                && matches!(self.state(), PortState::Armed | PortState::Active),
            is_sm: self.attr.port_cap_flags & IBV_PORT_SM != 0,
        })
    }

    /// The GIDs that this network namespace can see, in order of index, without the empty slots.
    pub fn gids(&self) -> &[Gid] {
        &self.gids
    }

    /// The IP addresses that an `rdma://` listener on this port can have, each paired with the name
    /// of its interface. On InfiniBand they are those of the IPoIB interfaces.
    pub fn addresses(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.addresses.iter().map(|(interface, ip)| (interface.as_str(), *ip))
    }

    /// Whether the port has a GID of that version. The kernel makes a GID of each version that the
    /// port supports, even for an interface with no address.
    pub fn supports(&self, version: RoceVersion) -> bool {
        self.gids.iter().any(|gid| gid.version == Some(version))
    }

    /// The versions that the port [`supports`](Self::supports), oldest first.
    pub fn roce_versions(&self) -> impl Iterator<Item = RoceVersion> {
        [RoceVersion::V1, RoceVersion::V2].into_iter().filter(|&version| self.supports(version))
    }

    /// The version that connections from this port get: the `default_roce_mode` in configfs, or
    /// else the newest that is supported. A route through a gateway always gets version 2.
    pub fn default_roce_version(&self) -> Option<RoceVersion> {
        let newest = self.roce_versions().last()?;
        Some(self.chosen_version.unwrap_or(newest))
    }
}

/// Whether `gid` belongs to the address `ip` on `interface`.
fn gid_matches_address(system: &System, gid: &Gid, interface: &str, ip: IpAddr) -> bool {
    if gid.version.is_some() {
        return gid.address() == ip && gid.interface().is_none_or(|name| name == interface);
    }
    // An IPoIB hardware address has 20 bytes, and ends with the port's GUID (RFC 4391).
    let text = system.read(format!("sys/class/net/{interface}/address")).unwrap_or_default();
    let bytes: Vec<_> = text.split(':').filter_map(|b| u8::from_str_radix(b, 16).ok()).collect();
    bytes.len() == 20 && bytes[12..] == gid.octets()[8..]
}

/// LID 0 is unassigned, and those from 0xc000 up are for multicast.
fn unicast_lid(lid: u16) -> Option<u16> {
    (1..0xc000).contains(&lid).then_some(lid)
}

/// The codes of `ibv_mtu` run from 1 for 256 bytes, and double with each step.
fn mtu_bytes(code: u32) -> u32 {
    128 << code.clamp(IBV_MTU_256, IBV_MTU_4096)
}

/// Parses text such as "2.5 Gb/sec (1X SDR)".
fn parse_rate(text: &str) -> Option<u64> {
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    (gigabits > 0.0).then_some((gigabits * 1e9) as u64)
}

/// The number of lanes times the speed of one lane. InfiniBand's PortInfo gives each as a single
/// bit, whose position indexes the tables here.
fn rate_from_attributes(attr: &ibv_port_attr) -> Option<u64> {
    let lanes = [1, 4, 8, 12, 2].get(attr.active_width.checked_ilog2()? as usize)?;
    let megabits = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    Some(lanes * megabits[attr.active_speed.checked_ilog2()? as usize] * 1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::system::fake::FakeSystem;

    #[test]
    fn rates_come_from_sysfs_text_or_from_width_and_speed() {
        assert_eq!(parse_rate("2.5 Gb/sec (1X SDR)"), Some(2_500_000_000));
        assert_eq!(parse_rate("0 GB/sec"), None);
        for (active_width, active_speed, gigabits) in [
            (2, 32, Some(100)),
            (16, 64, Some(100)),
            (2, 16, Some(56)),
            (0, 1, None),
            (32, 1, None),
        ] {
            let attr = ibv_port_attr { active_width, active_speed, ..Default::default() };
            assert_eq!(rate_from_attributes(&attr), gigabits.map(|rate: u64| rate * 1_000_000_000));
        }
    }

    #[test]
    fn an_ipoib_interface_is_matched_by_its_guid_and_not_by_its_name() {
        let system = FakeSystem::new();
        let prefix = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:00";
        system.write("sys/class/net/fast/address", format!("{prefix}:02"));
        system.write("sys/class/net/ib0/address", format!("{prefix}:03"));
        system.write("sys/class/net/ib1/address", "c9:03:00:01:00:02");
        let value = "fe80::2:c903:1:2".parse().unwrap();
        let gid = Gid { index: 0, value, version: None, interface: None };
        let found = ["fast", "ib0", "ib1"]
            .map(|name| gid_matches_address(&system, &gid, name, [192, 0, 2, 1].into()));
        assert_eq!(found, [true, false, false]);
    }
}
