//! Who may ask whom.

use std::io::Write;
use std::os::unix::net::UnixListener;

use ringway::{ErrorKind, monitor};
use ringway_tests::{Target, assert_fails, become_user, scenario};

use super::support::{
    NOBODY, REFUSAL, isolated, opted_in, query, raw_answer, ready, stay, usual_address,
};

const STRANGER: u32 = 65533;

/// A snapshot with nothing in it.
const EMPTY_ANSWER: &[u8] = b"RWST\0\0\0\0";

/// In a peer: takes the usual name of process `pid`, and answers everyone.
fn answer_as(t: &Target, pid: u32) {
    let listener = UnixListener::bind_addr(&usual_address(pid)).unwrap();
    t.send_line("ready");
    for client in listener.incoming() {
        // A client that has checked hangs up.
        let _ = client.unwrap().write_all(EMPTY_ANSWER);
    }
}

/// A change of user clears the signal that ends a peer with its test.
fn change_user(user: u32) {
    become_user(user);
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_process_answers_only_its_own_user_and_root(t: &Target) {
    isolated(t, |t| {
        let roots = opted_in(t.peer());
        let nobodys = opted_in(t.peer().unprivileged());
        assert_eq!(query(nobodys.pid()).unwrap().uid, NOBODY);

        t.peer().unprivileged().arg(nobodys.pid()).alone(|t| {
            assert_eq!(query(t.arg.parse().unwrap()).unwrap().listeners.len(), 1);
        });
        t.peer().unprivileged().arg(roots.pid()).alone(|t| {
            let pid = t.arg.parse().unwrap();
            assert_eq!(raw_answer(pid), REFUSAL);
            assert_fails(query(pid), ErrorKind::PermissionDenied, &["user 0", "as root"]);
        });
        t.peer().arg(nobodys.pid()).alone(|t| {
            change_user(STRANGER);
            assert_eq!(raw_answer(t.arg.parse().unwrap()), REFUSAL);
        });
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_client_takes_no_answer_from_another_user(t: &Target) {
    isolated(t, |t| {
        let willing = ready(t.peer(), |t| {
            change_user(STRANGER);
            answer_as(t, std::process::id());
        });
        assert_eq!(query(willing.pid()).unwrap().uid, STRANGER);
        t.peer().unprivileged().arg(willing.pid()).alone(|t| {
            assert_fails(query(t.arg.parse().unwrap()), ErrorKind::PermissionDenied, &["65533"]);
        });
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_name_that_another_user_has_taken_neither_stops_a_process_nor_fools_a_client(t: &Target) {
    isolated(t, |t| {
        let pid = std::process::id();
        let _squatter =
            ready(t.peer().unprivileged().arg(pid), |t| answer_as(t, t.arg.parse().unwrap()));
        assert_fails(query(pid), ErrorKind::Refused, &["not opted in"]);
        assert_eq!(monitor::processes().unwrap(), []);

        let _listener = t.listen();
        monitor::start().unwrap();
        assert_eq!(query(pid).unwrap().listeners.len(), 1);
        assert_eq!(monitor::processes().unwrap(), [pid]);
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn a_process_that_has_given_up_root_answers_its_new_user(t: &Target) {
    isolated(t, |t| {
        let daemon = ready(t.peer(), |t| {
            monitor::start().unwrap();
            change_user(NOBODY);
            stay(t);
        });
        t.peer().unprivileged().arg(daemon.pid()).alone(|t| {
            for _ in 0..2 {
                assert_eq!(query(t.arg.parse().unwrap()).unwrap().uid, NOBODY);
            }
        });
    });
}

#[scenario(on(shm), because = "the back end plays no part")]
fn in_a_user_namespace_an_unmapped_user_does_not_pass_for_nobody(t: &Target) {
    isolated(t, |t| {
        // To this process, both it and every other user are 65534.
        let contained = opted_in(t.peer().under(&["unshare", "--map-user=65534"]));
        t.peer().arg(contained.pid()).alone(|t| {
            change_user(STRANGER);
            assert_eq!(raw_answer(t.arg.parse().unwrap()), REFUSAL);
        });
    });
}
