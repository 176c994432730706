//! Lists the devices, and explains the ones that are missing.
//!
//! libibverbs silently leaves out a device that it cannot use. The kernel's own list in sysfs
//! shows what was left out, and the first link that is broken on the way says why.

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tracing::Level;

use super::device::Device;
use super::problem::{Problem, ProblemKind};
use super::system::{DEVICES, System};
use crate::error::{Error, Result};
use crate::sys::linux::log;
use crate::sys::verbs::device::{DeviceList, interface_addresses};

const VERBS_NODES: &str = "sys/class/infiniband_verbs";

const SOFT_ROCE: &str = "load the card's driver; with no card, get Soft-RoCE with `sudo modprobe -a \
    rdma_rxe rdma_ucm && sudo rdma link add rxe0 type rxe netdev INTERFACE`, or use shm:// or \
    tcp://, which need no device";

/// The devices that this process can use, and everything that is wrong with the set-up.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub(super) devices: Vec<Device>,
    pub(super) problems: Vec<Problem>,
    /// Each interface of a device that shows no GIDs, with the reason.
    pub(super) stranded: Vec<(String, Problem)>,
}

/// Looks at the libraries, the kernel, the device nodes, the devices and their ports.
///
/// It blocks for some milliseconds a port, sends nothing, changes nothing and leaves nothing open.
pub fn survey() -> Survey {
    let (system, addresses) = (System::real(), interface_addresses());
    let (mut devices, mut failures) = (Vec::new(), Vec::new());
    let library = match DeviceList::new() {
        Ok(list) => {
            for listed in list.iter() {
                match listed.open().and_then(|open| Device::read(&system, &open, &addresses)) {
                    Ok(device) => devices.push(device),
                    Err(error) => failures.push((listed.name(), error)),
                }
            }
            None
        }
        Err(error) => Some(library_problem(&error)),
    };
    devices.sort_by(|a, b| a.name().cmp(b.name()));
    let survey = Survey::explain(&system, library, devices, &failures);
    for problem in &survey.problems {
        let problem = problem.clone();
        // The background thread comes here to explain why it refuses a client.
        log::defer(Level::DEBUG, move || tracing::debug!(%problem, "RDMA set-up problem"));
    }
    survey
}

/// The devices that this process can use, by name. It is [`survey`] without the explanations.
///
/// A machine with no RDMA device gives an empty list.
///
/// # Errors
///
/// [`Unavailable`](crate::ErrorKind::Unavailable) if the RDMA libraries are missing. That or
/// [`PermissionDenied`](crate::ErrorKind::PermissionDenied), with the remedy, if the machine has
/// devices and this process can use none.
pub fn devices() -> Result<Vec<Device>> {
    let Survey { devices, problems, .. } = survey();
    let hides = |p: &Problem| {
        p.device().is_some()
            || matches!(p.kind(), ProblemKind::NoLibrary | ProblemKind::DeviceUnusable)
    };
    match problems.into_iter().find(hides) {
        Some(problem) if devices.is_empty() => Err(problem.into()),
        _ => Ok(devices),
    }
}

impl Survey {
    /// The devices that this process can open, by name.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The device of that name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name() == name)
    }

    /// All that is wrong, the most basic first. A problem of one device leaves the others usable.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    fn explain(
        system: &System,
        library: Option<Problem>,
        devices: Vec<Device>,
        failures: &[(String, Error)],
    ) -> Self {
        let mut survey = Self { devices, ..Self::default() };
        let has_library = library.is_none();
        survey.problems.extend(library);
        let mut names = system.list(DEVICES);
        let kernel_has_devices = !names.is_empty();
        names.extend(failures.iter().map(|(name, _)| name.clone()));
        names.sort();
        names.dedup();
        if names.is_empty() && survey.devices.is_empty() {
            let (kind, cause) = match system.exists(DEVICES) {
                true => (ProblemKind::NoDevice, "this machine has no RDMA device"),
                false => (
                    ProblemKind::NoKernelSupport,
                    "this machine has no RDMA device, and the kernel's RDMA support is not loaded",
                ),
            };
            survey.problems.push(Problem::new(kind, cause, SOFT_ROCE));
        }
        if kernel_has_devices {
            survey.problems.extend(connection_manager_problem(system));
        }
        names.retain(|name| survey.device(name).is_none());
        for name in names {
            let failure = failures.iter().find(|(failed, _)| *failed == name);
            let problem = verbs_node_problem(system, &name).or_else(|| match failure {
                Some((_, error)) => Some(unusable(error)),
                None => has_library.then(|| no_provider(&name)),
            });
            survey.problems.extend(problem.map(|problem| problem.of(&name)));
        }
        for device in &survey.devices {
            survey
                .problems
                .extend(device.ports().iter().filter_map(|p| Problem::of_port(device, p)));
        }
        for problem in &survey.problems {
            let blank = |name: &&str| survey.device(name).is_none_or(Device::is_iwarp);
            let interfaces = problem.device().filter(blank).map(|name| interfaces(system, name));
            let stranded: Vec<_> =
                interfaces.into_iter().flatten().map(|name| (name, problem.clone())).collect();
            survey.stranded.extend(stranded);
        }
        survey
    }
}

/// A device's interfaces, without opening it: those of its PCI function, and its first GIDs'.
fn interfaces(system: &System, device: &str) -> Vec<String> {
    let mut names = system.list(format!("{DEVICES}/{device}/device/net"));
    let ports = system.numbers(format!("{DEVICES}/{device}/ports")).into_iter();
    names.extend(ports.filter_map(|port| system.port_file(device, port, "gid_attrs/ndevs/0")));
    names
}

fn library_problem(error: &Error) -> Problem {
    let text = error.to_string();
    match text.rsplit_once("; ").filter(|_| error.raw_os_error().is_none()) {
        Some((cause, remedy)) => Problem::new(ProblemKind::NoLibrary, cause, remedy),
        None => unusable(error),
    }
}

fn unusable(error: &Error) -> Problem {
    let remedy = "`sudo dmesg` and `ibv_devinfo` show the driver's reason";
    Problem::new(ProblemKind::DeviceUnusable, error, remedy)
}

fn no_provider(device: &str) -> Problem {
    Problem::new(
        ProblemKind::NoProvider,
        format_args!("libibverbs has no provider for {device}"),
        "run `sudo apt install ibverbs-providers` (`sudo dnf install libibverbs` on Fedora), and \
         see that /etc/libibverbs.d names the driver",
    )
}

fn no_module(module: &str) -> Problem {
    Problem::new(
        ProblemKind::NoKernelSupport,
        format_args!("the kernel module {module} is not loaded"),
        format_args!("run `sudo modprobe {module}` on the host"),
    )
}

fn connection_manager_problem(system: &System) -> Option<Problem> {
    let problem = node_problem(system, "rdma_cm")?;
    Some(if system.exists("sys/class/misc/rdma_cm") { problem } else { no_module("rdma_ucm") })
}

fn verbs_node_problem(system: &System, device: &str) -> Option<Problem> {
    if system.exists(format!("{DEVICES}/{device}")) && !system.exists(VERBS_NODES) {
        return Some(no_module("ib_uverbs"));
    }
    let serves = |node: &String| {
        system.read(format!("{VERBS_NODES}/{node}/ibdev")).as_deref() == Some(device)
    };
    node_problem(system, &system.list(VERBS_NODES).into_iter().find(serves)?)
}

/// Opens the node, since its mode bits do not show a container's device rules.
fn node_problem(system: &System, node: &str) -> Option<Problem> {
    let path = format!("dev/infiniband/{node}");
    let errno = rustix::fs::open(system.path(&path), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    node_failure(&path, errno.err()?)
}

fn node_failure(path: &str, errno: Errno) -> Option<Problem> {
    let container = "start a container with `--device=/dev/infiniband`";
    match errno {
        Errno::NOENT | Errno::NXIO | Errno::NODEV => Some(Problem::new(
            ProblemKind::NodeMissing,
            format_args!("the device node /{path} is missing"),
            format_args!("{container}; on a host, run `sudo udevadm trigger --action=add`"),
        )),
        Errno::ACCESS | Errno::PERM => Some(Problem::new(
            ProblemKind::NodeForbidden,
            format_args!("this user may not open /{path}"),
            format_args!("run `sudo chmod a+rw /{path}`, or {container}"),
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::fabric::system::stand_in::Tree;

    #[test]
    fn each_missing_layer_is_named_as_the_one_below_it_appears() {
        let tree = Tree::new();
        let first = |kind, words: &str| {
            let problem = Survey::explain(&tree, None, Vec::new(), &[]).problems.remove(0);
            assert_eq!(problem.kind(), kind, "{problem}");
            assert!(problem.to_string().contains(words), "{problem}");
        };
        first(ProblemKind::NoKernelSupport, "modprobe -a rdma_rxe");
        std::fs::create_dir_all(tree.path(DEVICES)).unwrap();
        first(ProblemKind::NoDevice, "rdma link add");
        tree.write(format!("{DEVICES}/card/node_type"), "1: CA");
        first(ProblemKind::NoKernelSupport, "modprobe rdma_ucm");
        tree.write("sys/class/misc/rdma_cm/dev", "10:260");
        first(ProblemKind::NodeMissing, "/dev/infiniband/rdma_cm");
        tree.write("dev/infiniband/rdma_cm", "");
        first(ProblemKind::NoKernelSupport, "modprobe ib_uverbs");
        tree.write(format!("{VERBS_NODES}/uverbs0/ibdev"), "other");
        tree.write(format!("{VERBS_NODES}/uverbs7/ibdev"), "card");
        first(ProblemKind::NodeMissing, "/dev/infiniband/uverbs7");
        tree.write("dev/infiniband/uverbs7", "");
        first(ProblemKind::NoProvider, "ibverbs-providers");
    }

    #[test]
    fn a_forbidden_node_is_a_permission_error_and_a_missing_one_is_not() {
        let kind =
            |errno| Error::from(node_failure("dev/infiniband/uverbs0", errno).unwrap()).kind();
        assert_eq!(kind(Errno::ACCESS), ErrorKind::PermissionDenied);
        assert_eq!(kind(Errno::PERM), ErrorKind::PermissionDenied);
        assert_eq!(kind(Errno::NOENT), ErrorKind::Unavailable);
    }
}
