//! `ringway pipe`: carries standard input to a listener's standard output.
//!
//! Data travels in messages that are not empty, and an empty one marks the end. The listener then
//! answers with the count of bytes that it has written, or earlier with why it cannot write. Only
//! the right count is success, so neither end can mistake a part for the whole.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;

use ringway::{Address, Config, Connection, Listener, Sender};

use crate::bench::options::ModeArg;
use crate::exit::{Failure, Result, Status};
use crate::service::{connect, next_request, note, turn_away};

/// Both ends' user data. The digit is the version of this protocol.
const NAME: &[u8] = b"pipe 1";
/// One read: long enough to hide a message's cost, and short enough to stay in the cache.
const CHUNK: usize = 256 << 10;
/// Eight chunks: well under the usual 8 MiB of lockable memory.
const IN_FLIGHT: usize = 8 * CHUNK;
/// The first byte of an answer.
const WRITTEN: u8 = b'+';
const FAILED: u8 = b'-';
/// For those who expect data to flow both ways, as it does through netcat.
const DIRECTION: &str = "data flows only from `ringway pipe ADDRESS <input` to \
                         `ringway pipe --listen ADDRESS >output`";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Send standard input to the `ringway pipe --listen` at this address
    #[arg(required_unless_present = "listen")]
    address: Option<Address>,

    /// Wait here for one sender, and write what it sends to standard output
    #[arg(short, long, value_name = "ADDRESS", conflicts_with = "address")]
    listen: Option<Address>,

    #[command(flatten)]
    mode: ModeArg,
}

pub(crate) fn run(args: &Args) -> Result {
    let address = args.listen.as_ref().or(args.address.as_ref()).expect("one is required");
    let config = args.mode.apply(Config::default().max_in_flight(IN_FLIGHT), address)?;
    if args.listen.is_some() { receive(address, &config) } else { send(address, config) }
}

fn send(address: &Address, config: Config) -> Result {
    let input = unbuffered(io::stdin())?;
    let conn = connect(address, &config.user_data(NAME), NAME, "ringway pipe --listen")?;
    if input.is_terminal() && !io::stdout().is_terminal() {
        note(format_args!(
            "warning: reading from the terminal, and writing no output; {DIRECTION}"
        ));
    }
    let input_is_file = input.metadata()?.is_file();
    let (mut tx, mut rx) = conn.into_split();
    // Reading has its own thread, so that a dead listener is noticed while the input is silent.
    let (report, outcome) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        // Each report comes before what wakes the main thread, and fails only once that has left.
        let sent = send_all(input, &mut tx).and_then(|total| {
            let _ = report.send(Ok(total));
            Ok(tx.send(&[])?)
        });
        if let Err(Stop::Here(failure)) = sent {
            let _ = report.send(Err(failure));
            tx.abort();
        }
    })?;
    let answer = rx.recv();
    let sent = outcome.try_iter().last().transpose()?;
    let text = match answer?.as_deref() {
        Some([WRITTEN, count @ ..]) if sent.is_some_and(|sent| count == sent.to_le_bytes()) => {
            // An empty file is what the user asked to send.
            if sent == Some(0) && !input_is_file {
                note(format_args!("warning: nothing was sent; {DIRECTION}"));
            }
            return Ok(());
        }
        Some([FAILED, why @ ..]) => {
            format!("the listener could not write everything: {}", String::from_utf8_lossy(why))
        }
        _ => "the listener did not confirm that it wrote everything".into(),
    };
    rx.abort();
    Err(Failure::new(Status::Lost, text))
}

/// Why sending ended early.
enum Stop {
    Here(Failure),
    /// The receiving half knows more.
    Peer,
}

impl From<ringway::Error> for Stop {
    fn from(error: ringway::Error) -> Self {
        use ringway::ErrorKind::{Closed, PeerLost};
        if matches!(error.kind(), Closed | PeerLost) {
            Self::Peer
        } else {
            Self::Here(error.into())
        }
    }
}

/// Reads straight into the messages, and returns how many bytes there were.
fn send_all(mut input: File, tx: &mut Sender) -> std::result::Result<u64, Stop> {
    let mut total = 0;
    loop {
        let mut slot = tx.reserve(CHUNK)?;
        match input.read(&mut slot) {
            Ok(0) => return Ok(total),
            Ok(len) => {
                slot.truncate(len);
                slot.send()?;
                total += len as u64;
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => {
                let text = format!("cannot read standard input: {cause}");
                return Err(Stop::Here(Failure::new(Status::Failed, text)));
            }
        }
    }
}

fn receive(address: &Address, config: &Config) -> Result {
    let mut output = unbuffered(io::stdout())?;
    let mut conn = accept_one(address, config)?;
    let mut total = 0u64;
    let cause = loop {
        let message = conn.recv_ref()?.ok_or_else(|| {
            Failure::new(Status::Lost, "the sender closed before the end of its input")
        })?;
        match output.write_all(&message) {
            Ok(()) if message.is_empty() => break None,
            Ok(()) => total += message.len() as u64,
            Err(cause) => break Some(cause),
        }
    };
    let Some(cause) = cause else {
        if total == 0 && has_unread_input() {
            note(format_args!("warning: nothing came, and standard input is unread; {DIRECTION}"));
        }
        conn.send(&[&[WRITTEN][..], &total.to_le_bytes()].concat())?;
        return Ok(conn.close()?);
    };
    // If this does not arrive, the sender still fails, for want of a count.
    let _ = conn.send(&[&[FAILED], cause.to_string().as_bytes()].concat());
    let _ = conn.close();
    Err(io::Error::new(cause.kind(), format!("cannot write standard output: {cause}")).into())
}

/// A device that cannot tell, such as /dev/null, counts as empty.
fn has_unread_input() -> bool {
    rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes != 0)
}

/// The listener goes with this call, so a second sender is refused and not left waiting.
fn accept_one(address: &Address, config: &Config) -> Result<Connection> {
    let listener = Listener::bind_with(address, config)?;
    note(format_args!("listening at {}", listener.local_addr()));
    loop {
        let request = next_request(&listener)?;
        if request.user_data() != NAME {
            turn_away(request, "this is `ringway pipe --listen`, for a pipe of its version");
            continue;
        }
        match request.accept_with(NAME) {
            Err(error) if error.kind() == ringway::ErrorKind::PeerLost => note(error),
            conn => return Ok(conn?),
        }
    }
}

/// The standard streams' own buffers would cost a copy, and hold back what was said to be written.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}
