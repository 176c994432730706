//! A key-value store over RPC: typed methods, big values as attachments, and a clean shutdown.
//!
//! `cargo run --release --example kv_store [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. Server and client share a process here; apart, their code is the same.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use ringway::{Config, Pool, SharedBuf};
use ringway_rpc::{Client, Error, ErrorKind, Method, Result, Router, Server, ServerOptions};

/// Takes a key, with the value attached. Tells whether the key is new.
const PUT: Method<String, bool> = Method::new(1);
/// Takes a key. The reply has the value attached.
const GET: Method<String, ()> = Method::new(2);
const DELETE: Method<String, bool> = Method::new(3);
/// Takes a prefix. Gives each key that has it, with the length of its value.
const LIST: Method<String, Vec<(String, usize)>> = Method::new(4);

const NO_VALUE: u32 = 400;
const NOT_FOUND: u32 = 404;

type Store = Arc<RwLock<BTreeMap<String, SharedBuf>>>;

fn router(store: Store) -> Router {
    let [for_put, for_get, for_delete] = [(); 3].map(|()| store.clone());
    Router::new()
        .raw(PUT.number(), move |call, answer| {
            let key = PUT.argument(call.body())?;
            let sent = call.attachment().ok_or_else(|| Error::application(NO_VALUE, "no value"))?;
            // The one copy: on shared memory the attachment lies in the client's pages.
            let mut value = call.pool().try_alloc(sent.len())?;
            value.copy_from_slice(sent);
            let is_new = for_put.write().unwrap().insert(key, value.freeze()).is_none();
            answer.send(PUT.response(&is_new)?)
        })
        .raw(GET.number(), move |call, answer| {
            let key = GET.argument(call.body())?;
            let value = for_get.read().unwrap().get(&key).cloned();
            let value =
                value.ok_or_else(|| Error::application(NOT_FOUND, format!("no key {key:?}")))?;
            // No copy, however many clients read it at once.
            answer.send(GET.response(&())?.attach(value))
        })
        .typed(DELETE, move |key| Ok(for_delete.write().unwrap().remove(&key).is_some()))
        .typed(LIST, move |prefix| {
            let store = store.read().unwrap();
            let found =
                store.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
            Ok(found.map(|(key, value)| (key.clone(), value.len())).collect())
        })
}

fn main() -> Result<()> {
    run(&std::env::args().nth(1).unwrap_or("shm://".into()))
}

fn run(address: &str) -> Result<()> {
    // One pool lets a value go to any client as it is. The clients must then trust each other.
    let options = ServerOptions::default().config(&Config::default().pool(&Pool::new()));
    let server = Server::bind_with(address, router(Store::default()), &options)?;
    println!("serving at {}", server.local_addr());

    // Three calls in flight at once.
    let mut client = Client::connect(server.local_addr())?;
    for (key, len, byte) in [("frames/1", 1 << 20, 1), ("frames/2", 1 << 19, 2), ("note", 5, 3)] {
        let mut value = client.pool().alloc(len)?;
        value.fill(byte);
        client.start(PUT.request(&key.into())?.attach(value));
    }
    while client.drain(|_, reply| assert!(PUT.result(&reply.unwrap()).unwrap())) > 0 {}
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
