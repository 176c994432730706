//! Declared services, and what happens when the two ends' declarations differ.

use std::collections::HashMap;

use ringway_rpc::{
    Argument, Codec, Context, Error, ErrorKind, Method, Postcard, Protobuf, Result, StreamReceiver,
    StreamSender,
};
use ringway_tests::{Target, assert_pattern, scenario};
use serde::{Deserialize, Serialize};

use crate::calls::buffer;
use crate::service::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Transfer {
    from: u32,
    to: u32,
}

ringway_rpc::service! {
    trait Calculator: Postcard {
        /// Adds the server's offset.
        41 => fn offset(number: i32) -> i32;
        42 => fn count(up_to: u32, output: StreamSender<u32>);
        43 => fn sum(start: i64, input: StreamReceiver<i64>) -> i64;
        44 => fn label(prefix: String, input: StreamReceiver<u8>, output: StreamSender<String>);
        45 => fn transfer(transfer: Transfer);
        46 => fn total(table: HashMap<String, Option<u8>>) -> usize;
    }

    struct CalculatorClient;
}

struct Offset(i32);

impl Calculator for Offset {
    async fn offset(&self, context: &mut Context, number: i32) -> Result<i32> {
        if let Some(token) = context.metadata().get("token").map(<[u8]>::to_vec) {
            context.set_reply_metadata("seen", token);
            context.attach_to_reply(buffer(context.pool(), 1, context.attachment().unwrap().len()));
        }
        // On the reactor too, a handler can wait.
        tokio::task::yield_now().await;
        number.checked_add(self.0).ok_or_else(|| Error::invalid_argument("too large"))
    }

    async fn count(
        &self,
        context: &mut Context,
        up_to: u32,
        mut output: StreamSender<u32>,
    ) -> Result<()> {
        for number in 0..up_to {
            output.attach(buffer(context.pool(), 1, 100)).send(&number).await?;
        }
        context.set_reply_metadata("done", "yes");
        Ok(())
    }

    async fn sum(
        &self,
        _: &mut Context,
        mut sum: i64,
        mut input: StreamReceiver<i64>,
    ) -> Result<i64> {
        while let Some(number) = input.recv().await? {
            sum += number;
        }
        Ok(sum)
    }

    async fn label(
        &self,
        _: &mut Context,
        prefix: String,
        mut input: StreamReceiver<u8>,
        mut output: StreamSender<String>,
    ) -> Result<()> {
        while let Some(number) = input.recv().await? {
            output.send(&format!("{prefix}{number}")).await?;
        }
        Ok(())
    }

    async fn transfer(&self, _: &mut Context, transfer: Transfer) -> Result<()> {
        assert_eq!(transfer, Transfer { from: 1, to: 2 });
        Ok(())
    }

    async fn total(&self, _: &mut Context, table: HashMap<String, Option<u8>>) -> Result<usize> {
        Ok(table.values().flatten().count())
    }
}

fn serve(t: &Target, flavor: Flavor, service: ringway_rpc::Service) -> Service {
    Service::extended(t, flavor, server_options(t), |(on_reactor, on_tokio)| {
        (on_reactor.service(service.clone()), on_tokio.service(service))
    })
}

#[scenario(fewer_cards, one_device_mode)]
fn each_shape_works_from_the_blocking_client(t: &Target) {
    for flavor in FLAVORS {
        let service = serve(t, flavor, Offset(10).into_service());
        let mut client = CalculatorClient(service.client(t));
        assert_eq!(*client.offset(&-21).unwrap(), -11);
        assert_rpc_fails(client.offset(&i32::MAX), ErrorKind::InvalidArgument);
        let argument = Argument::new(&1).with_metadata("token", "abc").attach(buffer(
            client.0.pool(),
            2,
            3000,
        ));
        let reply = client.offset(argument).unwrap();
        assert_eq!(reply.metadata().get("seen"), Some(&b"abc"[..]));
        assert_pattern(reply.attachment().unwrap(), 1, 3000);
        client.transfer(&Transfer { from: 1, to: 2 }).unwrap();
        let table = HashMap::from_iter((0..50).map(|n| (n.to_string(), (n % 2 == 0).then_some(n))));
        assert_eq!(client.total(&table).unwrap().into_inner(), 25);

        let mut numbers = client.count(&3).unwrap();
        let mut sum = client.sum(&100).unwrap();
        let mut labels = client.label(&"#".into()).unwrap();
        while let Some(number) = numbers.recv(&mut client).unwrap() {
            assert_pattern(&numbers.take_attachment().unwrap(), 1, 100);
            sum.send(&mut client, &number.into()).unwrap();
            labels.send(&mut client, &(number as u8)).unwrap();
            assert_eq!(labels.recv(&mut client).unwrap(), Some(format!("#{number}")));
        }
        assert_eq!(numbers.metadata().get("done"), Some(&b"yes"[..]));
        assert_eq!(sum.reply(&mut client).unwrap(), 103);
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn each_shape_works_from_the_async_client(t: &Target) {
    for flavor in ALL_FLAVORS {
        let service = serve(t, flavor, Offset(10).into_service());
        let (address, options) = (service.address.clone(), options(t));
        // Spawned, which shows that its futures are `Send`.
        let calls = async move {
            let client = CalculatorClient(
                ringway_rpc::tokio::Client::connect_with(address, &options).await?,
            );
            assert_eq!(*client.offset(&-21).await?, -11);
            let mut numbers = client.count(&3)?;
            let (mut summands, mut sum) = client.sum(&100)?;
            let (mut to_label, mut labels) = client.label(&"#".into())?;
            while let Some(number) = numbers.recv().await? {
                summands.send(&number.into()).await?;
                to_label.send(&(number as u8)).await?;
                assert_eq!(labels.recv().await?, Some(format!("#{number}")));
            }
            summands.finish();
            sum.reply().await
        };
        let runtime = runtime();
        assert_eq!(runtime.block_on(runtime.spawn(calls)).unwrap().unwrap(), 103);
    }
}

mod mistaken {
    use super::*;

    #[derive(Serialize, Deserialize)]
    pub(super) struct Transfer {
        pub(super) to: u32,
        pub(super) from: u32,
    }

    ringway_rpc::service! {
        trait Calculator: Postcard {
            41 => fn offset(number: u32) -> i32;
            42 => fn count(up_to: u32, output: StreamSender<i32>);
            43 => fn sum(start: i64, input: StreamReceiver<u64>) -> i64;
            45 => fn transfer(transfer: Transfer);
            46 => fn size(table: HashMap<String, Option<u8>>) -> usize;
        }

        pub(super) struct CalculatorClient;
    }
}

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn a_call_with_the_wrong_types_or_name_fails(t: &Target) {
    let service = serve(t, Flavor::Reactor, Offset(0).into_service());
    let mut client = mistaken::CalculatorClient(service.client(t));
    let error = assert_rpc_fails(client.offset(&41), ErrorKind::Codec);
    assert!(error.message().contains("Calculator.offset"), "{error}");
    assert_rpc_fails(client.transfer(&mistaken::Transfer { to: 1, from: 2 }), ErrorKind::Codec);
    assert_rpc_fails(client.size(&HashMap::new()), ErrorKind::Codec);
    assert_rpc_fails(client.count(&1).unwrap().recv(&mut client), ErrorKind::Codec);
    let mut sum = client.sum(&0).unwrap();
    sum.send(&mut client, &41).unwrap();
    assert_rpc_fails(sum.reply(&mut client), ErrorKind::Codec);
    assert_rpc_fails(client.0.invoke(Method::<i32, i32>::new(41), &1), ErrorKind::Codec);
}

#[test]
fn fingerprints_never_change() {
    #[derive(Serialize, Deserialize)]
    enum Shape {
        Unit,
        Newtype(f32),
        Tuple(char, bool),
        Struct { name: String },
    }
    let shapes = vec![
        Shape::Unit,
        Shape::Newtype(0.0),
        Shape::Tuple('a', true),
        Shape::Struct { name: "".into() },
    ];
    let value =
        (shapes, HashMap::from([(1u8, Some(-1i64)), (2, None)]), Transfer { from: 1, to: 2 }, ());
    assert_eq!(Postcard::fingerprint(&-21i32), 0xaf63_b94c_8601_b113);
    assert_eq!(Postcard::fingerprint(&value), 0x1a77_2f4d_fa85_9442);
}

/// Declares a service of orders whose message has these fields.
macro_rules! orders {
    ($module:ident, $name:literal, { $($fields:tt)* }) => {
        mod $module {
            use super::*;

            #[derive(Clone, PartialEq, prost::Message)]
            pub(super) struct Order { $($fields)* }

            impl prost::Name for Order {
                const NAME: &str = $name;
                const PACKAGE: &str = "shop";
            }

            ringway_rpc::service! {
                pub(super) trait Orders: Protobuf {
                    40 => fn echo(order: Order) -> Order;
                }

                pub(super) struct OrdersClient;
            }

            impl Orders for () {
                async fn echo(&self, _: &mut Context, order: Order) -> Result<Order> {
                    Ok(order)
                }
            }
        }
    };
}

orders!(old, "Order", { #[prost(sint32, tag = "1")] pub(super) count: i32 });
orders!(new, "Order", {
    #[prost(sint32, tag = "1")] pub(super) count: i32,
    #[prost(string, tag = "2")] pub(super) note: String,
});
orders!(other, "Refund", { #[prost(uint32, tag = "1")] pub(super) count: u32 });

#[scenario(on(shm), because = "it tests the RPC layer alone")]
fn protobuf_messages_can_gain_fields_but_not_become_others(t: &Target) {
    let old_server = serve(t, Flavor::Reactor, old::Orders::into_service(()));
    let new_server = serve(t, Flavor::Tokio, new::Orders::into_service(()));
    let order = new::Order { count: -21, note: "new".into() };
    let reply = new::OrdersClient(old_server.client(t)).echo(&order).unwrap();
    assert_eq!(*reply, new::Order { count: -21, note: "".into() });
    assert_eq!(
        old::OrdersClient(new_server.client(t)).echo(&old::Order { count: -21 }).unwrap().count,
        -21
    );
    let wrong = other::OrdersClient(old_server.client(t)).echo(&other::Order { count: 41 });
    assert_rpc_fails(wrong, ErrorKind::Codec);
}
