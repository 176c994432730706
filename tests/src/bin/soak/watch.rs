//! Ends the process on a panic or a stall, and finds leaks.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ringway_tests::footprint::Footprint;

use crate::STALL;
use crate::round::Round;

/// Rounds before the footprint is noted: two of each workload in each role, with and without the secret.
const WARM_UP: u64 = 32;
/// A round with a kill is short, so it counts as hung sooner than after `STALL`.
const KILL_STALL: Duration = Duration::from_secs(60);

/// The latest round, and when it began.
static CURRENT: Mutex<Option<(Round, Instant)>> = Mutex::new(None);

pub(crate) fn begin(round: Round) {
    *CURRENT.lock().unwrap() = Some((round, Instant::now()));
}

fn current() -> Option<(Round, Instant)> {
    *CURRENT.lock().unwrap()
}

/// Makes a panic on any thread end the process, even one that an RPC server would catch, and likewise a stall.
pub(crate) fn exit_on_faults(name: &'static str) {
    std::panic::set_hook(Box::new(move |panic| {
        let place = current().map_or("set-up".to_owned(), |(round, _)| round.to_string());
        eprintln!("soak: the {name} failed in {place}: {panic}");
        // SAFETY: the call takes no pointers. Unlike `exit`, it does not wait for connections to linger.
        unsafe { libc::_exit(1) }
    }));
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            if let Some((round, began)) = current() {
                let limit = if round.is_endless() { KILL_STALL } else { STALL };
                assert!(began.elapsed() < limit, "it has hung for {limit:?}");
            }
        }
    });
}

/// Has all threads share one arena of the allocator. Each further one would keep megabytes of freed memory,
/// which `Footprint` cannot release and would take for a leak.
pub(crate) fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Records the footprint after the warm-up, and checks at the end that the process has not grown.
#[derive(Default)]
pub(crate) struct LeakCheck {
    rounds: u64,
    warm: Option<Footprint>,
}

impl LeakCheck {
    pub(crate) fn count_round(&mut self) {
        self.rounds += 1;
        if self.rounds == WARM_UP {
            self.warm = Some(Footprint::settled());
        }
    }

    pub(crate) fn is_warm(&self) -> bool {
        self.warm.is_some()
    }

    pub(crate) fn assert_no_growth(self, name: &str) {
        let warm = self.warm.expect("every run has a warm-up");
        eprintln!("{name}: from {warm}\n{name}: to   {}", warm.assert_regained());
    }
}
