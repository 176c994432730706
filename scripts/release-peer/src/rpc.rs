//! Every kind of RPC message, between the side that listens and the one that calls.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use ringway_rpc::{
    Body, Client, ClientOptions, Error, ErrorKind, Method, Request, Response, Router, Server,
    ServerOptions,
};

use crate::payload::{LARGE, check, filled_buf, payload};
use crate::side::Side;

const DIVIDE: Method<(i64, i64), i64> = Method::new(1);
/// Answers with the call's body and attachment.
const ECHO: u16 = 2;
/// Passes the call to the server's main thread.
const DEFER: u16 = 3;
const UNKNOWN: u16 = 0x1234;
const DIVISION_BY_ZERO: u32 = 22;
/// A time limit that is never reached.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

/// A body of this length, which is also its number. It implements [`Body`] as an application would, so
/// it stops compiling if the trait gains a required method.
struct Numbered(usize);

impl Body for Numbered {
    fn size(&self) -> usize {
        self.0
    }

    fn write_to(self, to: &mut [u8]) {
        to.copy_from_slice(payload(self.0, self.0));
    }
}

fn divide((a, b): (i64, i64)) -> Result<i64, Error> {
    a.checked_div(b).ok_or_else(|| Error::application(DIVISION_BY_ZERO, "division by zero"))
}

#[track_caller]
fn assert_division_failed(result: Result<i64, Error>) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Application);
    assert_eq!(error.code(), Some(DIVISION_BY_ZERO));
    assert_eq!(error.message(), "division by zero");
}

pub(crate) fn blocking(side: &mut Side) {
    if side.is_listener { serve(side) } else { call(side) }
}

fn serve(side: &mut Side) {
    let (defer, deferred) = mpsc::channel();
    let defer = Mutex::new(defer);
    let router = Router::new()
        .typed(DIVIDE, divide)
        .raw(ECHO, |call, answer| {
            let mut response = Response::new(call.body());
            if let Some(attachment) = call.attachment() {
                let mut buf = call.pool().alloc(attachment.len())?;
                buf.copy_from_slice(attachment);
                response = response.attach(buf);
            }
            answer.send(response)
        })
        .raw(DEFER, move |call, answer| {
            defer.lock().unwrap().send((call.into_owned(), answer.defer())).unwrap();
            Ok(())
        });
    let options = ServerOptions::default().config(&side.config());
    let server = Server::bind_with(&side.address, router, &options).unwrap();
    side.send_line(server.local_addr());

    let (one_way, _) = deferred.recv().unwrap();
    check(one_way.body(), LARGE, LARGE);
    assert_eq!(one_way.deadline(), None);

    let (timed, responder) = deferred.recv().unwrap();
    let left = timed.deadline().unwrap() - std::time::Instant::now();
    assert!(
        LONG_TIMEOUT / 2 < left && left <= LONG_TIMEOUT,
        "{left:?} are left of {LONG_TIMEOUT:?}"
    );
    side.barrier();
    while !responder.is_cancelled() {
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(responder);

    // The shutdown waits for this call, and meanwhile tells the client that it is closing.
    let (_, responder) = deferred.recv().unwrap();
    let shutdown = std::thread::spawn(|| server.shutdown());
    side.barrier();
    responder.send(b"last").unwrap();
    shutdown.join().unwrap().unwrap();
}

fn call(side: &mut Side) {
    let options = ClientOptions::default().config(&side.config());
    let mut client = Client::connect_with(side.recv_line(), &options).unwrap();
    assert_eq!(client.invoke(DIVIDE, &(-42, 6)).unwrap(), -7);
    assert_division_failed(client.invoke(DIVIDE, &(1, 0)));
    for (method, kind) in [(UNKNOWN, ErrorKind::UnknownMethod), (1, ErrorKind::Codec)] {
        assert_eq!(client.call(Request::new(method, [])).unwrap_err().kind(), kind);
    }

    let lens = (0..side.scale(500)).chain([LARGE, 3 * LARGE]);
    let calls: Vec<_> =
        lens.map(|len| (len, client.start(Request::new(ECHO, Numbered(len))))).collect();
    for (len, id) in calls {
        check(&client.wait(id).unwrap(), len, len);
    }
    // A short body goes beside its attachment, and a long one in a message of its own.
    for len in [0, 240, 241, LARGE] {
        let request = Request::new(ECHO, Numbered(len)).attach(filled_buf(client.pool(), 7, LARGE));
        let reply = client.call(request).unwrap();
        check(&reply, len, len);
        check(reply.attachment().unwrap(), 7, LARGE);
    }

    client.notify(Request::new(DEFER, Numbered(LARGE))).unwrap();
    let timed = client.start(Request::new(DEFER, []).timeout(LONG_TIMEOUT));
    // The client sends queued calls only inside its methods.
    client.call(Request::new(ECHO, [])).unwrap();
    side.barrier();
    assert!(client.cancel(timed));

    let last = client.start(Request::new(DEFER, []));
    let error = loop {
        if let Err(error) = client.call(Request::new(ECHO, [])) {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::ShuttingDown, "{error}");
    side.barrier();
    assert_eq!(&client.wait(last).unwrap()[..], b"last");
}

pub(crate) fn on_tokio(side: &mut Side) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if side.is_listener {
        runtime.block_on(serve_on_tokio(side));
    } else {
        runtime.block_on(call_on_tokio(side));
    }
}

async fn serve_on_tokio(side: &mut Side) {
    let (stop, mut stopped) = tokio::sync::mpsc::unbounded_channel();
    let router = ringway_rpc::tokio::Router::new()
        .typed(DIVIDE, async |argument| divide(argument))
        .raw(ECHO, async |call| Ok(Response::new(call.into_payload())))
        .raw(DEFER, move |_| {
            stop.send(()).unwrap();
            async { Ok(Response::new(b"last")) }
        });
    let options = ServerOptions::default().config(&side.config());
    let server = ringway_rpc::tokio::Server::bind_with(&side.address, &options).await.unwrap();
    side.send_line(server.local_addr());
    server.serve_with_shutdown(router, async { stopped.recv().await.unwrap() }).await.unwrap();
}

async fn call_on_tokio(side: &mut Side) {
    let options = ClientOptions::default().config(&side.config());
    let client =
        ringway_rpc::tokio::Client::connect_with(side.recv_line(), &options).await.unwrap();
    assert_eq!(client.invoke(DIVIDE, &(-42, 6)).await.unwrap(), -7);
    assert_division_failed(client.invoke(DIVIDE, &(1, 0)).await);
    for len in [0, 100, LARGE] {
        let request = Request::new(ECHO, Numbered(len)).timeout(LONG_TIMEOUT);
        check(&client.call(request).await.unwrap(), len, len);
    }
    assert_eq!(&client.call(Request::new(DEFER, [])).await.unwrap()[..], b"last");
    client.close().await.unwrap();
}
