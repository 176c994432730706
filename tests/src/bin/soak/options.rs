//! The command line, which both processes have.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use ringway::Address;

use crate::round::WORKLOADS;

pub(crate) struct Options {
    pub(crate) address: Address,
    pub(crate) messages: u64,
    pub(crate) time: Duration,
    pub(crate) kills: u64,
    /// The workloads that take turns, as indices into `WORKLOADS`.
    pub(crate) workloads: Vec<usize>,
    pub(crate) seed: u64,
    pub(crate) source: Option<IpAddr>,
}

impl Options {
    pub(crate) fn parse(mut args: impl Iterator<Item = String>) -> Result<Self, Box<dyn Error>> {
        let mut address: Address = "shm://".parse()?;
        let mut workloads = Vec::from_iter(0..WORKLOADS.len());
        let mut seed = fastrand::u64(..);
        let mut source = None;
        let mut messages = None;
        let mut seconds = None;
        let mut kills = 0;
        while let Some(arg) = args.next() {
            let mut value = || args.next().ok_or(format!("{arg} needs a value"));
            match &*arg {
                "--messages" => messages = Some(value()?.replace('_', "").parse()?),
                "--seconds" => seconds = Some(value()?.parse()?),
                "--kills" => kills = value()?.replace('_', "").parse()?,
                "--only" => {
                    let name = value()?;
                    let index = WORKLOADS.iter().position(|workload| workload.name == name);
                    workloads = vec![index.ok_or(format!("no workload {name}"))?];
                }
                "--seed" => seed = value()?.parse()?,
                "--source" => source = Some(value()?.parse()?),
                _ if arg.starts_with('-') => return Err(format!("no option {arg}").into()),
                _ => address = arg.parse()?,
            }
        }
        if address.as_str().starts_with("auto://") && address.host() != Some("127.0.0.1") {
            return Err("auto:// is soaked at 127.0.0.1 only".into());
        }
        if messages.is_some() && workloads.iter().all(|&each| WORKLOADS[each].name != "messages") {
            return Err("--messages needs the workload of that name".into());
        }
        let time = Duration::from_secs(match seconds {
            Some(seconds) => seconds,
            None if messages.is_some() => u64::MAX,
            None if kills > 0 => 0,
            None => 10,
        });
        let messages = messages.unwrap_or(u64::MAX);
        Ok(Self { address, messages, time, kills, workloads, seed, source })
    }
}
