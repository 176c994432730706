//! Another process of this program, which is given lines on its standard input and answers on its standard
//! output.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use ringway_benches::Result;

pub(crate) struct Peer {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub(crate) fn start(arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process =
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("no pipes")?);
        Ok(Self { process, answers })
    }

    pub(crate) fn tell(&mut self, line: impl std::fmt::Display) -> Result {
        Ok(self
            .process
            .stdin
            .as_mut()
            .ok_or("no pipes")?
            .write_all(format!("{line}\n").as_bytes())?)
    }

    pub(crate) fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            return Err("a peer has died".into());
        }
        Ok(line.trim_end().into())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This closes the peer's input first, at the end of which the peer exits.
        let _ = self.process.wait();
    }
}
