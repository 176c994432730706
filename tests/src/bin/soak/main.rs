//! The soak test: two processes run one round after another, taking turns among the workloads and their two
//! roles, and check every byte. It fails on any error but those that a kill must cause, on a stall, and unless
//! memory and file descriptors stay flat. `scripts/soak --help` tells how to run it.

mod driver;
mod messages;
mod one_sided;
mod options;
mod peer;
mod pubsub;
mod round;
mod rpc;
mod side;
mod watch;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use ringway_tests::certificates::Certificates;

use crate::options::Options;
use crate::peer::{Control, PEER_VARIABLE};
use crate::round::Round;
use crate::side::{Setup, Side};
use crate::watch::LeakCheck;

type Outcome = Result<(), Box<dyn Error>>;

/// A round that lasts this long has hung, even on a crowded machine.
const STALL: Duration = Duration::from_secs(300);
/// The second process sends this line after each round, and the first after the last round.
const DONE: &str = "done";

/// The second process: it takes the other role in each round that the first one sends.
fn follow(options: &Options, certificates: &Certificates) -> Outcome {
    let control = Control::to_parent()?;
    let setup = Setup::new(options, certificates)?;
    let mut leak_check = LeakCheck::default();
    while let Some(round) = Round::decode(&control.recv()) {
        watch::begin(round);
        Side::new(round, round.first_role().other(), &setup, &control).run();
        leak_check.count_round();
        control.send(DONE);
    }
    leak_check.assert_no_growth("second process");
    Ok(())
}

fn run() -> Outcome {
    watch::use_one_arena();
    let options = Options::parse(std::env::args().skip(1))?;
    if let Ok(certificates) = std::env::var(PEER_VARIABLE) {
        watch::exit_on_faults("second process");
        follow(&options, &Certificates::decode(&certificates))
    } else {
        watch::exit_on_faults("first process");
        driver::drive(&options)
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("soak: {error}");
            ExitCode::FAILURE
        }
    }
}
