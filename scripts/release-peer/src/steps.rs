//! Settings that need steps before the request, which release 0.1.0 lacks: `auto://`, a secret and long user data.

use ringway::Connection;

use crate::payload::close_both_ends;
use crate::side::Side;

/// The older side is an ordinary listener or client throughout. Its application sees only what it can serve.
pub(crate) fn newer_settings(side: &mut Side) {
    side.send_line(cfg!(has_steps));
    let peer_has_steps: bool = side.recv_line().parse().unwrap();
    assert!(cfg!(has_steps) || peer_has_steps, "build.rs has not found the working tree's `auto`");
    match (cfg!(has_steps), side.is_listener) {
        (true, _) if peer_has_steps => {}
        (true, _) => {
            #[cfg(has_steps)]
            newer::run(side);
        }
        (false, true) => {
            let conn = side.connect();
            assert_eq!(conn.info().peer_data, b"last");
            close_both_ends(conn);
        }
        (false, false) => {
            for words in ["has a secret", "dropped the request"] {
                let error = Connection::connect_with(side.recv_line(), &side.config()).unwrap_err();
                assert!(error.to_string().contains(words), "{error}");
                side.barrier();
            }
            close_both_ends(side.connect());
        }
    }
}

#[cfg(has_steps)]
mod newer {
    use ringway::{Connection, ErrorKind, Listener};

    use crate::payload::close_both_ends;
    use crate::side::Side;

    const SECRET: [u8; 16] = [7; 16];

    pub(super) fn run(side: &mut Side) {
        if side.is_listener { listen(side) } else { connect(side) }
    }

    fn connect(side: &mut Side) {
        let address = side.recv_line();
        for (config, kind) in [
            (side.config().secret(SECRET), ErrorKind::PermissionDenied),
            (side.config().user_data([0; 25]), ErrorKind::TooLarge),
        ] {
            assert_eq!(Connection::connect_with(&address, &config).unwrap_err().kind(), kind);
        }
        assert_eq!(ringway::ping(&address).unwrap_err().kind(), ErrorKind::Incompatible);
        let config = side.config().user_data("last").offer_feature("v", "1");
        close_both_ends(
            Connection::connect_with(address.replace("tcp://", "auto://"), &config).unwrap(),
        );
    }

    fn listen(side: &mut Side) {
        let listener = side.listen(&side.config().secret(SECRET));
        side.barrier();
        assert!(listener.try_request().unwrap().is_none());

        let listener = side.listen(&side.config());
        assert_eq!(
            listener.request().unwrap().accept_with(&[0; 117]).unwrap_err().kind(),
            ErrorKind::TooLarge
        );
        side.barrier();

        let listener =
            Listener::bind_with(side.address.replace("tcp://", "auto://"), &side.config()).unwrap();
        side.send_line(listener.local_addr().as_str().replace("auto://", "tcp://"));
        close_both_ends(listener.accept().unwrap());
    }
}
