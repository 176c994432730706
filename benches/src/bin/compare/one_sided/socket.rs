//! The baseline over TCP: one blocking socket, with one call for each run of consecutive pages. Both ends
//! know the pages, so a single byte asks for a read, and a single byte acknowledges a write.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;

use ringway_benches::Result;
use ringway_benches::pages::{Direction, Request};

use super::arena::Arena;
use super::work::{Role, Work};
use super::{Initiator, Owner, time_each};
use crate::workload::Readings;

struct SocketInitiator {
    stream: TcpStream,
    arena: Arena,
}

struct SocketOwner {
    listener: TcpListener,
    stream: Option<TcpStream>,
    arena: Arena,
}

pub(super) fn initiator(work: Work, address: &str) -> Result<Box<dyn Initiator>> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    Ok(Box::new(SocketInitiator { stream, arena: Arena::new(work, Role::Initiator)? }))
}

pub(super) fn owner(work: Work) -> Result<(Box<dyn Owner>, String)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let arena = Arena::new(work, Role::Owner)?;
    Ok((Box::new(SocketOwner { listener, stream: None, arena }), address))
}

/// The bytes of each run of consecutive pages.
fn runs(pages: &[usize], page_size: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = pages.chunk_by(|page, next| page + 1 == *next);
    runs.map(move |run| run[0] * page_size..(run[0] + run.len()) * page_size)
}

fn send_pages(stream: &mut TcpStream, arena: &Arena, request: &Request) -> Result {
    let (sources, _) = request.sources_and_destinations();
    for run in runs(sources, request.page_size) {
        stream.write_all(&arena[run])?;
    }
    Ok(())
}

fn recv_pages(stream: &mut TcpStream, arena: &mut Arena, request: &Request) -> Result {
    let (_, destinations) = request.sources_and_destinations();
    for run in runs(destinations, request.page_size) {
        stream.read_exact(&mut arena[run])?;
    }
    Ok(())
}

impl Initiator for SocketInitiator {
    fn transfer(&mut self, requests: &[Request]) -> Result<Readings> {
        time_each(requests, |request| match request.direction {
            Direction::Read => {
                self.stream.write_all(&[0])?;
                recv_pages(&mut self.stream, &mut self.arena, request)
            }
            Direction::Write => {
                send_pages(&mut self.stream, &self.arena, request)?;
                Ok(self.stream.read_exact(&mut [0])?)
            }
        })
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        self.arena.read_at(offset, page)
    }
}

impl Owner for SocketOwner {
    fn accept(&mut self) -> Result {
        let (stream, _) = self.listener.accept()?;
        stream.set_nodelay(true)?;
        self.stream = Some(stream);
        Ok(())
    }

    fn serve(&mut self, requests: &[Request]) -> Result {
        let stream = self.stream.as_mut().ok_or("no initiator has connected")?;
        for request in requests {
            match request.direction {
                Direction::Read => {
                    stream.read_exact(&mut [0])?;
                    send_pages(stream, &self.arena, request)?;
                }
                Direction::Write => {
                    recv_pages(stream, &mut self.arena, request)?;
                    stream.write_all(&[0])?;
                }
            }
        }
        Ok(())
    }

    fn read_at(&self, offset: usize, page: &mut [u8]) -> Result {
        self.arena.read_at(offset, page)
    }
}
