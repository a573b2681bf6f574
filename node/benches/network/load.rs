//! Loads a node's HTTP port with clients that each send requests back to back on one connection.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

pub(super) const SECONDS: u32 = 15;
const CLIENTS: usize = 8;

/// Four in five are searches, and their prices vary.
fn route(turn: usize) -> String {
    let price = rand::random_range(200..999);
    match turn % 10 {
        0 => "/v1/prices".to_owned(),
        1 => "/v1/capacity".to_owned(),
        2..6 => format!("/v1/offers?limit=20&q=gpu%3DH100+price%3C0.{price}"),
        _ => format!("/v1/offers?limit=20&q=country%3DSE+vram%3E%3D8+price%3E0.{price}"),
    }
}

fn ask(stream: &mut BufReader<TcpStream>, route: &str) {
    let request = format!("GET {route} HTTP/1.1\r\nhost: bench\r\n\r\n");
    stream.get_mut().write_all(request.as_bytes()).unwrap();
    let mut head = String::new();
    while stream.read_line(&mut head).unwrap() > 2 {}
    assert!(head.starts_with("HTTP/1.1 200"), "{route}: {head}");
    let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    stream.read_exact(&mut vec![0; length.unwrap()]).unwrap();
}

pub(super) fn run(address: SocketAddr) -> String {
    let end = Instant::now() + Duration::from_secs(SECONDS.into());
    let client = move || {
        let (mut stream, mut times) =
            (BufReader::new(TcpStream::connect(address).unwrap()), vec![]);
        while Instant::now() < end {
            let began = Instant::now();
            ask(&mut stream, &route(times.len()));
            times.push(began.elapsed());
        }
        times
    };
    let clients = [(); CLIENTS].map(|()| thread::spawn(client));
    let mut times = clients.map(|it| it.join().unwrap()).concat();
    times.sort();
    let (rate, at) = (times.len() / SECONDS as usize, |share| times[times.len() * share / 100]);
    let (median, p99) = (at(50), at(99));
    format!("{CLIENTS} clients: {rate} requests a second, median {median:.1?}, p99 {p99:.1?}")
}
