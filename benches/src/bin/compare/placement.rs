//! The cores on which the threads of the two processes run.

use ringway_benches::Result;
use rustix::io::Errno;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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
        for thread in threads(getpid())? {
            let mut set = CpuSet::new();
            for &core in if thread == getpid() { main } else { others } {
                set.set(core);
            }
            set_affinity(thread, &set)?;
        }
        Ok(())
    }

    /// Gives every thread of another process the affinity of the calling thread.
    pub(crate) fn pass_on(process: Pid) -> Result {
        let set = sched_getaffinity(None)?;
        threads(process)?.into_iter().try_for_each(|thread| set_affinity(thread, &set))
    }
}

fn threads(process: Pid) -> Result<Vec<Pid>> {
    let mut threads = Vec::new();
    for task in std::fs::read_dir(format!("/proc/{}/task", process.as_raw_nonzero()))? {
        threads.extend(Pid::from_raw(task?.file_name().to_string_lossy().parse()?));
    }
    Ok(threads)
}

fn set_affinity(thread: Pid, set: &CpuSet) -> Result {
    match sched_setaffinity(Some(thread), set) {
        // The thread has ended meanwhile.
        Err(Errno::SRCH) => Ok(()),
        result => Ok(result?),
    }
}
