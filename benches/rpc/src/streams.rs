//! Streams items of 64 bytes in each direction. Every byte is written and checked. The contenders take turns in
//! short rounds, and each ratio is the median of the rounds' own.

use std::time::{Duration, Instant};

use ringway::reactor::Reactor;
use ringway::{Connection, Listener};
use ringway_benches::{Result, check, fill, quantile, recv_in_place};
use ringway_rpc::{
    Call, Client, Request, Router, Server, ServerOptions, StreamReceiver, StreamSender,
};

use crate::server_process::{ServerProcess, wait_for_client};
use crate::{others, runtime};

pub const ITEM_LEN: usize = 64;
/// One contender's time in a round.
const TURN: Duration = Duration::from_millis(30);

/// Its number is that of its method.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    FromServer = 1,
    FromClient = 2,
}

#[inline]
pub fn item(serial: u64) -> [u8; ITEM_LEN] {
    let mut item = [0; ITEM_LEN];
    fill(&mut item, serial);
    item
}

pub fn count_in(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("it starts with a count"))
}

/// How a sender hands its items over. It is the ninth byte of a call.
#[derive(Clone, Copy)]
enum Sending {
    OneByOne = 0,
    All = 1,
}

fn request(direction: Direction, sending: Sending, count: u64) -> Request {
    Request::new(direction as u16, [&count.to_le_bytes()[..], &[sending as u8]].concat())
}

async fn send_items(output: &mut StreamSender, order: &[u8]) -> ringway_rpc::Result<()> {
    let items = (0..count_in(order)).map(item);
    if order[8] == Sending::All as u8 {
        return output.send_all(items).await;
    }
    for item in items {
        output.send(&item).await?;
    }
    Ok(())
}

async fn check_items(input: &mut StreamReceiver) -> ringway_rpc::Result<u64> {
    let mut count = 0;
    while let Some(item) = input.recv_ref().await? {
        check(item, ITEM_LEN, count);
        count += 1;
    }
    Ok(count)
}

async fn handle(
    call: Call,
    mut input: StreamReceiver,
    mut output: StreamSender,
) -> ringway_rpc::Result<()> {
    if call.method() == Direction::FromServer as u16 {
        return send_items(&mut output, call.body()).await;
    }
    output.send(&check_items(&mut input).await?.to_le_bytes()).await
}

/// One end of the raw connection, with plain sends and borrowed receives.
fn move_raw(conn: &mut Connection, is_sender: bool, count: u64) -> Result {
    if is_sender {
        (0..count).try_for_each(|serial| conn.send(&item(serial)))?;
        conn.recv_ref()?;
    } else {
        (0..count).try_for_each(|serial| recv_in_place(conn, ITEM_LEN, serial))?;
        conn.send(b"done")?;
    }
    Ok(())
}

pub fn serve(core: usize) -> Result {
    let listener = Listener::bind("shm://")?;
    println!("{}", listener.local_addr());
    std::thread::spawn(move || -> Result {
        let mut conn = listener.accept()?;
        while let Some(order) = conn.recv()? {
            move_raw(&mut conn, order[8] == Direction::FromServer as u8, count_in(&order))?;
        }
        Ok(())
    });
    let options = ServerOptions::default().reactor(Reactor::builder().cores([core]));
    let server =
        Server::bind_with("shm://", Router::new().stream(1, handle).stream(2, handle), &options)?;
    println!("{}\n{}", server.local_addr(), server.listen("tcp://127.0.0.1:0")?);
    runtime()?.block_on(async {
        let mut server = ringway_rpc::tokio::Server::bind("shm://").await?;
        println!("{}\n{}", server.local_addr(), server.listen("tcp://127.0.0.1:0").await?);
        tokio::spawn(
            server.serve(ringway_rpc::tokio::Router::new().stream(1, handle).stream(2, handle)),
        );
        println!("{}", others::serve_tonic().await?);
        wait_for_client().await
    })
}

fn raw(conn: &mut Connection, direction: Direction, count: u64) -> Result<u64> {
    conn.send(&[&count.to_le_bytes()[..], &[direction as u8]].concat())?;
    move_raw(conn, matches!(direction, Direction::FromClient), count).map(|()| count)
}

fn blocking(
    client: &mut Client,
    direction: Direction,
    sending: Sending,
    count: u64,
) -> Result<u64> {
    let mut stream = client.open(request(direction, sending, count));
    if let Direction::FromClient = direction {
        let mut items = (0..count).map(item);
        match sending {
            Sending::OneByOne => items.try_for_each(|item| stream.send(client, &item))?,
            Sending::All => stream.send_all(client, items)?,
        }
        return Ok(count_in(&stream.reply(client)?));
    }
    let mut received = 0;
    while let Some(item) = stream.recv_ref(client)? {
        check(item, ITEM_LEN, received);
        received += 1;
    }
    Ok(received)
}

async fn on_tokio(
    client: &ringway_rpc::tokio::Client,
    direction: Direction,
    sending: Sending,
    count: u64,
) -> Result<u64> {
    let request = request(direction, sending, count);
    let (mut output, mut input) = client.open(request.clone());
    if let Direction::FromServer = direction {
        return Ok(check_items(&mut input).await?);
    }
    send_items(&mut output, request.body()).await?;
    output.finish();
    Ok(count_in(&input.reply().await?))
}

/// Moves a count of items, and returns how many have arrived.
type Run<'a> = Box<dyn FnMut(Direction, u64) -> Result<u64> + 'a>;

/// Takes one turn, and returns the items a second. `count` is adapted to fill the next turn.
fn rate(run: &mut Run<'_>, direction: Direction, count: &mut u64) -> Result<f64> {
    // This untimed run wakes the server, and lets the previous contender's fall asleep.
    run(direction, *count / 8)?;
    let start = Instant::now();
    assert_eq!(run(direction, *count)?, *count);
    let rate = *count as f64 / start.elapsed().as_secs_f64();
    *count = ((rate * TURN.as_secs_f64()) as u64).max(1000);
    Ok(rate)
}

pub fn compare(rounds: usize, cores: [usize; 2]) -> Result {
    let (_server, [raw_address, shm, tcp, tokio_shm, tokio_tcp, tonic]) =
        ServerProcess::start("streams", cores)?;
    let runtime = &runtime()?;
    let mut conn = Connection::connect(raw_address)?;
    let mut tonic = runtime.block_on(others::connect_tonic(&tonic))?;
    let with_blocking = |address, sending| -> Result<Run<'_>> {
        let mut client = Client::connect(address)?;
        Ok(Box::new(move |direction, count| blocking(&mut client, direction, sending, count)))
    };
    let with_tokio = |address, sending| -> Result<Run<'_>> {
        let client = runtime.block_on(ringway_rpc::tokio::Client::connect(address))?;
        Ok(Box::new(move |direction, count| {
            runtime.block_on(on_tokio(&client, direction, sending, count))
        }))
    };
    let mut contenders: [(&str, Run<'_>); 10] = [
        ("raw connection, shm", Box::new(|direction, count| raw(&mut conn, direction, count))),
        ("blocking, shm, send", with_blocking(&shm, Sending::OneByOne)?),
        ("blocking, shm, send_all", with_blocking(&shm, Sending::All)?),
        ("blocking, tcp, send", with_blocking(&tcp, Sending::OneByOne)?),
        ("blocking, tcp, send_all", with_blocking(&tcp, Sending::All)?),
        ("tokio, shm, send", with_tokio(&tokio_shm, Sending::OneByOne)?),
        ("tokio, shm, send_all", with_tokio(&tokio_shm, Sending::All)?),
        ("tokio, tcp, send", with_tokio(&tokio_tcp, Sending::OneByOne)?),
        ("tokio, tcp, send_all", with_tokio(&tokio_tcp, Sending::All)?),
        (
            "tonic, tcp",
            Box::new(|direction, count| {
                runtime.block_on(others::stream_by_tonic(&mut tonic, direction, count))
            }),
        ),
    ];
    for direction in [Direction::FromServer, Direction::FromClient] {
        let mut counts = [1000; 10];
        let mut results = Vec::new();
        // The first two rounds only calibrate `counts`.
        for _ in 0..rounds + 2 {
            let turns = contenders
                .iter_mut()
                .zip(&mut counts)
                .map(|((_, run), count)| rate(run, direction, count));
            results.push(turns.collect::<Result<Vec<_>>>()?);
        }
        let median = |of: &dyn Fn(&Vec<f64>) -> f64| {
            quantile(&Vec::from_iter(results[2..].iter().map(of)), 0.5)
        };
        println!(
            "\n{:<28}{:>12}{:>10}{:>12}",
            format!("{direction:?}"),
            "M items/s",
            "over raw",
            "over tonic"
        );
        for (index, (name, _)) in contenders.iter().enumerate() {
            let [over_raw, over_tonic] =
                [0, 9].map(|other| median(&|rates| rates[index] / rates[other]));
            println!(
                "{name:<28}{:>12.2}{over_raw:>10.2}{over_tonic:>12.1}",
                median(&|rates| rates[index]) / 1e6
            );
        }
    }
    Ok(())
}
