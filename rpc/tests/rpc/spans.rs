//! The tracing span of each call.

use std::io::Write;
use std::sync::Mutex;

use ringway_rpc::{Request, Response};
use ringway_tests::{Target, eventually, scenario};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::either_client::EitherClient;
use crate::service::*;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct ToLog;

impl Write for ToLog {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn expect_line(parts: &[&str]) {
    eventually(&format!("a line has {parts:?}"), || {
        let log = String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned();
        log.lines().any(|line| parts.iter().all(|part| line.contains(part)))
    });
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn each_call_has_a_span_at_both_ends(t: &Target) {
    const LOGS: u16 = 30;
    t.alone(|t| {
        let subscriber =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        subscriber.with_span_events(FmtSpan::CLOSE).with_writer(|| ToLog).init();
        for flavor in ALL_FLAVORS {
            let service =
                Service::extended(t, flavor, server_options(t), |(on_reactor, on_tokio)| {
                    let on_reactor = on_reactor.raw(LOGS, |_, answer| {
                        tracing::info!("in the handler");
                        answer.send(b"")
                    });
                    let on_tokio = on_tokio.raw(LOGS, async |_| {
                        tokio::task::yield_now().await;
                        tracing::info!("in the handler");
                        Ok(Response::new(b""))
                    });
                    (on_reactor, on_tokio)
                });
            LOG.lock().unwrap().clear();
            let mut client = EitherClient::connect(flavor, &service.address, &options(t));
            client.call(Request::new(LOGS, b"")).unwrap();
            client.call(Request::new(REFUSE, b"")).unwrap_err();
            expect_line(&["rpc.server{method=30", "peer=shm://", "in the handler"]);
            for span in ["rpc.server", "rpc.client"] {
                expect_line(&[span, "method=30", "close"]);
                expect_line(&[span, "method=4", "error=Application", "close"]);
            }
        }
    });
}
