//! The process that serves a comparison. It prints its addresses, and ends with its standard input.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use ringway_benches::{Result, pin};

pub struct ServerProcess(Child);

impl ServerProcess {
    /// Starts this program with `--serve`, `what` and one core, pins this thread to another, and reads `N` addresses.
    pub fn start<const N: usize>(what: &str, cores: [usize; 2]) -> Result<(Self, [String; N])> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["--serve", what, &cores[1].to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        pin(cores[0])?;
        let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        let addresses = lines.take(N).collect::<std::io::Result<Vec<_>>>()?;
        Ok((Self(child), addresses.try_into().map_err(|_| "the server did not start")?))
    }

    /// Its resident memory, in KiB.
    pub fn memory(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // `wait` first closes its standard input, which makes it exit.
        let _ = self.0.wait();
    }
}

/// In the server, waits until the client is done.
pub async fn wait_for_client() -> Result {
    tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0])).await??;
    Ok(())
}
