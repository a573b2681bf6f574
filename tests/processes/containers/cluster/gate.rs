//! A way to the API server that can be broken or slowed.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use super::*;

const API_SERVER: &str = "127.0.0.1:6443";
const LONG_BYTES: u64 = 4 << 20;

pub(super) struct Gate {
    pub(super) kubeconfig: String,
    /// `None` while it is shut.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
    /// The next long answer is broken off, which clears this.
    pub(super) cuts_one: Arc<AtomicBool>,
    /// How long the first request on each new connection is held up.
    pub(super) delay_s: Arc<AtomicU64>,
}

impl Gate {
    pub(super) fn to_api_server(market: &Market) -> Self {
        let (listener, open) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Some(Vec::new()))));
        let direct = fs::read_to_string(rig("KUBECONFIG")).unwrap();
        market.write(
            "gate.yaml",
            direct.replace(API_SERVER, &listener.local_addr().unwrap().to_string()),
        );
        let kubeconfig = market.path("gate.yaml").display().to_string();
        let (cuts_one, delay_s) = Default::default();
        let gate = Self {
            kubeconfig,
            open: open.clone(),
            cuts_one: Arc::clone(&cuts_one),
            delay_s: Arc::clone(&delay_s),
        };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(all) = &mut *open.lock().unwrap() else { continue };
                let far = TcpStream::connect(API_SERVER).unwrap();
                let delay = Duration::from_secs(delay_s.load(Relaxed));
                for (from, to, cuts, delay) in [
                    (&near, &far, Arc::default(), delay),
                    (&far, &near, cuts_one.clone(), Duration::ZERO),
                ] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || {
                        let _ = hold_first_request(&mut from, &mut to, delay);
                        let start = io::copy(&mut (&from).take(LONG_BYTES), &mut to);
                        if start.is_ok_and(|bytes| bytes == LONG_BYTES)
                            && !cuts.swap(false, Relaxed)
                        {
                            let _ = io::copy(&mut from, &mut to);
                        }
                        to.shutdown(Shutdown::Both)
                    });
                }
                all.extend([near, far]);
            }
        });
        gate
    }

    pub(super) fn shut(&self, is_shut: bool) {
        let cut = std::mem::replace(&mut *self.open.lock().unwrap(), (!is_shut).then(Vec::new));
        cut.iter().flatten().for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

/// It comes after the two flights of TLS, and much later if the connection has waited in a pool.
fn hold_first_request(from: &mut TcpStream, to: &mut TcpStream, delay: Duration) -> io::Result<()> {
    let mut piece = [0; 4096];
    for _ in 0..2 {
        let length = from.read(&mut piece)?;
        to.write_all(&piece[..length])?;
    }
    from.peek(&mut piece).map(|_| thread::sleep(delay))
}
