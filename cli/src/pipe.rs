//! `ringway pipe`: carries standard input to a listener's standard output.
//!
//! Data travels in non-empty messages, and an empty message marks the end. The listener then answers
//! with a [`Confirmation`], or earlier with `FAILED` and the reason why it cannot write. Only the
//! right count of bytes is success, so neither end can mistake a part of the data for the whole.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;

use bytemuck::{Pod, Zeroable};
use ringway::{Address, Config, Connection, ErrorKind, Listener, Sender};

use crate::access::{AccessArgs, Role, is_auto};
use crate::bench::options::ModeArg;
use crate::exit::{Failure, Result, Status};
use crate::service::{connect, next_request, print_note, reject};

/// Both ends' user data. The digit is the version of this protocol.
const SERVICE_NAME: &[u8] = b"pipe 1";
/// The most bytes in one read and one message: enough to hide a message's cost, and few enough to stay
/// in the cache.
const READ_LEN: usize = 256 << 10;
/// Eight messages: well under the usual limit of 8 MiB on locked memory.
const MAX_IN_FLIGHT: usize = 8 * READ_LEN;
/// The first byte of a [`Confirmation`].
const WRITTEN: u8 = b'+';
/// The first byte of the answer that reports a failure. Its text follows.
const FAILED: u8 = b'-';
/// For those who expect data to flow both ways, as it does through netcat.
const DIRECTION_HINT: &str = "data flows only from `ringway pipe ADDRESS <input` to \
                         `ringway pipe --listen ADDRESS >output`";

/// The listener's answer once it has written everything.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Confirmation {
    /// `WRITTEN`.
    tag: u8,
    /// The count of bytes, as a little-endian `u64`.
    count: [u8; 8],
}

const _: () = assert!(size_of::<Confirmation>() == 9);

impl Confirmation {
    fn encode(count: u64) -> [u8; size_of::<Self>()] {
        bytemuck::cast(Self { tag: WRITTEN, count: count.to_le_bytes() })
    }
}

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

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) fn run(args: &Args) -> Result {
    let address = args.listen.as_ref().or(args.address.as_ref()).expect("one is required");
    let config = args.mode.apply(Config::default().max_in_flight(MAX_IN_FLIGHT), address)?;
    match args.listen {
        Some(_) => receive(address, &args.access.apply(config, address, Role::Listener)?),
        None => send(address, args.access.apply(config, address, Role::Client)?),
    }
}

fn send(address: &Address, config: Config) -> Result {
    let input = unbuffered(io::stdin())?;
    let conn =
        connect(address, &config.user_data(SERVICE_NAME), SERVICE_NAME, "ringway pipe --listen")?;
    if input.is_terminal() && !io::stdout().is_terminal() {
        print_note(format_args!(
            "warning: reading from the terminal, and writing no output; {DIRECTION_HINT}"
        ));
    }
    let is_input_file = input.metadata()?.is_file();
    let (mut tx, mut rx) = conn.into_split();
    // Reading has its own thread, so that a dead listener is noticed while the input is silent.
    let (result_tx, result_rx) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        // Each result is queued before the empty message or the abort that makes `rx.recv()` return.
        // Queueing fails only if the main thread has returned already.
        let sent = send_all(input, &mut tx).and_then(|total| {
            let _ = result_tx.send(Ok(total));
            Ok(tx.send(&[])?)
        });
        if let Err(SendFailure::Local(failure)) = sent {
            let _ = result_tx.send(Err(failure));
            tx.abort();
        }
    })?;
    let answer = rx.recv();
    let sent = result_rx.try_iter().last().transpose()?;
    let text = match answer?.as_deref() {
        Some(answer) if sent.is_some_and(|sent| answer == Confirmation::encode(sent)) => {
            // An empty file is no mistake, but other empty input suggests that the ends are swapped.
            if sent == Some(0) && !is_input_file {
                print_note(format_args!("warning: nothing was sent; {DIRECTION_HINT}"));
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
enum SendFailure {
    Local(Failure),
    /// The peer has gone. The receiving half reports why.
    PeerGone,
}

impl From<ringway::Error> for SendFailure {
    fn from(error: ringway::Error) -> Self {
        use ErrorKind::{Closed, PeerLost};
        if matches!(error.kind(), Closed | PeerLost) {
            Self::PeerGone
        } else {
            Self::Local(error.into())
        }
    }
}

/// Reads straight into the messages, and returns how many bytes there were.
fn send_all(mut input: File, tx: &mut Sender) -> std::result::Result<u64, SendFailure> {
    let mut total = 0;
    loop {
        let mut slot = tx.reserve(READ_LEN)?;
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
                return Err(SendFailure::Local(Failure::new(Status::Failed, text)));
            }
        }
    }
}

fn receive(address: &Address, config: &Config) -> Result {
    let mut output = unbuffered(io::stdout())?;
    let mut conn = accept_one(address, config)?;
    let mut total = 0u64;
    let write_error = loop {
        let message = conn.recv_ref()?.ok_or_else(|| {
            Failure::new(Status::Lost, "the sender closed before the end of its input")
        })?;
        match output.write_all(&message) {
            Ok(()) if message.is_empty() => break None,
            Ok(()) => total += message.len() as u64,
            Err(cause) => break Some(cause),
        }
    };
    let Some(cause) = write_error else {
        if total == 0 && has_unread_input() {
            print_note(format_args!(
                "warning: nothing came, and standard input is unread; {DIRECTION_HINT}"
            ));
        }
        conn.send(&Confirmation::encode(total))?;
        return Ok(conn.close()?);
    };
    // If this does not arrive, the sender still fails, since it gets no confirmation.
    let _ = conn.send(&[&[FAILED], cause.to_string().as_bytes()].concat());
    let _ = conn.close();
    Err(io::Error::new(cause.kind(), format!("cannot write standard output: {cause}")).into())
}

/// Whether standard input has bytes waiting. A device that cannot tell, such as /dev/null, has none.
fn has_unread_input() -> bool {
    rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes != 0)
}

/// Accepts one sender. The listener is closed on return, so a second is refused and not left waiting.
fn accept_one(address: &Address, config: &Config) -> Result<Connection> {
    let listener = Listener::bind_with(address, config)?;
    print_note(format_args!("listening at {}", listener.local_addr()));
    loop {
        let request = next_request(&listener)?;
        if request.user_data() != SERVICE_NAME {
            reject(request, "this is `ringway pipe --listen`, for a pipe of its version");
            continue;
        }
        match request.accept_with(SERVICE_NAME) {
            Err(error) if error.kind() == ErrorKind::PeerLost => print_note(error),
            // The sender tries its next back end.
            Err(error) if error.kind() == ErrorKind::Unavailable && is_auto(address) => {
                print_note(error)
            }
            conn => return Ok(conn?),
        }
    }
}

/// A standard stream as a plain file. Its buffer in `std` would cost a copy, and could still hold bytes
/// that the listener has confirmed as written.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    Ok(stream.as_fd().try_clone_to_owned()?.into())
}
