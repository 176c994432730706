//! Generates tonic's client and server for the echo service, without protoc.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let echo = Method::builder()
        .name("echo")
        .route_name("Echo")
        .input_type("crate::others::Bytes")
        .output_type("crate::others::Bytes")
        .codec_path("tonic_prost::ProstCodec");
    let service = Service::builder().name("Grpc").package("bench").method(echo.build());
    Builder::new().compile(&[service.build()]);
}
