use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};
use url::Url;

/// How much of a client's traffic is kept for [`Proxy::black_hole_senders_of`].
const MAX_CAPTURED_BYTES: usize = 64 * 1024;

/// A loopback TCP proxy that can cut, swallow or delay the traffic to a server.
pub struct Proxy {
    url: String,
    address: SocketAddr,
    state: Arc<State>,
    acceptor: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct State {
    links: Mutex<Vec<Arc<Link>>>,
    delay_nanos: AtomicU64,
    server_byte_count: AtomicU64,
    swallow_new: AtomicBool,
    stopped: AtomicBool,
}

/// One client's connection, and ours to the server.
struct Link {
    client: TcpStream,
    server: TcpStream,
    swallowing: AtomicBool,
    sent: Mutex<Vec<u8>>,
}

impl Proxy {
    /// Starts a proxy to the PostgreSQL or Redis server at `upstream_url`.
    pub fn start(upstream_url: &str) -> Self {
        let url = parse_url(upstream_url);
        let default_port = if url.scheme().starts_with("redis") { 6379 } else { 5432 };
        let upstream = url.socket_addrs(|| Some(default_port)).expect("the URL names a host");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let address = listener.local_addr().expect("a bound socket has an address");
        let state = Arc::<State>::default();
        let shared = Arc::clone(&state);
        let acceptor = thread::spawn(move || shared.accept(&listener, &upstream));
        Self { url: via_loopback(&url, address.port()), address, state, acceptor: Some(acceptor) }
    }

    /// The upstream URL, through the proxy.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// How many bytes the server has sent.
    pub fn count_server_bytes(&self) -> u64 {
        self.state.server_byte_count.load(SeqCst)
    }

    /// Closes every open connection. New ones work.
    pub fn cut(&self) {
        lock(&self.state.links).iter().for_each(|link| link.close());
    }

    /// Silently drops all traffic, on open connections for good and on new ones until [`heal`](Self::heal).
    pub fn black_hole(&self) {
        self.state.swallow_new.store(true, SeqCst);
        lock(&self.state.links).iter().for_each(|link| link.swallowing.store(true, SeqCst));
    }

    /// Silently drops the traffic of the open connections whose client has sent `text` (say, `LISTEN`) in its first
    /// 64 KiB. Returns how many more connections that silences.
    pub fn black_hole_senders_of(&self, text: &str) -> usize {
        let links = lock(&self.state.links);
        let senders = links.iter().filter(|link| String::from_utf8_lossy(&lock(&link.sent)).contains(text));
        senders.filter(|link| !link.swallowing.swap(true, SeqCst)).count()
    }

    /// Lets new connections through again. Those that lost bytes stay silent.
    pub fn heal(&self) {
        self.state.swallow_new.store(false, SeqCst);
    }

    /// Delays traffic by `one_way` in each direction, without limiting how much is in flight.
    pub fn delay(&self, one_way: Duration) {
        self.state.delay_nanos.store(one_way.as_nanos() as u64, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.stopped.store(true, SeqCst);
        // Only a connection wakes `accept`.
        if let (Ok(_), Some(acceptor)) = (TcpStream::connect(self.address), self.acceptor.take()) {
            acceptor.join().ok();
        }
    }
}

impl State {
    fn accept(&self, listener: &TcpListener, upstream: &[SocketAddr]) {
        thread::scope(|scope| {
            for client in listener.incoming().take_while(|_| !self.stopped.load(SeqCst)) {
                // With the server down, the client sees its connection closed.
                let Ok(link) = client.and_then(|client| self.link(client, upstream)) else { continue };
                scope.spawn(move || {
                    thread::scope(|scope| {
                        scope.spawn(|| self.pump(&link, &link.client, &link.server, Some(&link.sent)));
                        self.pump(&link, &link.server, &link.client, None);
                    });
                    lock(&self.links).retain(|other| !Arc::ptr_eq(other, &link));
                });
            }
            lock(&self.links).iter().for_each(|link| link.close());
        });
    }

    fn link(&self, client: TcpStream, upstream: &[SocketAddr]) -> io::Result<Arc<Link>> {
        let server = TcpStream::connect(upstream)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        // Held while the flag is read, so that `black_hole` cannot miss this link.
        let mut links = lock(&self.links);
        let swallowing = self.swallow_new.load(SeqCst).into();
        let link = Arc::new(Link { client, server, swallowing, sent: Mutex::default() });
        links.push(Arc::clone(&link));
        Ok(link)
    }

    /// Reads on one thread and writes on another, so that the delays of successive chunks overlap.
    fn pump(&self, link: &Link, mut from: &TcpStream, mut to: &TcpStream, record: Option<&Mutex<Vec<u8>>>) {
        let (queue, chunks) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
        thread::scope(|scope| {
            scope.spawn(move || {
                for (due, chunk) in chunks {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    if to.write_all(&chunk).is_err() {
                        break;
                    }
                }
                // A black hole swallows the goodbye too.
                if !link.swallowing.load(SeqCst) {
                    link.close();
                }
            });
            let mut buffer = vec![0; 64 * 1024];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let chunk = &buffer[..length];
                if let Some(mut sent) = record.map(lock).filter(|sent| sent.len() < MAX_CAPTURED_BYTES) {
                    sent.extend_from_slice(chunk);
                }
                if record.is_none() {
                    self.server_byte_count.fetch_add(length as u64, SeqCst);
                }
                let due = Instant::now() + Duration::from_nanos(self.delay_nanos.load(SeqCst));
                if !link.swallowing.load(SeqCst) && queue.send((due, chunk.to_vec())).is_err() {
                    break;
                }
            }
            drop(queue);
        });
    }
}

impl Link {
    fn close(&self) {
        self.client.shutdown(Shutdown::Both).ok();
        self.server.shutdown(Shutdown::Both).ok();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn parse_url(url: &str) -> Url {
    Url::parse(url).expect("the server's URL is valid")
}

/// `url` with a loopback port in place of its own address.
pub(crate) fn via_loopback(url: &Url, port: u16) -> String {
    let mut url = url.clone();
    url.set_host(Some("127.0.0.1")).expect("the URL names a host");
    url.set_port(Some(port)).expect("the URL names a host");
    url.into()
}
