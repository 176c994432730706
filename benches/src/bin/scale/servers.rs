//! The echo servers, each in a process of its own.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use ringway::reactor::{Context, Event, Placement, Reactor};
use ringway::{Config, Connection, Interest, Listener, Poller, TryRecv};
use ringway_benches::{Result, pin};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::LEN;

/// Where the servers of a run listen, and the cores that they and their clients run on.
pub(crate) struct Setup {
    pub(crate) address: String,
    pub(crate) client_core: usize,
    pub(crate) server_core: usize,
}

impl Setup {
    pub(crate) fn is_rdma(&self) -> bool {
        self.address.starts_with("rdma")
    }
}

pub(crate) struct Server {
    child: Child,
    pub(crate) address: String,
}

impl Server {
    /// Starts a server of a kind that [`serve`] knows.
    pub(crate) fn start(setup: &Setup, kind: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--serve", kind, &setup.address, &setup.server_core.to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { address: lines.next().ok_or("the server did not start")??, child })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn fd_count(&self) -> Result<f64> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid()))?.count() as f64)
    }

    /// A size in `/proc/PID/status`. `VmRSS` counts both rings of a shared-memory connection, though the client maps them too.
    pub(crate) fn status_kib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        let line = line.ok_or("no such field")?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }

    /// The share of a core that the server uses in the next `time`. Threads that end meanwhile are left out.
    pub(crate) fn cpu_share(&self, time: Duration) -> Result<f64> {
        let before = self.thread_nanos()?;
        thread::sleep(time);
        let gain = |(thread, nanos)| nanos - before.get(&thread).unwrap_or(&0);
        let nanos = self.thread_nanos()?.into_iter().map(gain).sum();
        Ok(Duration::from_nanos(nanos).div_duration_f64(time))
    }

    fn thread_nanos(&self) -> Result<HashMap<PathBuf, u64>> {
        let mut threads = HashMap::new();
        for task in fs::read_dir(format!("/proc/{}/task", self.pid()))? {
            let task = task?.path();
            if let Ok(stats) = fs::read_to_string(task.join("schedstat")) {
                threads.insert(task, stats.split(' ').next().unwrap_or_default().parse()?);
            }
        }
        Ok(threads)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The main function of a server process. It prints its address.
pub(crate) fn serve(kind: &str, address: &str, core: usize) -> Result {
    pin(core)?;
    // Standard input ends when the parent does, however that ends. The server then exits too.
    thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    match kind {
        "direct" => direct(address),
        "poller" => poller(address),
        "reactor" => reactor(address),
        "tokio" => run_in_task(ringway_task(address.into())),
        _ => run_in_task(unix_task()),
    }
}

fn run_in_task(task: impl Future<Output = Result> + Send + 'static) -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(runtime.spawn(task))?
}

fn listen(address: &str, config: &Config) -> Result<Listener> {
    let listener = Listener::bind_with(address, config)?;
    println!("{}", listener.local_addr());
    Ok(listener)
}

fn direct(address: &str) -> Result {
    let (mut tx, mut rx) = listen(address, &Config::default())?.accept()?.into_split();
    while let Some(message) = rx.recv_ref()? {
        tx.send(&message)?;
    }
    Ok(())
}

fn poller(address: &str) -> Result {
    let mut poller = Poller::new()?;
    let mut events = Vec::new();
    let config = Config::default().share_completion_queue(&poller);
    poller.insert(listen(address, &config)?, Interest::READABLE);
    loop {
        poller.wait(&mut events, None)?;
        for key in events.iter().map(|event| event.key) {
            if let Some(connection) = poller.get_mut::<Connection>(key) {
                let (mut tx, mut rx) = connection.split();
                let echoed = rx.try_recv_ref()?.map(|message| tx.try_send(&message));
                match echoed {
                    TryRecv::Message(sent) => sent?,
                    TryRecv::Empty => {}
                    TryRecv::Closed => drop(poller.remove::<Connection>(key)),
                }
            } else if let Some(listener) = poller.get::<Listener>(key)
                && let Some(conn) = listener.try_accept()?
            {
                poller.insert(conn, Interest::READABLE);
            }
        }
    }
}

pub(crate) fn echo_handler(conn: &mut Context<'_, ()>, (): &mut (), event: Event<'_>) {
    if let Event::Message(message) = event
        && conn.send(&message).is_err()
    {
        conn.abort();
    }
}

fn reactor(address: &str) -> Result {
    let reactor = Reactor::start(echo_handler)?;
    println!("{}", reactor.listen_with(address, &Config::default(), Placement::Spread, || ())?);
    loop {
        thread::park();
    }
}

async fn ringway_task(address: String) -> Result {
    let listener = ringway::tokio::Listener::try_from(listen(&address, &Config::default())?)?;
    let (mut tx, mut rx) = listener.accept().await?.into_split();
    while let Some(message) = rx.recv_ref().await? {
        tx.send(&message).await?;
    }
    Ok(())
}

async fn unix_task() -> Result {
    let name = format!("\0ringway-scale-{}", std::process::id());
    let listener = tokio::net::UnixListener::bind(&name)?;
    println!("{name}");
    let (mut stream, _) = listener.accept().await?;
    let mut message = [0; LEN];
    while stream.read_exact(&mut message).await.is_ok() {
        stream.write_all(&message).await?;
    }
    Ok(())
}
