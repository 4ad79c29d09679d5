//! `SCHEME://[USER[:PASSWORD]@]HOST[:PORT][,HOST[:PORT]…][/PATH][?NAME=VALUE&…]`. The `url` crate rejects a list of hosts.

use percent_encoding::percent_decode_str;
use sendoff_core::{Error, hash_key};
use std::{collections::BTreeMap, fs::File, path::PathBuf};

/// Leaves space in a subscriber id for a prefix and the hash.
const MAX_NAME_CHARS: usize = 150;

/// A parsed URL, with every part percent-decoded. No error repeats a part that could be a credential.
pub struct BrokerUrl {
    /// Whether it has the TLS scheme.
    pub is_tls: bool,
    /// `None` if it has no `@`.
    pub user: Option<String>,
    /// `None` if it has only a user.
    pub password: Option<String>,
    /// Each as `HOST:PORT`, sorted.
    pub servers: Vec<String>,
    /// Without the leading slash.
    pub path: String,
    /// The parameters that have not been [taken](Self::take_parameter).
    pub parameters: BTreeMap<String, String>,
    known_names: Vec<&'static str>,
}

/// The PEM files that the parameters `ca_file`, `cert_file` and `key_file` name.
pub struct TlsFiles {
    /// Certificate authorities to trust.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl BrokerUrl {
    /// `plain` and `tls` are each a scheme and its default port.
    pub fn parse(url: &str, plain: (&str, u16), tls: (&str, u16)) -> Result<Self, Error> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let Some((_, default_port)) = [plain, tls].into_iter().find(|(name, _)| *name == scheme) else {
            return Err(report_problem(&format!("must start with {}:// or {}://", plain.0, tls.0)));
        };
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        // An unencoded `/` or `?` in a password would put its parts in the host and the path, which are logged.
        if rest.contains('@') || url.contains('#') {
            return Err(report_problem("needs `/`, `?`, `#` and `@` percent-encoded in its password and parameters"));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (credentials, servers) =
            authority.rsplit_once('@').map_or((None, authority), |(left, right)| (Some(left), right));
        let mut credentials = credentials.into_iter().flat_map(|text| text.splitn(2, ':')).map(decode_part);
        let mut servers =
            servers.split(',').map(|server| parse_server(server, default_port)).collect::<Result<Vec<_>, _>>()?;
        servers.sort();
        Ok(Self {
            is_tls: scheme == tls.0,
            user: credentials.next().transpose()?,
            password: credentials.next().transpose()?,
            servers,
            path: decode_part(path.trim_prefix('/'))?,
            parameters: parse_query(query)?,
            known_names: Vec::new(),
        })
    }

    /// Removes the parameter `name`, and returns its value.
    pub fn take_parameter(&mut self, name: &'static str) -> Option<String> {
        self.known_names.push(name);
        self.parameters.remove(name)
    }

    /// As [`take_parameter`](Self::take_parameter), for the path of a file that must be readable.
    pub fn take_file(&mut self, name: &'static str) -> Result<Option<PathBuf>, Error> {
        let Some(path) = self.take_parameter(name) else { return Ok(None) };
        // The value is left out, in case it is the secret itself.
        File::open(&path).map_err(|error| report_problem(&format!("has a `{name}` that cannot be opened: {error}")))?;
        Ok(Some(path.into()))
    }

    /// Takes the TLS parameters. With the plain scheme they are an error, because they would have no effect.
    pub fn take_tls_files(&mut self) -> Result<TlsFiles, Error> {
        let ca_file = self.take_file("ca_file")?;
        let identity = match (self.take_file("cert_file")?, self.take_file("key_file")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(report_problem("needs both `cert_file` and `key_file`, or neither")),
        };
        if !self.is_tls && (ca_file.is_some() || identity.is_some()) {
            return Err(report_problem("has `ca_file` or `cert_file`, but not the TLS scheme"));
        }
        Ok(TlsFiles { ca_file, identity })
    }

    /// Fails if there is a path, for a sink that takes its destination from the parameter `name`.
    pub fn reject_path(&self, name: &str) -> Result<(), Error> {
        if self.path.is_empty() { Ok(()) } else { Err(report_problem(&format!("takes no path; use `?{name}=`"))) }
    }

    /// Fails if a parameter has not been taken.
    pub fn reject_unknown_parameters(&self) -> Result<(), Error> {
        let Some(name) = self.parameters.keys().next() else { return Ok(()) };
        Err(report_problem(&format!("has the unknown parameter {name:?}; it takes {}", self.known_names.join(", "))))
    }
}

/// `description`, shortened if a subscriber id could not hold it. A hash stands for the omitted text and for
/// `private_text`, which tells destinations apart but must not be shown.
pub fn build_sink_name(description: &str, private_text: &str) -> String {
    let shown: String = description.chars().take(MAX_NAME_CHARS).collect();
    if shown == description && private_text.is_empty() {
        return shown;
    }
    let hash = hash_key(Some(&format!("{description}{private_text}")), Default::default());
    format!("{shown}#{:08x}", hash >> 32)
}

fn parse_server(server: &str, default_port: u16) -> Result<String, Error> {
    let url = url::Url::parse(&format!("broker://{server}")).ok();
    let address = url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(default_port))));
    address.ok_or_else(|| report_problem("needs each server as HOST or HOST:PORT"))
}

fn parse_query(query: &str) -> Result<BTreeMap<String, String>, Error> {
    let mut parameters = BTreeMap::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').ok_or_else(|| report_problem("needs each parameter as NAME=VALUE"))?;
        if parameters.insert(decode_part(name)?, decode_part(value)?).is_some() {
            return Err(report_problem(&format!("has the parameter {name:?} twice")));
        }
    }
    Ok(parameters)
}

fn decode_part(part: &str) -> Result<String, Error> {
    let decoded = percent_decode_str(part).decode_utf8().ok().filter(|text| !text.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| report_problem("has a percent-encoded part that is NUL or not UTF-8"))
}

/// The error for a sink URL, with `problem` as the rest of the sentence.
pub fn report_problem(problem: &str) -> Error {
    Error::Misconfigured(format!("the sink URL {problem}"))
}
