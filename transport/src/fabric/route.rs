//! Predicts the device, port and GID that rdma_cm picks for an address, or says why it has none.
//!
//! As in the kernel, the IP route gives the source address, and the source address gives the rest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::device::Device;
use super::gid::Gid;
use super::port::{LinkLayer, Port};
use super::problem::{Problem, ProblemKind};
use super::survey::{Survey, survey};
use crate::error::Error;
use crate::sys::verbs::device::interface_addresses;

/// Where a connection to some address would leave this machine. See [`Survey::route`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route<'a> {
    /// The source address.
    pub source: IpAddr,
    /// The interface that has the source address.
    pub interface: &'a str,
    /// The device behind the interface.
    pub device: &'a Device,
    /// The port, which is active.
    pub port: &'a Port,
    /// The source GID.
    pub gid: &'a Gid,
}

impl Survey {
    /// Where a connection to `address`, or a listener on it, would use the fabric. For a wildcard
    /// address the result is the first route that works. No packet is sent, so the peer is not
    /// checked.
    ///
    /// # Errors
    ///
    /// The problem that rules the address out.
    pub fn route(&self, address: SocketAddr) -> Result<Route<'_>, Problem> {
        if let SocketAddr::V6(v6) = address
            && self.fatal_problem().is_none()
            && v6.ip().is_unicast_link_local()
            && v6.scope_id() == 0
        {
            let cause = format!("{} is link-local, and names no interface", v6.ip());
            let remedy =
                format!("write it as [{}%INTERFACE]; `ringway devices` lists them", v6.ip());
            return Err(Problem::new(ProblemKind::NoRoute, cause, remedy));
        }
        self.route_with_addresses(address, &interface_addresses())
    }

    /// `local` lists the IP addresses of this host, each paired with the name of its interface.
    fn route_with_addresses(
        &self,
        address: SocketAddr,
        local: &[(String, IpAddr)],
    ) -> Result<Route<'_>, Problem> {
        if let Some(problem) = self.fatal_problem() {
            return Err(problem.clone());
        }
        let ip = address.ip().to_canonical();
        if ip.is_unspecified() {
            // The IPv6 wildcard covers IPv4 addresses too.
            let mut routes = self.routes().filter(|route| ip.is_ipv6() || route.source.is_ipv4());
            let working = routes.find(|route| Problem::of_port(route.device, route.port).is_none());
            return working
                .ok_or_else(|| self.no_route("no active RDMA port has an IP address", None));
        }
        if ip.is_loopback() {
            let cause = format!("{ip} is a loopback address, which no RDMA device has");
            let remedy = format!("use shm:// within one host, or {}", self.address_remedy());
            return Err(Problem::new(ProblemKind::NoRoute, cause, remedy));
        }
        let interface_of = |ip| local.iter().find(|(_, own)| *own == ip).map(|(name, _)| &**name);
        let source = match interface_of(ip) {
            Some(_) => ip,
            None => source_address_for(address).map_err(|cause| {
                self.no_route(
                    &format!("no RDMA device has {ip}, and no route leads there ({cause})"),
                    None,
                )
            })?,
        };
        let Some(route) = self.routes().find(|route| route.source == source) else {
            let interface = interface_of(source);
            let on = interface.map(|name| format!(" on {name}")).unwrap_or_default();
            let cause = if source == ip {
                format!("no RDMA device has the address {ip}{on}")
            } else {
                format!("no RDMA device has {ip}, nor {source}{on}, where the route to it starts")
            };
            return Err(self.no_route(&cause, interface));
        };
        match Problem::of_port(route.device, route.port) {
            Some(problem) => Err(problem),
            None => Ok(route),
        }
    }

    /// A problem that rules out every address.
    fn fatal_problem(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.device().is_none() || self.devices.is_empty())
    }

    /// One route for each address of each port.
    fn routes(&self) -> impl Iterator<Item = Route<'_>> {
        self.ports().flat_map(|(device, port)| {
            port.addresses().filter_map(move |(interface, source)| {
                let version = port.default_roce_version();
                let has_source = |gid: &&Gid| gid.version.is_none() || gid.address() == source;
                // `false` sorts first, so a GID of the default version is preferred.
                let gid = port
                    .gids()
                    .iter()
                    .filter(has_source)
                    .min_by_key(|gid| gid.version != version)?;
                Some(Route { source, interface, device, port, gid })
            })
        })
    }

    fn ports(&self) -> impl Iterator<Item = (&Device, &Port)> {
        self.devices.iter().flat_map(|device| device.ports().iter().map(move |port| (device, port)))
    }

    /// The problem to report for an address that no port has. `interface` is the one that has the
    /// address, or through which the route to it leaves.
    fn no_route(&self, cause: &str, interface: Option<&str>) -> Problem {
        if let Some((_, problem)) =
            self.stranded.iter().find(|(name, _)| Some(&**name) == interface)
        {
            return problem.clone();
        }
        let port_problem = |(device, port)| Problem::of_port(device, port);
        let is_behind_interface = |(_, port): &(&Device, &Port)| {
            interface.is_some() && port.gids().iter().any(|gid| gid.interface() == interface)
        };
        // A port that is down loses its addresses and routes, so it is the root cause.
        let are_all_broken = self.ports().all(|port| port_problem(port).is_some());
        let mut suspects = self.ports().filter(|port| are_all_broken || is_behind_interface(port));
        if let Some(problem) = suspects.find_map(port_problem) {
            return problem;
        }
        let mut remedy = self.address_remedy();
        for problem in &self.problems {
            remedy += &format!("; also, {problem}");
        }
        if let Some(interface) = interface
            && self.problems.is_empty()
        {
            remedy += &format!(
                "; for Soft-RoCE on {interface}, run `sudo rdma link add rxe_{interface} type rxe netdev {interface}`"
            );
        }
        Problem::new(ProblemKind::NoRoute, cause, remedy)
    }

    /// A remedy that lists the addresses that RDMA devices do have, or says how to give them one.
    fn address_remedy(&self) -> String {
        let mut known: Vec<_> = self
            .ports()
            .flat_map(|(device, port)| port.gids().iter().map(move |gid| (device, gid)))
            .filter(|(_, gid)| gid.version.is_some())
            .map(|(device, gid)| (gid.address(), device.name()))
            .chain(self.routes().map(|route| (route.source, route.device.name())))
            .filter(|(ip, _)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
            .collect();
        known.sort_unstable();
        known.dedup();
        if !known.is_empty() {
            let list: Vec<_> =
                known.iter().map(|(ip, device)| format!("{ip} ({device})")).collect();
            return format!(
                "choose an address on the RDMA network, where this host has {} (see `ringway devices`)",
                list.join(", ")
            );
        }
        if self.ports().any(|(_, port)| port.link_layer() == LinkLayer::InfiniBand) {
            return "give an IPoIB interface an address with `sudo modprobe ib_ipoib && \
                    sudo ip address add ADDRESS/PREFIX dev ib0 && sudo ip link set ib0 up`"
                .into();
        }
        let interface = self.ports().flat_map(|(_, port)| port.gids()).find_map(Gid::interface);
        format!(
            "give the RDMA interface an address with `sudo ip address add ADDRESS/PREFIX dev {}`, or \
             start a container with `--network=host`",
            interface.unwrap_or("INTERFACE")
        )
    }
}

/// The source address that the routing table picks for `address`. Connecting a UDP socket sends
/// nothing.
fn source_address_for(mut address: SocketAddr) -> std::io::Result<IpAddr> {
    // RoCE v2's own port, in case a routing rule matches on it.
    address.set_port(4791);
    let socket = match address {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(address)?;
    Ok(socket.local_addr()?.ip().to_canonical())
}

/// Explains why rdma_cm found no device. `ip` is the local or remote address that was asked for, if
/// any.
#[cold]
pub(crate) fn explain_no_device(ip: Option<IpAddr>) -> Error {
    let survey = survey();
    let problem = if let Some(problem) = survey.fatal_problem() {
        problem.clone()
    } else if let Some(ip) = ip.filter(|ip| !ip.is_unspecified()) {
        match survey.route_with_addresses(SocketAddr::new(ip, 0), &interface_addresses()) {
            Err(problem) => problem,
            // The survey predicts a route that rdma_cm did not find.
            Ok(_) => survey.no_route(&format!("no RDMA device has the address {ip}"), None),
        }
    } else if let Some(problem) = survey.problems.first() {
        problem.clone()
    } else {
        let remedy = "`ringway doctor` checks the set-up";
        Problem::new(ProblemKind::DeviceUnusable, "rdma_cm found no usable device", remedy)
    };
    problem.into()
}

#[cfg(test)]
mod tests {
    use ringway_verbs_sys::*;

    use super::*;
    use crate::fabric::RoceVersion::{self, V1, V2};

    const LOCAL_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

    /// One port on eth0, with a link-local and an IPv4 GID of each version.
    fn fake_survey(versions: &[RoceVersion]) -> Survey {
        let values = ["fe80::1", "::ffff:192.0.2.1"].into_iter();
        let entries =
            values.flat_map(|value| versions.iter().map(move |&version| (value, version)));
        let gids = (0..).zip(entries).map(|(index, (value, version))| Gid {
            index,
            value: value.parse().unwrap(),
            version: Some(version),
            interface: Some("eth0".into()),
        });
        let state = IBV_PORT_ACTIVE;
        let link_layer = IBV_LINK_LAYER_ETHERNET;
        let mut device = Device::default();
        device.name = "card".into();
        device.ports.push(Port {
            number: 1,
            attr: ibv_port_attr { state, link_layer, ..Default::default() },
            rate: None,
            gids: gids.collect(),
            addresses: vec![("eth0".into(), LOCAL_IP)],
            chosen_version: None,
        });
        Survey { devices: vec![device], ..Survey::default() }
    }

    fn gid_for(survey: &Survey, ip: &str) -> Result<u32, Problem> {
        let local = [("eth0".into(), LOCAL_IP), ("wifi".into(), [198, 51, 100, 1].into())];
        let address = SocketAddr::new(ip.parse().unwrap(), 7471);
        survey.route_with_addresses(address, &local).map(|route| route.gid.index())
    }

    #[test]
    fn the_gid_has_the_address_and_the_ports_default_version() {
        assert_eq!(gid_for(&fake_survey(&[V1]), "192.0.2.1"), Ok(1));
        let mut both = fake_survey(&[V1, V2]);
        assert_eq!(gid_for(&both, "192.0.2.1"), Ok(3));
        assert_eq!(gid_for(&both, "0.0.0.0"), Ok(3));
        both.devices[0].ports[0].chosen_version = Some(V1);
        assert_eq!(gid_for(&both, "192.0.2.1"), Ok(2));
    }

    #[test]
    fn the_problem_of_an_address_without_a_device_lists_the_usable_addresses() {
        for (ip, words) in [("198.51.100.1", "netdev wifi"), ("127.0.0.1", "loopback")] {
            let text = gid_for(&fake_survey(&[V2]), ip).unwrap_err().to_string();
            assert!(text.contains(words) && text.contains("192.0.2.1 (card)"), "{text}");
        }
    }

    #[test]
    fn a_port_that_is_not_active_is_the_cause_for_its_addresses() {
        for (state, link_layer, kind) in [
            (IBV_PORT_DOWN, IBV_LINK_LAYER_ETHERNET, ProblemKind::PortDown),
            (IBV_PORT_DOWN, IBV_LINK_LAYER_INFINIBAND, ProblemKind::PortDown),
            (IBV_PORT_INIT, IBV_LINK_LAYER_INFINIBAND, ProblemKind::NoSubnetManager),
        ] {
            let mut survey = fake_survey(&[V2]);
            survey.devices[0].ports[0].attr =
                ibv_port_attr { state, link_layer, ..Default::default() };
            for ip in ["192.0.2.1", "::"] {
                assert_eq!(gid_for(&survey, ip).unwrap_err().kind(), kind);
            }
        }
    }
}
