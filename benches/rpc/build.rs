//! Generates tonic's client and server for the echo and the streams, without protoc.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name, route| {
        Method::builder()
            .name(name)
            .route_name(route)
            .input_type("crate::others::Bytes")
            .output_type("crate::others::Bytes")
            .codec_path("tonic_prost::ProstCodec")
    };
    let download = method("download", "Download").server_streaming();
    let upload = method("upload", "Upload").client_streaming();
    let service = Service::builder().name("Grpc").package("bench");
    let service = [method("echo", "Echo"), download, upload]
        .into_iter()
        .fold(service, |service, method| service.method(method.build()));
    Builder::new().compile(&[service.build()]);
}
