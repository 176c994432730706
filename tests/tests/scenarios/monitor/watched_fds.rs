//! The application's own file descriptors in a poller.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ringway::{ErrorKind, Interest, Key, Pollable, Poller, Wait, WatchedFd};
use ringway_tests::fork::in_child;
use ringway_tests::limits::SoftLimit;
use ringway_tests::{Target, assert_fails, eventually, scenario};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

fn watch(poller: &mut Poller, value: impl AsFd + Send + 'static, interest: Interest) -> Key {
    poller.insert(WatchedFd::new(value).unwrap(), interest)
}

fn value<T: Send + 'static>(poller: &mut Poller, key: Key) -> &mut T {
    poller.get_mut::<WatchedFd<T>>(key).unwrap().get_mut()
}

fn ready_within(poller: &mut Poller, timeout: Option<Duration>) -> Vec<(Key, Interest)> {
    let mut found = Vec::new();
    poller.wait(&mut found, timeout).unwrap();
    found.sort_by_key(|found| found.key);
    found.iter().map(|found| (found.key, found.ready)).collect()
}

fn ready_now(poller: &mut Poller) -> Vec<(Key, Interest)> {
    ready_within(poller, Some(Duration::ZERO))
}

#[scenario(on(shm), because = "no connection takes part")]
fn a_socket_is_ready_for_as_long_as_it_can_be_read_or_written(_: &Target) {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let mut poller = Poller::new().unwrap();
    let both = Interest::READABLE | Interest::WRITABLE;
    let key = watch(&mut poller, ours, both);
    assert_eq!(ready_now(&mut poller), [(key, Interest::WRITABLE)]);

    let mut written = 0;
    while let Ok(len) = value::<UnixStream>(&mut poller, key).write(&[0; 4096]) {
        written += len;
    }
    assert_eq!(ready_now(&mut poller), []);
    theirs.write_all(b"ab").unwrap();
    for _ in 0..2 {
        assert_eq!(ready_now(&mut poller), [(key, Interest::READABLE)]);
        value::<UnixStream>(&mut poller, key).read_exact(&mut [0]).unwrap();
    }
    assert_eq!(ready_now(&mut poller), []);
    theirs.read_exact(&mut vec![0; written]).unwrap();
    assert_eq!(ready_now(&mut poller), [(key, Interest::WRITABLE)]);

    let mut ours = poller.remove::<WatchedFd<UnixStream>>(key).unwrap().into_inner();
    ours.write_all(b"last").unwrap();
    drop(ours);
    // The end of the file shows that the duplicate is closed too.
    assert_eq!(io::read_to_string(theirs).unwrap(), "last");
}

#[scenario(on(shm), because = "no connection takes part")]
fn a_timer_wakes_a_sleeping_poller(_: &Target) {
    let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).unwrap();
    let it_value = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).unwrap();
    let mut poller = Poller::with_wait(Wait::Sleep).unwrap();
    let key = watch(&mut poller, timer, Interest::READABLE);
    assert_eq!(ready_within(&mut poller, None), [(key, Interest::READABLE)]);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_connection_that_is_always_ready_does_not_starve_a_pipe(t: &Target) {
    let (mut client, server) = t.pair();
    let (reader, mut writer) = io::pipe().unwrap();
    let mut poller = Poller::new().unwrap();
    let busy = (poller.insert(server, Interest::READABLE), Interest::READABLE);
    let pipe = (watch(&mut poller, reader, Interest::READABLE), Interest::READABLE);
    client.send(b"never received").unwrap();
    assert_eq!(ready_within(&mut poller, None), [busy]);

    writer.write_all(b"x").unwrap();
    eventually("the pipe is reported", || ready_within(&mut poller, None) == [busy, pipe]);
}

#[scenario(on(shm), because = "no connection takes part")]
fn a_hang_up_or_an_error_makes_a_descriptor_ready(_: &Target) {
    let mut poller = Poller::new().unwrap();
    let (reader, writer) = io::pipe().unwrap();
    let key = watch(&mut poller, reader, Interest::READABLE);
    assert_eq!(ready_now(&mut poller), []);
    drop(writer);
    assert_eq!(ready_within(&mut poller, None), [(key, Interest::READABLE)]);
    assert_eq!(value::<PipeReader>(&mut poller, key).read(&mut [0]).unwrap(), 0);
    poller.set_interest(key, Interest::NONE).unwrap();
    assert_eq!(ready_now(&mut poller), []);

    // A socket that is connected to itself refuses all others, which gives `POLLERR` alone.
    let [socket, refusing] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    refusing.connect(refusing.local_addr().unwrap()).unwrap();
    socket.connect(refusing.local_addr().unwrap()).unwrap();
    socket.send(b"x").unwrap();
    let key = watch(&mut poller, socket, Interest::READABLE);
    assert_eq!(ready_within(&mut poller, None), [(key, Interest::READABLE)]);
    let error = value::<UdpSocket>(&mut poller, key).recv(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
}

#[scenario(on(shm), because = "no connection takes part")]
fn a_descriptor_that_is_added_twice_is_watched_twice(_: &Target) {
    let (reader, mut writer) = io::pipe().unwrap();
    let reader = Arc::new(reader);
    let mut poller = Poller::new().unwrap();
    let keys = [(); 3].map(|()| watch(&mut poller, reader.clone(), Interest::READABLE));
    assert_eq!(ready_now(&mut poller), []);
    poller.remove::<WatchedFd<Arc<PipeReader>>>(keys[0]).unwrap();
    writer.write_all(b"x").unwrap();
    assert_eq!(ready_now(&mut poller), [keys[1], keys[2]].map(|key| (key, Interest::READABLE)));
}

#[scenario(on(shm), because = "no connection takes part")]
fn what_cannot_be_watched_is_given_back_with_the_reason(t: &Target) {
    t.alone(|_| {
        for path in ["/proc/self/exe", "/", "/dev/null"] {
            let refused = WatchedFd::new(File::open(path).unwrap());
            assert_fails(refused, ErrorKind::InvalidInput, &["regular file", "directly"]);
        }
        let (mut reader, writer) = io::pipe().unwrap();
        let _limit = SoftLimit::no_descriptors();
        let refused = WatchedFd::<PipeWriter>::new(writer).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ResourceLimit);
        refused.into_inner().write_all(b"x").unwrap();
        reader.read_exact(&mut [0]).unwrap();
    });
}

#[scenario(on(shm), because = "no connection takes part")]
fn a_watched_descriptor_can_be_armed_but_not_in_a_forked_child(t: &Target) {
    t.alone(|_| {
        let is_readable = |watched: &mut WatchedFd<PipeReader>| {
            let fd = watched.descriptor().unwrap();
            poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
        };
        let (reader, mut writer) = io::pipe().unwrap();
        let mut watched = WatchedFd::new(reader).unwrap();
        assert_eq!(watched.arm(Interest::READABLE).unwrap(), Interest::NONE);
        assert!(!is_readable(&mut watched));
        writer.write_all(b"x").unwrap();
        assert!(is_readable(&mut watched));

        in_child(watched, |mut watched| {
            assert_fails(watched.arm(Interest::READABLE), ErrorKind::Forked, &[]);
            let mut poller = Poller::new().unwrap();
            let key = poller.insert(watched, Interest::READABLE);
            assert_eq!(ready_now(&mut poller), [(key, Interest::READABLE)]);
        });
    });
}
