//! What kind of card to model. The limits follow the drivers' sources and the vendors' usual
//! values; none was read from a card.

use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use ringway_verbs_sys::*;

/// A kind of card. Start from a constructor and change fields as needed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The start of the device's name. An underscore and a number unique in the process follow.
    pub driver: &'static str,
    /// What `ibdev_path` and `dev_path` start with, for tests with a stand-in sysfs tree.
    pub sysfs: PathBuf,
    /// An `IBV_TRANSPORT_*` value. rdma_cm sees only the cards with `IBV_TRANSPORT_IB`.
    pub transport: i32,
    /// The PCI vendor.
    pub vendor_id: u32,
    /// The PCI device.
    pub vendor_part_id: u32,
    /// The number of completion vectors.
    pub comp_vectors: u32,
    /// The most QPs at a time.
    pub max_qp: u32,
    /// The deepest send or receive queue.
    pub max_qp_wr: u32,
    /// The most scatter/gather entries in a work request.
    pub max_sge: u32,
    /// The most inline bytes. No verb reports this limit.
    pub max_inline: u32,
    /// The `errno` for an inline size over the limit. With 0, `errno` stays as it was.
    pub inline_errno: i32,
    /// How the provider sizes a QP's queues.
    pub queue_layout: QueueLayout,
    /// The most CQs at a time.
    pub max_cq: u32,
    /// The deepest CQ.
    pub max_cqe: u32,
    /// The most regions at a time.
    pub max_mr: u32,
    /// The largest region.
    pub max_mr_size: u64,
    /// The most protection domains at a time.
    pub max_pd: u32,
    /// The most RDMA reads in flight on a QP, in each direction.
    pub max_reads: u8,
    /// The longest message.
    pub max_message: u32,
    /// Whether a request posted to a failed QP is flushed only if `qp->state` shows the failure.
    pub flushes_by_cached_state: bool,
    /// Whether `ibv_query_qp` fills in the path.
    pub reports_path: bool,
    /// The exponent of the acknowledgement time-out, if the card ignores the one that it is given.
    pub own_ack_timeout: Option<u8>,
    /// The ports, of which the first is port 1.
    pub ports: Vec<Port>,
}

/// How a provider sizes the entries of a send queue. Each queue is then rounded up to a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLayout {
    /// As mlx5. An entry has a header of 192 bytes, or of 32 if the QP names its operations. It is rounded
    /// up to a multiple of 64, and the inline size grows to fill it.
    Mlx5,
    /// Every entry has 128 bytes, and a QP cannot name its operations.
    Fixed,
}

impl Profile {
    /// Like a ConnectX-5 on 100 Gb/s Ethernet, with RoCE v1 and v2.
    pub fn connectx_roce() -> Self {
        Self {
            driver: "mlx5",
            sysfs: "/sys".into(),
            transport: IBV_TRANSPORT_IB,
            vendor_id: 0x02c9,
            vendor_part_id: 4119,
            comp_vectors: 8,
            max_qp: 1 << 17,
            max_qp_wr: 1 << 15,
            max_sge: 30,
            max_inline: 828,
            inline_errno: libc::EINVAL,
            queue_layout: QueueLayout::Mlx5,
            max_cq: 1 << 24,
            max_cqe: (1 << 22) - 1,
            max_mr: 1 << 24,
            max_mr_size: u64::MAX,
            max_pd: 1 << 23,
            max_reads: 16,
            max_message: 1 << 30,
            flushes_by_cached_state: false,
            reports_path: true,
            own_ack_timeout: None,
            ports: vec![Port::roce()],
        }
    }

    /// Like a ConnectX-5 on EDR InfiniBand, with a subnet manager elsewhere.
    pub fn connectx_infiniband() -> Self {
        Self { ports: vec![Port::infiniband()], ..Self::connectx_roce() }
    }

    /// Like an Intel E810 in RoCE mode: v2 only, and little inline data. The real card also has an
    /// [`own_ack_timeout`](Self::own_ack_timeout), whose length its driver does not show.
    pub fn e810() -> Self {
        Self {
            driver: "irdma",
            vendor_id: 0x8086,
            vendor_part_id: 0x1592,
            comp_vectors: 4,
            max_sge: 13,
            max_inline: 101,
            queue_layout: QueueLayout::Fixed,
            max_cqe: (1 << 20) - 1,
            max_reads: 127,
            flushes_by_cached_state: true,
            reports_path: false,
            ports: vec![Port { roce_v1: false, gid_table_len: 32, ..Port::roce() }],
            ..Self::connectx_roce()
        }
    }

    /// Like a Broadcom NetXtreme-E, whose provider refuses an inline size without setting `errno`.
    pub fn broadcom() -> Self {
        Self {
            driver: "bnxt_re",
            vendor_id: 0x14e4,
            vendor_part_id: 0x1750,
            max_sge: 6,
            max_inline: 96,
            inline_errno: 0,
            queue_layout: QueueLayout::Fixed,
            max_reads: 126,
            ..Self::connectx_roce()
        }
    }

    /// Like an AWS Elastic Fabric Adapter. It can be listed and queried, and rdma_cm does not see it.
    pub fn efa() -> Self {
        let port = Port {
            link_layer: IBV_LINK_LAYER_UNSPECIFIED,
            capabilities: 0,
            lid: 0,
            sm_lid: 0,
            gid_table_len: 1,
            ..Port::infiniband()
        };
        Self {
            driver: "efa",
            transport: IBV_TRANSPORT_UNSPECIFIED,
            vendor_id: 0x1d0f,
            vendor_part_id: 0xefa1,
            max_reads: 0,
            ports: vec![port],
            ..Self::connectx_roce()
        }
    }

    /// The profiles that every scenario runs on.
    pub fn all() -> [Self; 3] {
        [Self::connectx_roce(), Self::connectx_infiniband(), Self::e810()]
    }
}

/// One port. It has an IPv4 and an IPv6 address, from which its GID table follows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// An `IBV_LINK_LAYER_*` value.
    pub link_layer: u8,
    /// An `IBV_PORT_*` state. Only an active port carries traffic.
    pub state: u32,
    /// The active MTU, an `IBV_MTU_*` value.
    pub mtu: u32,
    /// `active_width`, as verbs encodes it.
    pub width: u8,
    /// `active_speed`, as verbs encodes it.
    pub speed: u8,
    /// The capability flags, such as `IBV_PORT_SM`.
    pub capabilities: u32,
    /// The port's own LID.
    pub lid: u16,
    /// The subnet manager's LID.
    pub sm_lid: u16,
    /// Whether an Ethernet port has RoCE v1 entries.
    pub roce_v1: bool,
    /// Whether an Ethernet port has RoCE v2 entries.
    pub roce_v2: bool,
    /// Whether connections from here use v1 although v2 is there, as `default_roce_mode` can say.
    pub prefers_v1: bool,
    /// The size of the GID table.
    pub gid_table_len: u32,
    /// How many empty entries come before those of each IP address.
    pub gid_holes: u32,
    /// The interface index in RoCE entries.
    pub ifindex: u32,
}

impl Port {
    /// An active Ethernet port with both RoCE versions. Its interface is number 1, which exists on
    /// every machine.
    pub fn roce() -> Self {
        Self {
            link_layer: IBV_LINK_LAYER_ETHERNET,
            state: IBV_PORT_ACTIVE,
            mtu: IBV_MTU_1024,
            width: 2,
            speed: 32,
            capabilities: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            lid: 0,
            sm_lid: 0,
            roce_v1: true,
            roce_v2: true,
            prefers_v1: false,
            gid_table_len: 255,
            gid_holes: 0,
            ifindex: 1,
        }
    }

    /// An active InfiniBand port with LID 2, whose subnet manager has LID 1.
    pub fn infiniband() -> Self {
        Self {
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            mtu: IBV_MTU_4096,
            capabilities: IBV_PORT_CM_SUP | IBV_PORT_CLIENT_REG_SUP | IBV_PORT_EXTENDED_SPEEDS_SUP,
            lid: 2,
            sm_lid: 1,
            roce_v1: false,
            roce_v2: false,
            gid_table_len: 8,
            ifindex: 0,
            ..Self::roce()
        }
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    /// The GID type of connections that start here.
    pub(crate) fn default_gid_type(&self) -> u32 {
        match self.is_ethernet() {
            false => IBV_GID_TYPE_IB,
            true if self.roce_v1 && (self.prefers_v1 || !self.roce_v2) => IBV_GID_TYPE_ROCE_V1,
            true => IBV_GID_TYPE_ROCE_V2,
        }
    }

    /// The valid entries, in the kernel's order: link-local first, and v1 before v2.
    pub(crate) fn gids(&self, number: u8, guid: u64, addresses: [IpAddr; 2]) -> Vec<ibv_gid_entry> {
        let entry = |gid, gid_index, gid_type| ibv_gid_entry {
            gid,
            gid_index,
            port_num: number.into(),
            gid_type,
            ndev_ifindex: self.ifindex,
        };
        let link_local = Ipv6Addr::from(0xfe80 << 112 | u128::from(guid + u64::from(number)));
        if !self.is_ethernet() {
            return vec![entry(gid_of(link_local.into()), 0, IBV_GID_TYPE_IB)];
        }
        let versions = [(self.roce_v1, IBV_GID_TYPE_ROCE_V1), (self.roce_v2, IBV_GID_TYPE_ROCE_V2)];
        let mut table = Vec::new();
        let mut index = 0;
        for address in [link_local.into(), addresses[0], addresses[1]] {
            for (_, gid_type) in versions.into_iter().filter(|(supported, _)| *supported) {
                table.push(entry(gid_of(address), index, gid_type));
                index += 1;
            }
            index += self.gid_holes;
        }
        table.retain(|entry| entry.gid_index < self.gid_table_len);
        table
    }
}

pub(crate) fn gid_of(address: IpAddr) -> ibv_gid {
    match address {
        IpAddr::V4(v4) => ibv_gid { raw: v4.to_ipv6_mapped().octets() },
        IpAddr::V6(v6) => ibv_gid { raw: v6.octets() },
    }
}
