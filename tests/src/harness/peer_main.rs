//! What a peer's process does.
//!
//! The process is this test binary again, asked to run this same test. It finds a [`PeerSpec`] in its
//! environment, and calls the function that the spec names in place of the scenario. Its standard
//! input is the control channel. Invariant: a spec is decoded by the executable that encoded it.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{env, mem};

use ringway::Connection;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};

use super::control::ControlChannel;
use super::target::{Target, TargetKind};
use super::user::become_user;

/// The environment variable that holds the encoded [`PeerSpec`].
pub(super) const SPEC_VARIABLE: &str = "RINGWAY_TEST_PEER";
/// The first line that a peer's process sends.
pub(super) const STARTED: &str = "started";
/// The id of the user `nobody`, and of its group.
const NOBODY: u32 = 65534;

/// The function that a peer runs.
#[derive(Clone, Copy)]
pub(super) enum PeerBody {
    Plain(fn(&Target)),
    /// Gets a connection to the address in the first line that the peer is sent.
    Client(fn(&Target, Connection)),
}

impl PeerBody {
    pub(super) fn run(self, t: &Target) {
        match self {
            Self::Plain(function) => function(t),
            Self::Client(function) => {
                function(t, Connection::connect_with(t.recv_line(), &t.config()).unwrap());
            }
        }
    }
}

/// The user and the resource limits of a peer's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Restrictions {
    pub(super) is_unprivileged: bool,
    pub(super) memlock: Option<u64>,
    pub(super) nofile: Option<u64>,
}

impl Restrictions {
    fn apply(self) {
        let limits = [(Resource::Memlock, self.memlock), (Resource::Nofile, self.nofile)];
        for (resource, limit) in limits {
            if let Some(needed) = limit {
                let hard = process::getrlimit(resource).maximum;
                process::setrlimit(resource, Rlimit { current: limit, maximum: limit }).unwrap_or_else(|error| {
                    panic!("this test needs a {resource:?} limit of {needed}, and the hard limit is {hard:?}: {error}")
                });
            }
        }
        if self.is_unprivileged && process::geteuid().is_root() {
            // SAFETY: no pointer is read, since the list of groups is empty.
            let results = unsafe { [libc::setgroups(0, std::ptr::null()), libc::setgid(NOBODY)] };
            assert_eq!(results, [0; 2], "cannot join nobody's group");
            become_user(NOBODY);
            // The change of user took away access to /proc/self.
            process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        }
    }
}

/// All that a peer's process is told at its start.
pub(super) struct PeerSpec {
    pub(super) body: PeerBody,
    pub(super) restrictions: Restrictions,
    pub(super) arg: String,
}

impl PeerSpec {
    /// A function is encoded as its offset from this address. Each process loads the executable
    /// somewhere else, but as a whole, so offsets within it stay the same.
    fn base_address() -> usize {
        run_if_peer as *const () as usize
    }

    pub(super) fn encode(&self) -> String {
        let (variant, function) = match self.body {
            PeerBody::Plain(function) => ("plain", function as usize),
            PeerBody::Client(function) => ("client", function as usize),
        };
        let offset = function.wrapping_sub(Self::base_address());
        let Restrictions { is_unprivileged, memlock, nofile } = self.restrictions;
        let [memlock, nofile] =
            [memlock, nofile].map(|limit| limit.map_or("none".into(), |limit| limit.to_string()));
        format!("{variant} {offset} {is_unprivileged} {memlock} {nofile} {}", self.arg)
    }

    fn decode(text: &str) -> Self {
        let words = Vec::from_iter(text.splitn(6, ' '));
        let [variant, offset, is_unprivileged, memlock, nofile, arg] = words.try_into().unwrap();
        let function = Self::base_address().wrapping_add(offset.parse().unwrap()) as *const ();
        // SAFETY: `encode` ran in this same executable, on a function of the type that `variant` names.
        let body = unsafe {
            match variant {
                "plain" => PeerBody::Plain(mem::transmute::<*const (), fn(&Target)>(function)),
                _ => {
                    PeerBody::Client(mem::transmute::<*const (), fn(&Target, Connection)>(function))
                }
            }
        };
        let restrictions = Restrictions {
            is_unprivileged: is_unprivileged.parse().unwrap(),
            memlock: memlock.parse().ok(),
            nofile: nofile.parse().ok(),
        };
        Self { body, restrictions, arg: arg.into() }
    }
}

/// In a peer's process, runs the peer's body and exits. In any other process, returns.
pub(super) fn run_if_peer(kind: TargetKind, test: &'static str) {
    let Ok(spec) = env::var(SPEC_VARIABLE) else { return };
    let spec = PeerSpec::decode(&spec);
    spec.restrictions.apply();
    // After the change of user, which clears this setting.
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();

    let mut target = Target::new(kind, test);
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    target.arg = spec.arg;
    target.parent = Some(ControlChannel::new(socket));
    target.send_line(STARTED);
    spec.body.run(&target);
    target.check_model();
    std::process::exit(0);
}
