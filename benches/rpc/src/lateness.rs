//! How late a timer of 1 ms fires beside a busy connection, in the client's runtime and in the server's.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use ringway::tokio::{Connection, Listener};
use ringway_benches::{Result, quantile};
use ringway_rpc::Method;
use ringway_rpc::tokio::Client;

use crate::echo::LEN;
use crate::ours;

/// Runs [`measure`] in the server's runtime.
pub const MEASURE: Method<(), [f64; 2]> = Method::new(2);

const PERIOD: Duration = Duration::from_millis(1);
/// They take about a second.
const SLEEPS: usize = 500;
const TASKS: u64 = 128;

/// The first byte of a raw message, which tells the server whether to send it back.
const DISCARD: u8 = 0;
const SEND_BACK: u8 = 1;

/// The median and the 99th percentile of a sleep's lateness, in microseconds.
pub async fn measure() -> [f64; 2] {
    let mut samples = Vec::new();
    for _ in 0..SLEEPS {
        let start = Instant::now();
        tokio::time::sleep(PERIOD).await;
        samples.push(start.elapsed().saturating_sub(PERIOD).as_secs_f64() * 1e6);
    }
    [0.5, 0.99].map(|share| quantile(&samples, share))
}

/// Serves raw connections, one after another.
pub async fn serve_raw(listener: Listener) -> ringway::Result<()> {
    loop {
        let (mut tx, mut rx) = listener.accept().await?.into_split();
        // The client leaves at any point, so an error only ends its connection.
        while let Ok(Some(message)) = rx.recv_ref().await {
            if message[0] == SEND_BACK && tx.send(&message).await.is_err() {
                break;
            }
        }
    }
}

async fn send_raw(address: &str, first_byte: u8) -> Result {
    let mut conn = Connection::connect(address).await?;
    loop {
        conn.send(&[first_byte; LEN]).await?;
        if first_byte == SEND_BACK {
            conn.recv_ref().await?;
        }
    }
}

/// Prints one row. `load` runs until both ends have measured, and `control` reaches the server.
async fn report(name: &str, control: &Client, load: impl Future<Output = Result>) -> Result {
    let measuring = async {
        let client = tokio::spawn(measure());
        let server = control.invoke(MEASURE, &()).await?;
        Result::Ok((client.await?, server))
    };
    let ([a, b], [c, d]) = match select(pin!(measuring), pin!(load)).await {
        Either::Left((measured, _)) => measured?,
        Either::Right((ended, _)) => return ended.and(Err("the load has ended early".into())),
    };
    println!("{name:<26}{a:>12.0}{b:>12.0}{c:>12.0}{d:>12.0}");
    Ok(())
}

/// Prints the table. Each target is a back end's name, an RPC client, and the address of [`serve_raw`].
pub async fn report_all(targets: [(&str, &Client, &str); 2]) -> Result {
    println!("\nlateness of a 1 ms sleep in µs, with up to 1,000 from tokio's rounding");
    let [a, b, c, d] = ["client p50", "client p99", "server p50", "server p99"];
    println!("{:<26}{a:>12}{b:>12}{c:>12}{d:>12}", "beside");
    let control = targets[0].1;
    report("nothing", control, std::future::pending()).await?;
    for (name, client, raw) in targets {
        report(&format!("raw stream, {name}"), control, send_raw(raw, DISCARD)).await?;
        report(&format!("raw echo, {name}"), control, send_raw(raw, SEND_BACK)).await?;
        let calls = ours::in_tasks(client, TASKS, u64::MAX);
        report(&format!("{TASKS} calling tasks, {name}"), control, calls).await?;
    }
    Ok(())
}
