//! The second process, which runs the server's end of each entry. It reads commands on its standard
//! input, and answers each with a line that holds its readings.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use ringway_benches::{Result, two_cores};

use crate::comparisons::Comparison;
use crate::placement::Placement;
use crate::turn::Turn;
use crate::workload::{BoxedEndpoint, Readings};

/// The first process's handle on the second.
pub(crate) struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    /// The peer gets the same arguments, and so knows the same comparisons.
    pub(crate) fn start() -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--peer").args(std::env::args().skip(1));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("no pipes")?);
        Ok(Self { process, answers })
    }

    /// Has the peer close its ends, and turn to this comparison.
    pub(crate) fn select(&mut self, comparison: &Comparison) -> Result {
        self.command(format!("select\t{}\n", comparison.title))
    }

    pub(crate) fn connect(&mut self, index: usize, address: &str) -> Result {
        self.command(format!("connect\t{index}\t{address}\n"))
    }

    pub(crate) fn run(&mut self, index: usize, count: u64) -> Result {
        self.command(format!("run\t{index}\t{count}\n"))
    }

    fn command(&mut self, line: String) -> Result {
        Ok(self.process.stdin.as_mut().ok_or("no pipes")?.write_all(line.as_bytes())?)
    }

    /// Waits until the peer has finished its command.
    pub(crate) fn wait(&mut self) -> Result<Readings> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            return Err("the peer has died".into());
        }
        line.split_whitespace().map(|word| Ok(word.parse()?)).collect()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This closes the peer's input first, at the end of which the peer exits.
        let _ = self.process.wait();
    }
}

/// The main function of the peer process.
pub(crate) fn serve(all: &[Comparison]) -> Result {
    let cores = two_cores()?;
    let mut comparison = &all[0];
    let mut ends: HashMap<usize, BoxedEndpoint> = HashMap::new();
    for command in std::io::stdin().lines() {
        let mut readings = Readings::new();
        match command?.split('\t').collect::<Vec<_>>()[..] {
            ["select", title] => {
                ends.clear();
                comparison =
                    all.iter().find(|known| known.title == title).ok_or("no such title")?;
            }
            ["connect", index, address] => {
                let index = index.parse()?;
                let turn = Turn::of(comparison, index);
                Placement::Free.apply(cores, cores[1])?;
                if let Some(end) = turn.kind.connect(turn.len, address)? {
                    ends.insert(index, end);
                }
            }
            ["run", index, count] => {
                let index = index.parse()?;
                let turn = Turn::of(comparison, index);
                let end = ends.get_mut(&index).ok_or("no such entry")?;
                turn.placement.apply(cores, cores[1])?;
                readings = end.run_server(turn.workload, turn.len, count.parse()?)?;
            }
            _ => return Err("an unknown command".into()),
        }
        println!("{}", Vec::from_iter(readings.iter().map(f64::to_string)).join(" "));
    }
    Ok(())
}
