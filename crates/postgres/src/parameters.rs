//! Splits a URL into libpq's connection parameters, and refuses those that cannot be honoured.
//!
//! The driver's parser ignores a parameter that it does not know, and logs its value. No error here holds a value.

use percent_encoding::percent_decode_str;
use sendoff_core::StoreError;
use std::{env, str::FromStr};

/// The driver applies these as libpq does.
pub(crate) const DRIVER_PARAMETERS: &[&str] =
    &["application_name", "dbname", "host", "hostaddr", "port", "statement-cache-capacity", "user"];

/// This crate applies these.
const OWN_PARAMETERS: &[&str] =
    &["listen_url", "max_connections", "passfile", "password", "schema", "sslcert", "sslkey", "sslrootcert"];

/// These tune another client, and affect neither protection nor which database is reached.
const IGNORED_PARAMETERS: &[&str] = &[
    // libpq
    "client_encoding",
    "connect_timeout",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "load_balance_hosts",
    "sslcompression",
    "sslnegotiation",
    "tcp_user_timeout",
    // Prisma and node-postgres
    "connection_limit",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pool",
    "pool_timeout",
    "socket_timeout",
    "statement_cache_size",
    "uselibpqcompat",
    // Supabase
    "supa",
];

/// Each is refused unless it has one of the values beside it.
const RESTRICTED_PARAMETERS: &[(&str, &[&str])] = &[
    ("channel_binding", &["disable", "prefer"]),
    ("gssencmode", &["disable", "prefer"]),
    ("pgbouncer", &["true", "false"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("requiressl", &["0", "1"]),
    ("service", &[]),
    ("ssl", &["true"]),
    ("ssl_min_protocol_version", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
    ("sslaccept", &["strict", "accept_invalid_certs"]),
    ("sslcertmode", &["allow"]),
    ("sslcrl", &[]),
    ("sslcrldir", &[]),
    ("sslidentity", &[]),
    ("sslmode", &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
    ("sslpassword", &[]),
    ("sslsni", &["1"]),
    ("target_session_attrs", &["any", "primary", "read-write"]),
];

/// libpq's variables that the driver ignores or does not validate. It reads the others itself.
const ENVIRONMENT_VARIABLES: &[(&str, &str)] = &[
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPASSFILE", "passfile"),
    ("PGPASSWORD", "password"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGSERVICE", "service"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLROOTCERT", "sslrootcert"),
];

/// Names and values, in the order of the URL.
#[derive(Clone, Default)]
pub(crate) struct Parameters(Vec<(String, String)>);

impl Parameters {
    /// The `url` crate cannot parse libpq's forms with an empty host or with several hosts.
    pub fn parse(url: &str) -> Result<Self, StoreError> {
        let Some(("postgres" | "postgresql", rest)) = url.trim().split_once("://") else {
            return Err(create_syntax_error("wrong scheme"));
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        // After a `/` or `?` in a password, its parts would be taken for the host and the database, and be printed.
        let has_at_sign = |pair: &str| pair.split('=').next().is_some_and(|name| name.contains('@'));
        if database.contains('@') || query.split('&').any(has_at_sign) {
            return Err(create_syntax_error("`@` after the host"));
        }
        let (credentials, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (host, port) = address.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((address, ""));

        let mut parameters = Self::default();
        for (name, value) in
            [("user", user), ("password", password), ("host", host), ("port", port), ("dbname", database)]
        {
            let value = percent_decode_str(value).decode_utf8().map_err(|_| create_syntax_error("invalid UTF-8"))?;
            if !value.is_empty() {
                parameters.add(name, &value, "the database URL")?;
            }
        }
        let mut may_be_in_password = query.contains('@');
        // In libpq a `+` is itself, as passwords and paths need. Other clients write it for a space.
        let keeps_plus = |pair: &str| ["pass", "ssl", "listen_url"].iter().any(|prefix| pair.starts_with(prefix));
        let pairs = query.split('&').map(|pair| match keeps_plus(pair) {
            true => pair.replace('+', "%2B"),
            false => pair.to_owned(),
        });
        let query = pairs.collect::<Vec<_>>().join("&");
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let name = resolve_alias(&name);
            if !is_known(name) {
                return Err(create_unknown_error(name, may_be_in_password));
            }
            parameters.add(name, &value, "the database URL")?;
            may_be_in_password |= matches!(name, "password" | "listen_url");
        }
        Ok(parameters)
    }

    /// Fills in the parameters that the URL lacks from libpq's environment variables.
    pub fn add_environment(&mut self) -> Result<(), StoreError> {
        for &(variable, name) in ENVIRONMENT_VARIABLES {
            if let Some(value) = env::var(variable).ok().filter(|value| !value.is_empty() && self.get(name).is_none()) {
                self.add(name, &value, variable)?;
            }
        }
        Ok(())
    }

    /// The last value given. As in libpq, an empty one means none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_allowing_empty(name).filter(|value| !value.is_empty())
    }

    pub fn get_allowing_empty(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// `expected` describes a valid value, for the error.
    pub fn get_parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, StoreError> {
        let create_error = |_| create_syntax_error(&format!("`{name}` must be {expected}"));
        self.get(name).map(str::parse).transpose().map_err(create_error)
    }

    /// Every `options` and `options[NAME]`, which the driver joins.
    pub fn get_server_options(&self) -> impl Iterator<Item = &(String, String)> {
        self.0.iter().filter(|(name, _)| is_server_option(name))
    }

    fn add(&mut self, name: &str, value: &str, source: &str) -> Result<(), StoreError> {
        if matches!(name, "host" | "hostaddr" | "port") && value.contains(',') {
            return Err(StoreError::Misconfigured(format!(
                "`{name}` in {source} lists several hosts, which is not supported; give one that leads to the primary"
            )));
        }
        // In the startup message, it would end the value and start another parameter.
        if value.contains('\0') {
            return Err(StoreError::Misconfigured(format!("`{name}` in {source} contains a NUL character")));
        }
        let value = match RESTRICTED_PARAMETERS.iter().find(|(key, _)| *key == name) {
            Some((_, accepted)) => {
                let found = accepted.iter().find(|candidate| candidate.eq_ignore_ascii_case(value));
                found.ok_or_else(|| create_unsupported_error(name, accepted, source))?
            }
            None => value,
        };
        self.0.push((name.to_owned(), value.to_owned()));
        Ok(())
    }
}

/// The driver's other spellings.
fn resolve_alias(name: &str) -> &str {
    match name {
        "ssl-mode" => "sslmode",
        "ssl-ca" | "ssl-root-cert" => "sslrootcert",
        "ssl-cert" => "sslcert",
        "ssl-key" => "sslkey",
        name => name,
    }
}

fn is_server_option(name: &str) -> bool {
    name == "options" || name.strip_circumfix("options[", ']').is_some()
}

fn is_known(name: &str) -> bool {
    [DRIVER_PARAMETERS, OWN_PARAMETERS, IGNORED_PARAMETERS].iter().any(|names| names.contains(&name))
        || RESTRICTED_PARAMETERS.iter().any(|(key, _)| *key == name)
        || is_server_option(name)
}

fn create_syntax_error(cause: &str) -> StoreError {
    StoreError::Misconfigured(format!(
        "the database URL is not valid ({cause}); write postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
         with special characters percent-encoded"
    ))
}

fn create_unknown_error(name: &str, may_be_in_password: bool) -> StoreError {
    if may_be_in_password || !name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')) {
        return create_syntax_error("an unknown parameter, whose name may be part of a password");
    }
    StoreError::Misconfigured(format!("`{name}` in the database URL is an unknown parameter; correct or remove it"))
}

fn create_unsupported_error(name: &str, accepted: &[&str], source: &str) -> StoreError {
    let problem = match accepted {
        [] => "is not supported".to_owned(),
        _ => format!("supports only {}", accepted.join(", ")),
    };
    let advice = match name {
        "channel_binding" => "; to authenticate the server, replace it with `sslmode=verify-full`",
        "ssl" => "; use `sslmode`",
        "sslidentity" | "sslpassword" => "; give `sslcert` and an unencrypted `sslkey`, both in PEM",
        _ => "",
    };
    StoreError::Misconfigured(format!("`{name}` in {source} {problem}{advice}"))
}
