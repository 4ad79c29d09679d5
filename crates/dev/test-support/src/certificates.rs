use crate::{
    Program,
    program::{or_panic, run},
};
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// The PEM files of a throwaway certificate authority, and of a certificate that it signed for `127.0.0.1` and the
/// user `sendoff`. Servers and clients both present that certificate.
pub struct Certificates {
    /// The authority's certificate.
    pub ca_file: PathBuf,
    /// The signed certificate.
    pub cert_file: PathBuf,
    /// Its key.
    pub key_file: PathBuf,
}

impl Certificates {
    /// Writes the files in `directory`.
    pub fn create(directory: &Path) -> Self {
        let create_certificate = |arguments: &str| {
            let mut openssl = Command::new(Program::OpenSsl.path());
            openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(' '));
            or_panic(run(openssl.args(arguments.split(' ')).current_dir(directory), ""));
        };
        create_certificate("-subj /CN=authority -keyout ca-key.pem -out ca.pem");
        create_certificate(
            "-subj /CN=sendoff -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca-key.pem \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
        );
        let [ca_file, cert_file, key_file] = ["ca.pem", "cert.pem", "key.pem"].map(|name| directory.join(name));
        Self { ca_file, cert_file, key_file }
    }

    /// The parameters of a sink URL that trusts the authority and presents the certificate.
    pub fn format_query(&self) -> String {
        let [ca, certificate, key] = [&self.ca_file, &self.cert_file, &self.key_file].map(|path| path.display());
        format!("ca_file={ca}&cert_file={certificate}&key_file={key}")
    }
}
