//! The listener serves, and the client has unary calls in flight while it runs one short stream after another.
//! One more stream is open for the whole round, and its end tells the server how the client has ended.

use std::sync::{Arc, Mutex, mpsc};

use fastrand::Rng;
use ringway::{Pool, Result};
use ringway_rpc::{
    CallId, Client, ClientOptions, ErrorKind, Request, Response, Router, Server, ServerOptions,
    StreamReceiver, StreamSender,
};
use ringway_tests::eventually;
use ringway_tests::traffic::{Traffic, pooled};

use crate::round::{Role, Round};
use crate::side::{Side, assert_unused};

const UNARY: u16 = 1;
const SHORT_STREAM: u16 = 2;
const LONG_STREAM: u16 = 3;
/// The most unary calls in flight, and the most items in a short stream.
const MOST: u8 = 32;

type RpcResult<T = ()> = ringway_rpc::Result<T>;

/// The payloads of one method, and how far one end has got in them.
struct Payloads {
    requests: Traffic,
    replies: Traffic,
}

impl Payloads {
    fn new(round: Round, method: u16) -> Self {
        let round = Round { seed: round.seed ^ u64::from(method) << 32, ..round };
        Self { requests: round.traffic(Role::Client), replies: round.traffic(Role::Listener) }
    }

    /// Checks a request at the server, and returns its reply.
    fn answer(&mut self, request: &[u8]) -> &'static [u8] {
        self.requests.check(request);
        self.replies.take()
    }
}

pub(crate) fn run(side: &Side<'_>) -> Result<()> {
    let pool = if side.role == Role::Listener { serve(side) } else { call(side) };
    assert_unused(&pool.map_err(cause)?);
    Ok(())
}

/// The cause of a `Transport` error. Any other error is a fault.
fn cause(error: ringway_rpc::Error) -> ringway::Error {
    assert_eq!(error.kind(), ErrorKind::Transport, "{error}");
    error.transport().expect("a Transport error has a cause").clone()
}

fn serve(side: &Side<'_>) -> RpcResult<Pool> {
    let shared = |method| Arc::new(Mutex::new(Payloads::new(side.round, method)));
    let (calls, items) = (shared(UNARY), shared(SHORT_STREAM));
    let (handler_calls, handler_items) = (calls.clone(), items.clone());
    let (hand_over, long_stream) = mpsc::channel();
    let router = Router::new()
        .raw(UNARY, move |call, answer| {
            let request = call.attachment().unwrap_or(call.body());
            let reply = handler_calls.lock().unwrap().answer(request);
            match call.attachment() {
                Some(_) => answer.send(Response::new("").attach(pooled(call.pool(), reply)?)),
                None => answer.send(reply),
            }
        })
        .stream(SHORT_STREAM, move |call, input, output| {
            answer_items(handler_items.clone(), call.body()[0], input, output)
        })
        .stream(LONG_STREAM, move |_, input, output| {
            hand_over.send((input, output)).expect("the round is over");
            async { Ok(()) }
        });
    let pool = Pool::new();
    let options = ServerOptions::default().config(&side.config().pool(&pool));
    let server = Server::bind_with(side.bind_address(), router, &options)?;
    side.announce(server.local_addr());
    let (mut input, output) = long_stream.recv().expect("the server has dropped its router");
    side.mark_started();
    side.check_end(input.blocking_recv().map(|item| assert_eq!(item, None)).map_err(cause));
    drop((input, output));
    eventually("the server holds nothing of the client's", || {
        let stats = server.stats();
        stats.connections + stats.streams + stats.pending_calls + stats.pending_bytes == 0
    });
    assert_unused(&pool);
    server.shutdown()?;
    count(side, &calls.lock().unwrap(), &items.lock().unwrap());
    Ok(pool)
}

async fn answer_items(
    items: Arc<Mutex<Payloads>>,
    len: u8,
    mut input: StreamReceiver,
    mut output: StreamSender,
) -> RpcResult {
    for _ in 0..len {
        let item = input.recv_ref().await?.expect("a stream has ended early");
        let reply = items.lock().unwrap().answer(item);
        output.send(reply).await?;
    }
    assert_eq!(input.recv_ref().await?, None);
    Ok(())
}

fn count(side: &Side<'_>, calls: &Payloads, items: &Payloads) {
    side.check_total(calls.replies.done + items.replies.done, side.round.count);
    side.count("unary calls", calls.replies.done);
    side.count("stream items", items.requests.done + items.replies.done);
}

fn call(side: &Side<'_>) -> RpcResult<Pool> {
    let options = ClientOptions::default().config(&side.config());
    let mut client = Client::connect_with(side.announced_address(), &options)?;
    let mut long_stream = client.open(Request::new(LONG_STREAM, ""));
    let mut calls = Payloads::new(side.round, UNARY);
    let mut items = Payloads::new(side.round, SHORT_STREAM);
    let mut rng = Rng::with_seed(side.round.seed);
    let mut left = side.round.count;
    let mut end = Ok(());
    side.mark_started();
    while left > 0 && end.is_ok() {
        let [call_count, item_count] = [(); 2].map(|()| {
            let count = rng.u8(..=left.min(MOST.into()) as u8);
            left -= u64::from(count);
            count
        });
        let started =
            (0..call_count).map(|_| start_call(&mut client, &mut calls, rng.u8(..8) == 0));
        let ids = started.collect::<RpcResult<Vec<_>>>()?;
        end = run_stream(&mut client, &mut items, item_count).map_err(cause);
        // Each call must end, also after another has failed.
        for id in ids {
            match client.wait(id) {
                Ok(reply) => calls.replies.check(reply.attachment().unwrap_or(&reply)),
                Err(error) => {
                    side.check_end(Err(cause(error)));
                    calls.replies.take();
                }
            }
        }
    }
    side.check_end(end);
    long_stream.finish(&mut client)?;
    side.check_end(long_stream.recv(&mut client).map(|item| assert_eq!(item, None)).map_err(cause));
    assert_eq!(client.open_calls(), 0);
    count(side, &calls, &items);
    let pool = client.pool().clone();
    if !side.is_peer_killed() {
        client.close()?;
    }
    Ok(pool)
}

fn start_call(client: &mut Client, calls: &mut Payloads, attach: bool) -> RpcResult<CallId> {
    calls.requests.pause();
    let payload = calls.requests.take();
    Ok(if attach {
        client.start(Request::new(UNARY, "").attach(pooled(client.pool(), payload)?))
    } else {
        client.start(Request::new(UNARY, payload))
    })
}

/// Sends `len` items on a new stream, and checks the answer to each.
fn run_stream(client: &mut Client, items: &mut Payloads, len: u8) -> RpcResult {
    let Payloads { requests, replies } = items;
    let mut stream = client.open(Request::new(SHORT_STREAM, [len]));
    let total = requests.done + u64::from(len);
    while requests.done < total {
        let item = requests.upcoming();
        // The server takes no more items while a window of its answers is unread.
        let has_unread = replies.done < requests.done;
        match if has_unread { stream.try_send(client, item) } else { stream.send(client, item) } {
            Err(error) if error.kind() == ErrorKind::Full => {
                replies.check(stream.recv_ref(client)?.expect("a stream has ended early"));
            }
            sent => sent.map(|()| requests.advance(item.len()))?,
        }
    }
    stream.finish(client)?;
    while let Some(item) = stream.recv_ref(client)? {
        replies.check(item);
    }
    assert_eq!(replies.done, total, "a stream has ended early");
    Ok(())
}
