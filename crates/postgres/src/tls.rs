//! Maps libpq's TLS parameters to the driver's, whose modes of the same name verify less.
//!
//! The driver ignores `sslrootcert` with `require`, and otherwise adds it to the system's roots. Its `verify-ca`
//! therefore accepts a certificate that any public CA has issued to anyone.

use crate::{
    error::{convert_connect_error, describe_tls_error},
    parameters::Parameters,
    passfile::get_default_path,
    pools::CONNECT_TIMEOUT,
    url_config::{get_host_name, uses_unix_socket},
};
use rustls::{
    CertificateError, ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use sendoff_core::StoreError;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use std::{fs, io, path::Path, sync::Arc};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

/// The message that asks PostgreSQL to start TLS: its length, and the code 1234, 5679.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

pub(crate) async fn configure_tls(
    options: PgConnectOptions,
    parameters: &Parameters,
) -> Result<PgConnectOptions, StoreError> {
    let mode = get_requested_mode(parameters)?;
    // libpq never uses TLS on a Unix socket.
    if mode == "disable" || uses_unix_socket(&options) {
        return Ok(options.ssl_mode(PgSslMode::Disable));
    }
    let options = add_client_certificate(options, parameters)?;
    // The driver's `allow` never uses TLS, so it would fail on a server that requires it.
    if matches!(mode, "allow" | "prefer") {
        return Ok(options.ssl_mode(PgSslMode::Prefer));
    }
    let root_file = RootFile::load(parameters)?;
    let has_revocation_list = get_default_path(".postgresql/root.crl", "root.crl").is_some_and(|path| path.exists());
    if has_revocation_list && (root_file.is_some() || mode != "require") {
        return Err(StoreError::Misconfigured(
            "~/.postgresql/root.crl, the default `sslcrl`, is not supported, so a revoked certificate would be accepted"
                .to_owned(),
        ));
    }
    let Some(root_file) = root_file else {
        let driver_mode = if mode == "require" { PgSslMode::Require } else { PgSslMode::VerifyFull };
        // The empty list replaces `PGSSLROOTCERT=system`, which the driver takes for a path.
        return Ok(options.ssl_mode(driver_mode).ssl_root_cert_from_pem(Vec::new()));
    };
    let adds_system_roots = !root_file.contains_system_roots();
    if adds_system_roots {
        root_file.verify_server(&options, parameters.get("hostaddr"), mode).await?;
    }
    let driver_mode =
        if adds_system_roots || mode == "verify-full" { PgSslMode::VerifyFull } else { PgSslMode::VerifyCa };
    Ok(options.ssl_mode(driver_mode).ssl_root_cert_from_pem(root_file.pem))
}

fn get_requested_mode(parameters: &Parameters) -> Result<&str, StoreError> {
    let mode = parameters.get("sslmode").unwrap_or("prefer");
    for (name, value) in [("sslrootcert", "system"), ("sslaccept", "strict")] {
        if parameters.get(name) == Some(value) {
            if mode == "disable" {
                return Err(StoreError::Misconfigured(format!("`{name}={value}` contradicts `sslmode=disable`")));
            }
            return Ok("verify-full");
        }
    }
    let requires_tls = parameters.get("ssl").is_some() || parameters.get("requiressl") == Some("1");
    Ok(if requires_tls && !mode.starts_with("verify-") { "require" } else { mode })
}

fn add_client_certificate(options: PgConnectOptions, parameters: &Parameters) -> Result<PgConnectOptions, StoreError> {
    match (parameters.get("sslcert"), parameters.get("sslkey")) {
        (None, None) => Ok(options),
        (Some(certificate), Some(key)) => Ok(options
            .ssl_client_cert_from_pem(read_pem("`sslcert`", certificate)?)
            .ssl_client_key_from_pem(read_pem("`sslkey`", key)?)),
        _ => Err(StoreError::Misconfigured(
            "`sslcert` and `sslkey` must be given together; for the CA file that Prisma calls `sslcert`, use \
             `sslrootcert`"
                .to_owned(),
        )),
    }
}

/// `value` is a path or, as the driver allows in environment variables, the PEM text itself.
fn read_pem(source: &str, value: impl AsRef<Path>) -> Result<Vec<u8>, StoreError> {
    match value.as_ref().to_str().filter(|text| text.trim_start().starts_with("-----BEGIN")) {
        Some(pem) => Ok(pem.into()),
        None => fs::read(value).map_err(|error| StoreError::Misconfigured(format!("cannot read {source}: {error}"))),
    }
}

/// The CAs that the server's certificate must chain to.
struct RootFile {
    /// Names the file in errors.
    source: &'static str,
    pem: Vec<u8>,
    certificates: Vec<CertificateDer<'static>>,
}

impl RootFile {
    fn load(parameters: &Parameters) -> Result<Option<Self>, StoreError> {
        let default_path = get_default_path(".postgresql/root.crt", "root.crt").filter(|path| path.exists());
        let (source, path) = match (parameters.get("sslrootcert"), default_path) {
            (Some("system"), _) | (None, None) => return Ok(None),
            (Some(path), _) => ("`sslrootcert`", path.into()),
            (None, Some(path)) => ("~/.postgresql/root.crt, the default `sslrootcert`", path),
        };
        let pem = read_pem(source, path)?;
        match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(Some(Self { source, pem, certificates })),
            _ => Err(StoreError::Misconfigured(format!("{source} is not a file of PEM certificates"))),
        }
    }

    /// If so, the driver trusts exactly this file.
    fn contains_system_roots(&self) -> bool {
        rustls_native_certs::load_native_certs().certs.iter().all(|root| self.certificates.contains(root))
    }

    /// Checks the server's certificate against this file alone, on a connection that sends no credentials.
    async fn verify_server(
        &self,
        options: &PgConnectOptions,
        host_address: Option<&str>,
        mode: &str,
    ) -> Result<(), StoreError> {
        let handshake = timeout(CONNECT_TIMEOUT, self.run_handshake(options, host_address)).await;
        let Err(error) = handshake.unwrap_or(Err(sqlx::Error::PoolTimedOut)) else { return Ok(()) };
        let tls_error = match &error {
            sqlx::Error::Io(error) => error.get_ref().and_then(|cause| cause.downcast_ref()),
            _ => None,
        };
        let source = self.source;
        Err(match tls_error {
            Some(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if mode != "verify-full" => StoreError::Misconfigured(format!(
                "the server's TLS certificate lacks this host name in its subjectAltName, and `sslmode={mode}` is \
                 safe without that check only if the system trusts no other CA; put a name that it has in `host` and \
                 the address in `hostaddr`, or set SSL_CERT_FILE to the file of {source} and unset SSL_CERT_DIR"
            )),
            Some(error @ rustls::Error::InvalidCertificate(_)) => {
                let cause = describe_tls_error(error);
                StoreError::Misconfigured(format!("the server's TLS certificate is not valid for {source}: {cause}"))
            }
            _ => convert_connect_error(error, options),
        })
    }

    async fn run_handshake(&self, options: &PgConnectOptions, host_address: Option<&str>) -> sqlx::Result<()> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.certificates.iter().cloned());
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is the provider that sqlx uses")]
        let provider = rustls::crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let host = get_host_name(options);
        let server_name = ServerName::try_from(host.to_owned()).map_err(|error| sqlx::Error::Tls(error.into()))?;

        let mut socket = TcpStream::connect((host_address.unwrap_or(host), options.get_port())).await?;
        socket.write_all(&SSL_REQUEST).await?;
        if socket.read_u8().await? != b'S' {
            return Err(sqlx::Error::Tls("server does not support TLS".into()));
        }
        let mut stream = TlsConnector::from(Arc::new(config)).connect(server_name, socket).await?;
        // Only keeps a warning out of the server's log.
        let _ = stream.shutdown().await;
        Ok(())
    }
}
