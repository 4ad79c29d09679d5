//! A loopback TCP forwarder that can be taken down, and can terminate TLS for a server that has none.

use sendoff_test_support::Certificates;
use std::{net::SocketAddr, sync::Arc};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

/// Stops when it is dropped.
pub struct Gateway {
    pub address: SocketAddr,
    /// Whether to be up, and where to confirm the change.
    commands: mpsc::UnboundedSender<(bool, oneshot::Sender<()>)>,
}

impl Gateway {
    pub async fn start(upstream: String, certificates: Option<&Certificates>) -> Self {
        let acceptor = certificates.map(build_acceptor);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (commands, mut receiver) = mpsc::unbounded_channel();
        let gateway = Self { address: listener.local_addr().unwrap(), commands };
        tokio::spawn(async move {
            let (mut connections, mut is_up) = (JoinSet::new(), true);
            loop {
                tokio::select! {
                    Ok((client, _)) = listener.accept() => if is_up {
                        connections.spawn(forward_connection(client, upstream.clone(), acceptor.clone()));
                    },
                    command = receiver.recv() => {
                        let Some((new_state, confirmation)) = command else { return };
                        is_up = new_state;
                        connections.shutdown().await;
                        confirmation.send(()).unwrap();
                    }
                }
            }
        });
        gateway
    }

    /// Closes every connection. While the gateway is down, it closes new ones at once.
    pub async fn set_up(&self, is_up: bool) {
        let (sender, confirmation) = oneshot::channel();
        self.commands.send((is_up, sender)).unwrap();
        confirmation.await.unwrap();
    }
}

fn build_acceptor(certificates: &Certificates) -> TlsAcceptor {
    let chain = vec![CertificateDer::from_pem_file(&certificates.cert_file).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&certificates.key_file).unwrap();
    #[allow(deprecated, reason = "ring is the only provider in the build")]
    let builder = ServerConfig::builder();
    Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap()).into()
}

async fn forward_connection(
    mut client: TcpStream,
    upstream: String,
    acceptor: Option<TlsAcceptor>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    match acceptor {
        Some(acceptor) => copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await?,
        None => copy_bidirectional(&mut client, &mut server).await?,
    };
    Ok(())
}
