//! A snapshot of one device. A method that takes no port number considers all ports.

use std::net::IpAddr;

use super::gid::{Gid, RoceVersion};
use super::port::{Port, PortState};
use super::system::{DEVICES, System};
use super::vectors::{self, CompletionVector};
use crate::error::Result;
use crate::sys::verbs::device::{DeviceContext, text};

/// The resource limits of a device, for all processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Default))]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs. A connection takes one.
    pub queue_pairs: u32,
    /// Work requests in one send or receive queue.
    pub queue_depth: u32,
    /// Scatter/gather entries in one work request.
    pub scatter_gather: u32,
    /// Completion queues. A connection takes one.
    pub completion_queues: u32,
    /// Entries in one completion queue.
    pub completion_depth: u32,
    /// Registered memory regions.
    pub memory_regions: u32,
    /// Bytes in one memory region.
    pub region_size: u64,
    /// Protection domains. A pool takes one.
    pub protection_domains: u32,
    /// RDMA reads that one queue pair can have in flight.
    pub outgoing_reads: u32,
    /// RDMA reads that one queue pair can serve at a time.
    pub incoming_reads: u32,
}

/// A snapshot of an RDMA device. It keeps nothing open.
#[derive(Clone, Debug)]
#[cfg_attr(test, derive(Default))]
pub struct Device {
    pub(super) name: String,
    pub(super) iwarp: bool,
    pub(super) ports: Vec<Port>,
    guid: u64,
    firmware: String,
    vendor_id: u32,
    part_id: u32,
    limits: Limits,
    numa_node: Option<u32>,
    vectors: Vec<CompletionVector>,
}

impl Device {
    /// Queries an open device. `addresses` lists the IP addresses of all interfaces.
    pub(super) fn read(
        system: &System,
        context: &DeviceContext,
        addresses: &[(String, IpAddr)],
    ) -> Result<Self> {
        let name = context.name();
        let attr = context.attributes()?;
        let count = |value: i32| value.max(0) as u32;
        let ports =
            (1..=attr.phys_port_cnt).map(|number| Port::read(system, context, number, addresses));
        Ok(Self {
            iwarp: context.is_iwarp(),
            ports: ports.collect::<Result<_>>()?,
            guid: u64::from_be(attr.node_guid),
            firmware: text(&attr.fw_ver),
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            limits: Limits {
                queue_pairs: count(attr.max_qp),
                queue_depth: count(attr.max_qp_wr),
                scatter_gather: count(attr.max_sge),
                completion_queues: count(attr.max_cq),
                completion_depth: count(attr.max_cqe),
                memory_regions: count(attr.max_mr),
                region_size: attr.max_mr_size,
                protection_domains: count(attr.max_pd),
                outgoing_reads: count(attr.max_qp_init_rd_atom),
                incoming_reads: count(attr.max_qp_rd_atom),
            },
            // The kernel writes -1 for none, which does not parse.
            numa_node: system.parse(format!("{DEVICES}/{name}/device/numa_node")),
            vectors: vectors::read(system, &name, context.completion_vectors()),
            name,
        })
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The node GUID.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// The firmware's version.
    pub fn firmware(&self) -> &str {
        &self.firmware
    }

    /// The vendor's IEEE or PCI id.
    pub fn vendor_id(&self) -> u32 {
        self.vendor_id
    }

    /// The vendor's number for the model.
    pub fn part_id(&self) -> u32 {
        self.part_id
    }

    /// Whether the device speaks iWARP, which `rdma://` does not support.
    pub fn is_iwarp(&self) -> bool {
        self.iwarp
    }

    /// The device's resource limits.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The NUMA node that the device is attached to. `None` for software devices, and where the
    /// firmware does not report it.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The completion vectors, in order of index. There is at least one.
    pub fn completion_vectors(&self) -> &[CompletionVector] {
        &self.vectors
    }

    /// The ports, in order of number.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    /// The port with this number. Ports count from 1.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.iter().find(|port| port.number() == number)
    }

    /// Whether any port is active.
    pub fn is_active(&self) -> bool {
        self.ports.iter().any(|port| port.state() == PortState::Active)
    }

    /// Whether any port supports that RoCE version.
    pub fn supports(&self, version: RoceVersion) -> bool {
        self.ports.iter().any(|port| port.supports(version))
    }

    /// Whether IsSM is set on any port: a subnet manager runs on this device.
    pub fn is_sm(&self) -> bool {
        self.ports.iter().filter_map(Port::subnet_manager).any(|manager| manager.is_sm())
    }

    /// The GIDs of all ports.
    pub fn gids(&self) -> impl Iterator<Item = (&Port, &Gid)> {
        self.ports.iter().flat_map(|port| port.gids().iter().map(move |gid| (port, gid)))
    }
}
