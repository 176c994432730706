//! Checks docs/getting-started.md against the programs in `hello/`, which it runs as two processes.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};

const PAGE: &str = include_str!("../../docs/getting-started.md");

/// The page's code blocks in `language`.
fn blocks(language: &str) -> Vec<&'static str> {
    let fenced = PAGE.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// The address and the output of each run of `program` on the page.
fn runs(program: &str) -> Vec<(&'static str, &'static str)> {
    let command = format!("$ cargo run -q --bin {program} ");
    let blocks = blocks("console").into_iter();
    blocks.filter_map(|block| block.strip_prefix(&command)?.split_once('\n')).collect()
}

/// A server that a failed test does not leave waiting for its client.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_page_shows_the_programs() {
    let programs = [include_str!("../hello/server.rs"), include_str!("../hello/client.rs")];
    assert_eq!(blocks("rust"), programs);
}

#[test]
fn the_programs_print_what_the_page_shows() -> io::Result<()> {
    let (servers, clients) = (runs("server"), runs("client"));
    assert_eq!((servers.len(), clients.len()), (3, 3), "shm://, tcp:// and auto://");
    for ((address, server_output), (dialled, client_output)) in servers.into_iter().zip(clients) {
        assert_eq!(address, dialled);
        // The page's name or port may be taken, so the server picks a free one.
        let any = address.replace("shm://hello", "shm://").replace(":7471", ":0");
        let mut command = Command::new(env!("CARGO_BIN_EXE_hello-server"));
        let mut server = Server(command.arg(any).stdout(Stdio::piped()).spawn()?);
        let mut stdout = BufReader::new(server.0.stdout.take().expect("it is piped"));
        let mut printed = String::new();
        stdout.read_line(&mut printed)?;
        let bound = printed.split_whitespace().last().expect("the server prints its address");

        let client = Command::new(env!("CARGO_BIN_EXE_hello-client")).arg(bound).output()?;
        assert!(client.status.success(), "{address}: {client:?}");
        assert_eq!(String::from_utf8_lossy(&client.stdout), client_output);

        let printed = printed.replace(bound, address) + &io::read_to_string(stdout)?;
        assert_eq!(printed, server_output);
        assert!(server.0.wait()?.success(), "{address}");
    }
    Ok(())
}
