//! A key-value store over RPC: typed methods, large values as attachments, and a clean shutdown.
//!
//! `cargo run --release --example kv_store [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. Server and client share a process here; in two, their code is the same.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use ringway::{Config, Pool, SharedBuf};
use ringway_rpc::{
    Answer, CallRef, Client, Error, ErrorKind, Method, Result, Router, Server, ServerOptions,
};

/// Takes a key, with the value attached. Returns whether the key is new.
const PUT: Method<String, bool> = Method::new(1);
/// Takes a key. The reply has the value attached.
const GET: Method<String, ()> = Method::new(2);
/// Takes a key. Returns whether it existed.
const DELETE: Method<String, bool> = Method::new(3);
/// Takes a prefix. Returns each key that starts with it, and the length of its value.
const LIST: Method<String, Vec<(String, usize)>> = Method::new(4);

// The application's own error codes.
const NO_VALUE: u32 = 400;
const NOT_FOUND: u32 = 404;

#[derive(Default)]
struct Store {
    values: RwLock<BTreeMap<String, SharedBuf>>,
}

impl Store {
    fn put(&self, call: CallRef<'_>, answer: Answer<'_>) -> Result<()> {
        let key = PUT.argument(call.body())?;
        let Some(attachment) = call.attachment() else {
            return Err(Error::application(NO_VALUE, "no value"));
        };
        // This is the only copy. On shared memory the attachment lies in the client's pages.
        let mut value = call.pool().try_alloc(attachment.len())?;
        value.copy_from_slice(attachment);
        let old_value = self.values.write().unwrap().insert(key, value.freeze());
        answer.send(PUT.response(&old_value.is_none())?)
    }

    fn get(&self, call: CallRef<'_>, answer: Answer<'_>) -> Result<()> {
        let key = GET.argument(call.body())?;
        let Some(value) = self.values.read().unwrap().get(&key).cloned() else {
            return Err(Error::application(NOT_FOUND, format!("no key {key:?}")));
        };
        // The value is sent zero-copy, however many clients read it at once.
        answer.send(GET.response(&())?.attach(value))
    }

    fn delete(&self, key: &str) -> bool {
        self.values.write().unwrap().remove(key).is_some()
    }

    fn list(&self, prefix: &str) -> Vec<(String, usize)> {
        let values = self.values.read().unwrap();
        let found =
            values.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        found.map(|(key, value)| (key.clone(), value.len())).collect()
    }
}

fn router(store: Arc<Store>) -> Router {
    let put_store = store.clone();
    let get_store = store.clone();
    let delete_store = store.clone();
    // A method that uses an attachment needs a raw handler.
    Router::new()
        .raw(PUT.number(), move |call, answer| put_store.put(call, answer))
        .raw(GET.number(), move |call, answer| get_store.get(call, answer))
        .typed(DELETE, move |key| Ok(delete_store.delete(&key)))
        .typed(LIST, move |prefix| Ok(store.list(&prefix)))
}

fn main() -> Result<()> {
    run(&std::env::args().nth(1).unwrap_or("shm://".into()))
}

fn run(address: &str) -> Result<()> {
    // With one pool, a value goes to any client without a copy. The clients must then trust each other.
    let config = Config::default().pool(&Pool::new());
    let options = ServerOptions::default().config(&config);
    let server = Server::bind_with(address, router(Arc::default()), &options)?;
    println!("serving at {}", server.local_addr());

    // Three calls in flight at once.
    let mut client = Client::connect(server.local_addr())?;
    for (key, len, byte) in [("frames/1", 1 << 20, 1), ("frames/2", 1 << 19, 2), ("note", 5, 3)] {
        let mut value = client.pool().alloc(len)?;
        value.fill(byte);
        client.start(PUT.request(&key.into())?.attach(value));
    }
    while client.open_calls() > 0 {
        client.drain(|_id, reply| {
            let is_new = PUT.result(&reply.unwrap()).unwrap();
            assert!(is_new);
        });
    }
    println!("frames: {:?}", client.invoke(LIST, &"frames/".into())?);

    let reply = client.call(GET.request(&"frames/2".into())?)?;
    let value = reply.attachment().expect("GET attaches the value");
    assert!(value.len() == 1 << 19 && value.iter().all(|&byte| byte == 2));
    println!("frames/2 has {} bytes", value.len());

    assert!(client.invoke(DELETE, &"note".into())?);
    let missing = client.invoke(GET, &"note".into()).unwrap_err();
    assert_eq!(missing.code(), Some(NOT_FOUND));
    println!("after deleting: {missing}");

    // A shutdown finishes the calls in flight, and later ones are known not to have run.
    let last = client.start(LIST.request(&String::new())?);
    server.shutdown()?;
    println!("{} keys at shutdown", LIST.result(&client.wait(last)?)?.len());
    assert_eq!(client.invoke(LIST, &String::new()).unwrap_err().kind(), ErrorKind::ShuttingDown);
    Ok(())
}

#[test]
fn the_store_works_and_shuts_down_cleanly() -> Result<()> {
    run("shm://")
}
