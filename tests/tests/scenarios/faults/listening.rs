//! Listeners that run short of file descriptors, are inherited, or outlive their process's change of user.

use std::io::Write;
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use ringway::{Connection, ErrorKind, Listener};
use ringway_tests::limits::SoftLimit;
use ringway_tests::{
    HANG_TIMEOUT, Peer, Target, assert_fails, become_user, eventually, not_run, scenario,
};
use rustix::process::{self, Resource};

use super::many_clients::{advance, small, start};

const NOBODY: u32 = 65534;

/// The kernel limits the file descriptors in flight for each user but root. These clients and their
/// server reach that limit, so they must not be the user that other tests run as.
fn become_dedicated_user() {
    if process::geteuid().is_root() {
        become_user(NOBODY - 77);
    }
}

#[scenario(
    on(sockets),
    because = "an RDMA connection needs more fds, and TLS clients that pause overflow `Config::backlog`"
)]
fn a_server_with_1024_fds_accepts_400_clients_at_once(t: &Target) {
    let server = t.peer().nofile(1024).spawn(|t| {
        become_dedicated_user();
        let listener = t.listen_with(&small(t));
        t.send_line(listener.local_addr());
        let mut conns =
            Vec::from_iter((0..400).map(|_| listener.accept_timeout(HANG_TIMEOUT).unwrap()));
        for conn in &mut conns {
            conn.send(b"welcome").unwrap();
        }
        t.recv_line();
    });
    let client_process = t.peer().nofile(1024).arg(server.recv_line()).spawn(|t| {
        become_dedicated_user();
        let mut clients = start(&t.arg, &small(t), 400);
        // Meanwhile the server's handshake messages, with their files, lie unread.
        std::thread::sleep(Duration::from_millis(500));
        let mut made = Vec::new();
        eventually("all are accepted", || {
            made.extend(advance(&mut clients));
            clients.is_empty()
        });
        for conn in &mut made {
            assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"welcome");
        }
    });
    client_process.join();
    server.send_line("done");
    server.join();
}

#[scenario(on(sockets, tls), because = "it tests the socket acceptor")]
fn a_lack_of_fds_refuses_one_client_at_a_time(t: &Target) {
    t.alone(accept_with_no_fd_free);
}

fn accept_with_no_fd_free(t: &Target) {
    const CLIENTS: usize = 300;
    let server = t.peer().spawn(|t| {
        let listener = t.listen_with(&small(t));
        let shortage = SoftLimit::new(Resource::Nofile, 64);
        let _filler = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        t.send_line(listener.local_addr());
        t.recv_line();
        assert_fails(
            listener.accept_timeout(HANG_TIMEOUT),
            ErrorKind::ResourceLimit,
            &["ulimit -n"],
        );
        // Long enough for a faulty listener to refuse every client.
        std::thread::sleep(Duration::from_millis(300));
        drop(shortage);
        loop {
            if let Err(error) = listener.accept() {
                assert_eq!(error.kind(), ErrorKind::ResourceLimit);
            }
        }
    });
    let clients = start(&server.recv_line(), &small(t), CLIENTS);
    server.send_line("they wait");
    let refused = Vec::from_iter(clients.into_iter().filter_map(|client| client.wait().err()));
    // Ten clients a second are refused, so refusing all of them would take half a minute.
    assert!((1..CLIENTS).contains(&refused.len()), "{} were refused", refused.len());
    assert_fails(Err::<(), _>(refused[0].clone()), ErrorKind::Refused, &["descriptors is 64"]);
    server.kill();
}

#[scenario(on(sockets, tls), because = "the peers are raw sockets")]
fn hundreds_of_silent_clients_keep_nobody_out(t: &Target) {
    t.alone(connect_behind_silent_clients);
}

fn connect_behind_silent_clients(t: &Target) {
    let server = t.peer().nofile(256).spawn(|t| {
        let listener = t.listen_with(&t.config().connect_timeout(Duration::MAX));
        t.send_line(listener.local_addr());
        listener.accept_timeout(HANG_TIMEOUT).unwrap().close().unwrap();
    });
    let address = server.recv_line();
    // More clients than the server has file descriptors, and twenty times its backlog.
    let _silent = Vec::from_iter((0..640).map(|_| -> Box<dyn Write> {
        match address.split_once("://").unwrap() {
            ("tcp" | "tls", place) => Box::new(TcpStream::connect(place).unwrap()),
            (_, name) => {
                let name = SocketAddr::from_abstract_name(format!("ringway/{name}")).unwrap();
                Box::new(UnixStream::connect_addr(&name).unwrap())
            }
        }
    }));
    Connection::connect_with(&address, &small(t)).unwrap();
    server.join();
}

/// Binds at `t.arg`, becomes a daemon, binds again, and serves one client.
fn daemon(t: &Target) {
    let inherited = Listener::bind_with(&t.arg, &t.config()).unwrap();
    let address = inherited.local_addr();
    // Freeing this memory delays the parent's exit, so its file descriptors stay open for a while
    // after `_exit`.
    let ballast = vec![1u8; 64 << 20];
    // SAFETY: the child uses only Ringway and the allocator. The alarm ends it whatever happens.
    unsafe {
        assert_eq!(libc::daemon(1, 1), 0);
        libc::alarm(60);
    }
    std::hint::black_box(&ballast);
    let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert_fails(inherited.try_accept(), ErrorKind::Forked, &[]);
        drop(inherited);
        let listener = Listener::bind_with(&address, &t.config()).unwrap();
        t.send_line(address);
        let mut conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
        conn.send(b"from the daemon").unwrap();
        conn.close().unwrap();
        drop(listener);
        t.send_line("done");
    }));
    // SAFETY: the call takes no pointers.
    unsafe { libc::_exit(served.is_err().into()) }
}

fn assert_daemon_serves(t: &Target, address: &str) {
    let peer = t.peer().arg(address).spawn(daemon);
    let mut conn = Connection::connect_with(peer.recv_line(), &t.config()).unwrap();
    assert_eq!(&conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap()[..], b"from the daemon");
    assert_eq!(peer.recv_line(), "done");
    peer.join();
}

#[scenario(on(sockets, tls), because = "a forked child cannot use RDMA")]
fn a_daemon_can_bind_its_parents_address_again(t: &Target) {
    assert_daemon_serves(t, &t.address);
}

#[scenario(on(shm), because = "only shared memory has socket files")]
fn a_daemon_can_bind_its_parents_socket_file_again(t: &Target) {
    let path = std::env::temp_dir().join(format!("ringway-daemon-{}", std::process::id()));
    assert_daemon_serves(t, &format!("shm://{}", path.display()));
    assert!(!path.exists());
}

#[scenario(on(sockets, tls, device), because = "the model does not survive a fork")]
fn a_child_that_drops_its_inherited_listener_holds_no_address(t: &Target) {
    let peer = t.peer().spawn(|t| {
        let inherited = t.listen();
        let address = inherited.local_addr();
        // SAFETY: the child uses only Ringway and the allocator. The alarm ends it whatever happens.
        unsafe {
            assert_eq!(libc::daemon(1, 1), 0);
            libc::alarm(60);
        }
        drop(inherited);
        t.send_line(address);
        t.recv_line();
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(0) }
    });
    let address = peer.recv_line();
    eventually("the address is free", || Listener::bind_with(&address, &t.config()).is_ok());
    peer.send_line("done");
    peer.join();
}

/// Binds, becomes the user `nobody`, and then sends the address to the parent.
fn listen_and_become_nobody(t: &Target) -> Listener {
    let listener = t.listen();
    become_user(NOBODY);
    t.send_line(listener.local_addr());
    listener
}

/// Starts `body` in a peer that is root. Returns `None` if this process is not.
fn spawn_as_root(t: &Target, body: fn(&Target)) -> Option<Peer> {
    if !process::geteuid().is_root() {
        not_run("it needs root, to become a second user");
        return None;
    }
    Some(t.peer().spawn(body))
}

#[scenario(on(shm), because = "only shared memory checks the user")]
fn a_name_bound_as_root_serves_the_user_that_the_process_becomes(t: &Target) {
    let serve = |t: &Target| {
        let listener = listen_and_become_nobody(t);
        let _conn = listener.accept_timeout(HANG_TIMEOUT).unwrap();
        t.recv_line();
    };
    let Some(server) = spawn_as_root(t, serve) else { return };
    let address = server.recv_line();
    t.peer().unprivileged().arg(&address).alone(|t| drop(Connection::connect(&t.arg).unwrap()));
    assert_fails(Connection::connect(&address), ErrorKind::PermissionDenied, &["user 65534"]);
    server.send_line("done");
    server.join();
}

#[scenario(on(device), one_device_mode, because = "only the real librdmacm minds")]
fn a_change_of_user_after_binding_is_explained(t: &Target) {
    let serve = |t: &Target| {
        let accepted = listen_and_become_nobody(t).accept_timeout(HANG_TIMEOUT);
        let words = ["changed its user", "call setuid first"];
        assert_fails(accepted, ErrorKind::PermissionDenied, &words);
    };
    let Some(server) = spawn_as_root(t, serve) else { return };
    Connection::connect_with(server.recv_line(), &t.config()).unwrap_err();
    server.join();
}
