//! A bank as an RPC service, in two processes: a declared service with state, a secret, callers, middleware, a
//! stream and a shutdown.
//!
//! `cargo run --release --example rpc_service [ADDRESS]` starts both processes. To start them yourself, set
//! `BANK_SECRET` to the same 16 or more characters for each, and give `--serve ADDRESS` to one and
//! `--call ADDRESS` to the other. The server shuts down when its input ends (Ctrl-D).

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use ringway::Config;
use ringway_rpc::tokio::{Router, Server};
use ringway_rpc::{
    Argument, Call, Client, ClientOptions, Context, Error, ErrorKind, Postcard, Result,
    ServerOptions, StreamSender,
};
use serde::{Deserialize, Serialize};
use tower::ServiceBuilder;

type BoxError = Box<dyn std::error::Error>;

const SECRET_VARIABLE: &str = "BANK_SECRET";

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    cents: i64,
    note: String,
}

// A real program puts this in a crate that its server and its clients share.
ringway_rpc::service! {
    /// Keeps an account for each caller.
    trait Bank: Postcard {
        /// Returns the new balance, which cannot be negative.
        1 => fn book(entry: Entry) -> i64;
        /// Sends the caller's entries, from this index on.
        2 => fn statement(first: usize, output: StreamSender<Entry>);
    }

    struct BankClient;
}

/// The state of one connection.
struct Customer(String);

/// The state that all connections share.
#[derive(Default)]
struct Ledger {
    accounts: Mutex<HashMap<String, Vec<Entry>>>,
}

fn customer(context: &Context) -> String {
    context.state::<Customer>().expect("`on_connect` has made it").0.clone()
}

impl Bank for Ledger {
    async fn book(&self, context: &mut Context, entry: Entry) -> Result<i64> {
        let mut accounts = self.accounts.lock().unwrap();
        let entries = accounts.entry(customer(context)).or_default();
        let balance = entries.iter().map(|entry| entry.cents).sum::<i64>().checked_add(entry.cents);
        let balance = balance
            .filter(|&cents| cents >= 0)
            .ok_or_else(|| Error::permission_denied("no overdraft"))?;
        entries.push(entry);
        Ok(balance)
    }

    async fn statement(
        &self,
        context: &mut Context,
        first: usize,
        mut output: StreamSender<Entry>,
    ) -> Result<()> {
        let entries = self.accounts.lock().unwrap().get(&customer(context)).cloned();
        for entry in entries.ok_or_else(|| Error::not_found("no account"))?.iter().skip(first) {
            output.send(entry).await?;
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(address: &str, secret: &str) -> Result<()> {
    let options = ServerOptions::default()
        .config(&Config::default().secret(secret))
        // Whoever has the secret is trusted to give its own name.
        .on_connect(|peer| match str::from_utf8(peer.user_data()) {
            Ok(name) if !name.is_empty() => Ok(Customer(name.into())),
            _ => Err(Error::unauthenticated("give your name as the user data")),
        })
        .on_disconnect(|peer| eprintln!("server: connection {} has ended", peer.connection_id()));
    let server = Server::bind_with(address, &options).await?;
    println!("{}", server.local_addr());
    let monitor = server.monitor();

    let service = ServiceBuilder::new()
        .timeout(Duration::from_secs(30))
        .map_request(|call: Call| {
            let request_id = call.metadata().get("request-id").map(String::from_utf8_lossy);
            eprintln!("server: method {}, request {request_id:?}", call.method());
            call
        })
        .service(Router::new().service(Ledger::default().into_service()));
    let end_of_input =
        tokio::task::spawn_blocking(|| std::io::stdin().read_to_end(&mut Vec::new()));
    server.serve_with_shutdown(service, async { drop(end_of_input.await) }).await?;
    let stats = monitor.stats();
    eprintln!(
        "server: shut down after {} calls, of which {} failed",
        stats.calls, stats.failed_calls
    );
    Ok(())
}

fn call(address: &str, secret: &str) -> Result<()> {
    let connect = |config: Config| {
        let options = ClientOptions::default().config(&config).timeout(Duration::from_secs(30));
        Client::connect_with(address, &options).map(BankClient)
    };
    println!("with no secret: {}", connect(Config::default()).unwrap_err());
    println!("with no name: {:?}", connect(Config::default().secret(secret)).unwrap_err());

    let mut bank = connect(Config::default().secret(secret).user_data(b"customer-17"))?;
    for (cents, note) in [(5000, "salary"), (-1200, "books"), (-9000, "bicycle")] {
        let entry = Entry { cents, note: note.into() };
        match bank.book(Argument::new(&entry).with_metadata("request-id", note)) {
            Ok(balance) => println!("{note}: the balance is {}", *balance),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                println!("{note}: {error}")
            }
            Err(error) => return Err(error),
        }
    }
    let mut statement = bank.statement(&0)?;
    while let Some(entry) = statement.recv(&mut bank)? {
        println!("statement: {entry:?}");
    }
    bank.0.close()
}

/// Starts the server as a child process, with a new secret, and calls it.
fn run_both(address: &str) -> std::result::Result<(), BoxError> {
    let mut random = [0; 16];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut random)?;
    let secret = format!("{:032x}", u128::from_le_bytes(random));
    let mut server = Command::new(std::env::current_exe()?)
        .args(["--serve", address])
        .env(SECRET_VARIABLE, &secret)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(server.stdout.take().expect("piped")).lines();
    call(&lines.next().ok_or("the server did not start")??, &secret)?;
    // `wait` first ends the server's input.
    if server.wait()?.success() { Ok(()) } else { Err("the server failed".into()) }
}

fn main() -> std::result::Result<(), BoxError> {
    let secret = || std::env::var(SECRET_VARIABLE).map_err(|_| format!("set {SECRET_VARIABLE}"));
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--serve", address] => Ok(serve(address, &secret()?)?),
        ["--call", address] => Ok(call(address, &secret()?)?),
        [address] => run_both(address),
        [] => run_both("shm://"),
        _ => Err("the arguments are: [--serve | --call] ADDRESS".into()),
    }
}
