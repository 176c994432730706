//! Checks what `rdma://` needs, from the libraries up to the route.
//!
//! The library's survey finds the problems. This decides which of them rules the address out: a
//! broken device that the route does not use is only a warning.

use std::net::{Ipv6Addr, SocketAddr};

use ringway::Address;
use ringway::fabric::{
    self, Device, Port, PortState, Problem, ProblemKind, RoceVersion, Route, Survey,
};

use super::report::{Level, Report};
use super::{limits, sockets};
use crate::text::ranges;

/// What RoCE v2 adds to a packet's payload, with room for a VLAN tag and IPv6, rounded up.
const ROCE_HEADERS: u32 = 104;

pub(super) fn check(report: &mut Report, address: Option<&Address>) {
    let survey = fabric::survey();
    let targets = match address {
        Some(address) => sockets::resolve(report, address),
        None => vec![SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))],
    };
    // A host name works if any of its addresses does.
    let routes = targets.iter().map(|&target| survey.route(target));
    let route = routes.reduce(|first, next| first.or_else(|problem| next.or(Err(problem))));
    let fatal = route.as_ref().and_then(|route| route.as_ref().err());

    layers(report, &survey);
    for problem in survey.problems().iter().filter(|&problem| Some(problem) != fatal) {
        add(report, Level::Warning, problem);
    }
    let mut used = None;
    match &route {
        Some(Ok(route)) if address.is_some() => used = Some(route),
        Some(Err(problem)) => add(report, Level::Failure, problem),
        _ => {}
    }
    for device in survey.devices() {
        if used.is_some_and(|route| route.device.name() != device.name()) {
            continue;
        }
        let wanted = |port: &&Port| used.is_none_or(|route| route.port.number() == port.number());
        for port in device.ports().iter().filter(wanted) {
            if port.state() == PortState::Active && !device.is_iwarp() {
                active_port(report, device, port);
            }
        }
        interrupts(report, device);
    }
    if let Some(route) = used {
        describe_route(report, route);
    }
    if !survey.devices().is_empty() {
        limits::locked_memory(report);
        limits::huge_pages(report);
    }
}

fn check_of(kind: ProblemKind) -> &'static str {
    match kind {
        ProblemKind::NoLibrary => "libraries",
        ProblemKind::NoKernelSupport => "kernel",
        ProblemKind::NoProvider => "providers",
        ProblemKind::NodeMissing | ProblemKind::NodeForbidden => "device nodes",
        ProblemKind::PortDown => "port",
        ProblemKind::NoSubnetManager => "subnet manager",
        ProblemKind::NoRoute => "route",
        _ => "devices",
    }
}

fn add(report: &mut Report, level: Level, problem: &Problem) {
    report.flaw(level, check_of(problem.kind()), problem.cause(), problem.remedy());
}

/// The layers below the ports that are known to be in order.
fn layers(report: &mut Report, survey: &Survey) {
    let mut passed = |check, text: &str| {
        if survey.problems().iter().all(|problem| check_of(problem.kind()) != check) {
            report.ok(check, text);
        }
    };
    passed("libraries", "libibverbs and librdmacm load");
    if !survey.devices().is_empty() {
        let names: Vec<_> = survey.devices().iter().map(Device::name).collect();
        passed("providers", &format!("libibverbs drives {}", names.join(", ")));
        passed("device nodes", "this user may open them");
    }
}

fn active_port(report: &mut Report, device: &Device, port: &Port) {
    let name = format!("{} port {}", device.name(), port.number());
    let addresses: Vec<_> = port.addresses().map(|(_, ip)| ip.to_string()).collect();
    let addresses =
        if addresses.is_empty() { "no IP address".into() } else { addresses.join(", ") };
    report.ok("port", format_args!("{name} is active, with {addresses}"));

    let manager = match port.subnet_manager() {
        Some(manager) => {
            let master =
                manager.lid().map_or("has none".into(), |lid| format!("was set up by LID {lid}"));
            let here = if manager.is_sm() { "set" } else { "not set" };
            format!("{name} {master}; IsSM is {here} here")
        }
        None => format!("{name} is RoCE, which needs none"),
    };
    report.ok("subnet manager", manager);

    let (mtu, most) = (port.mtu(), port.max_mtu());
    if mtu >= most {
        return report.ok("mtu", format_args!("{name} sends packets of {mtu} bytes, its largest"));
    }
    let fix = match port.gids().iter().find_map(|gid| gid.interface()) {
        Some(interface) => format!(
            "if the switches allow it, run `sudo ip link set {interface} mtu {}` on every host",
            most + ROCE_HEADERS
        ),
        None => "raise the MTU of the switch's port; `ibv_devinfo` shows the result".into(),
    };
    let text = format!("{name} sends packets of {mtu} bytes, and could send {most}");
    report.flaw(Level::Note, "mtu", text, fix);
}

fn describe_route(report: &mut Report, route: &Route<'_>) {
    let Route { source, interface, device, port, gid, .. } = route;
    let (device, number) = (device.name(), port.number());
    let text = format!(
        "from {source} on {interface}: {device} port {number}, GID {} ({})",
        gid.index(),
        gid.network()
    );
    if gid.network().roce_version() != Some(RoceVersion::V1) || !port.supports(RoceVersion::V2) {
        return report.ok("route", text);
    }
    let fix = format!(
        "unless the peers use version 1 too, run `echo 'RoCE v2' | sudo tee \
         /sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_mode`"
    );
    report.flaw(Level::Warning, "route", text, fix);
}

fn interrupts(report: &mut Report, device: &Device) {
    let vectors = device.completion_vectors();
    let shown = vectors.iter().filter_map(|v| Some((v.index(), v.interrupt()?, v.cores())));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    judge_interrupts(report, device.name(), vectors.len(), &shown.collect::<Vec<_>>(), cores);
}

/// `shown` has the vector, the interrupt and its cores.
fn judge_interrupts(
    report: &mut Report,
    device: &str,
    vectors: usize,
    shown: &[(u32, u32, &[usize])],
    cores: usize,
) {
    let routes = shown
        .iter()
        .map(|(vector, irq, cores)| format!("{vector} (IRQ {irq}) to {}", ranges(cores)));
    let routes = routes.collect::<Vec<_>>().join(", ");
    let text = format!("{device} has {vectors} completion vectors");
    match shown {
        [] => report.ok("interrupts", format_args!("{text}; the system shows no interrupt for them")),
        [(_, _, [core]), .., (_, irq, _)] if cores > 1 && shown.iter().all(|v| v.2 == [*core]) => report.flaw(
            Level::Warning,
            "interrupts",
            format_args!("{text}, and all interrupt core {core}: {routes}"),
            format_args!("give each a core of its own, as in `echo CORE | sudo tee /proc/irq/{irq}/smp_affinity_list`"),
        ),
        _ => report.ok("interrupts", format_args!("{text}, which go to these cores: {routes}")),
    }
}

#[cfg(test)]
mod tests {
    use ringway_card_model::{Fabric, Profile};

    use super::*;

    #[test]
    fn infiniband_is_told_to_start_a_subnet_manager_and_then_to_set_up_ipoib() {
        let model = Fabric::with_cards([Profile::connectx_infiniband()], 6);
        let failure = |state| {
            model.card(0).change_port(1, |port| port.state = state);
            let mut report = Report::default();
            check(&mut report, Some(&"rdma://0.0.0.0:7471".parse().unwrap()));
            let findings = report.to_json()["findings"].as_array().unwrap().clone();
            findings.iter().find(|finding| finding["level"] == "fail").unwrap()["fix"].to_string()
        };
        assert!(failure(ringway_verbs_sys::IBV_PORT_INIT).contains("opensm"));
        assert!(failure(ringway_verbs_sys::IBV_PORT_ACTIVE).contains("modprobe ib_ipoib"));
    }

    #[test]
    fn interrupts_that_pile_up_on_one_core_get_a_warning() {
        let finding = |second: &[usize], cores| {
            let mut report = Report::default();
            judge_interrupts(&mut report, "card", 2, &[(0, 70, &[3]), (1, 71, second)], cores);
            report.to_json()["findings"][0].clone()
        };
        assert!(
            finding(&[3], 8)["fix"].as_str().unwrap().contains("/proc/irq/71/smp_affinity_list")
        );
        assert_eq!(finding(&[3], 1)["level"], "ok");
        let spread = finding(&[4, 5], 8);
        assert_eq!(spread["level"], "ok");
        assert!(spread["text"].as_str().unwrap().ends_with("0 (IRQ 70) to 3, 1 (IRQ 71) to 4-5"));
    }
}
