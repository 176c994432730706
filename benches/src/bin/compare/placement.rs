//! The cores on which the threads of the two processes run.

use ringway_benches::Result;
use rustix::io::Errno;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_setaffinity};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// Each main thread has its own core, and a library's threads may use both.
    MainPinned,
    /// Each process has its own core, for all its threads.
    AllPinned,
    /// Every thread may use both cores.
    Free,
    /// Both processes share the first core.
    OneCore,
}

impl Placement {
    /// Sets the affinity of every thread of this process, whose own core is `own`. A new thread
    /// inherits the main thread's affinity, so this is done before each turn.
    pub(crate) fn apply(self, cores: [usize; 2], own: usize) -> Result {
        let (main, others): (&[usize], &[usize]) = match self {
            Self::MainPinned => (&[own], &cores),
            Self::AllPinned => (&[own], &[own]),
            Self::Free => (&cores, &cores),
            Self::OneCore => (&cores[..1], &cores[..1]),
        };
        for task in std::fs::read_dir("/proc/self/task")? {
            let thread = Pid::from_raw(task?.file_name().to_string_lossy().parse()?);
            let mut set = CpuSet::new();
            for &core in if thread == Some(getpid()) { main } else { others } {
                set.set(core);
            }
            match sched_setaffinity(thread, &set) {
                // The thread has ended meanwhile.
                Err(Errno::SRCH) => {}
                result => result?,
            }
        }
        Ok(())
    }
}
