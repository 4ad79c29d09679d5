use crate::denials::Denials;
use async_nats::{Client, ConnectOptions};
use sendoff_core::{BoxError, Error};
use sendoff_sink_common::{BrokerUrl, Template, TemplateRules, TlsFiles, install_crypto_provider, report_problem};
use std::path::PathBuf;

const MAX_INBOX_PREFIX_BYTES: usize = 256;
const SUBJECT_RULES: TemplateRules = TemplateRules {
    parameter: "subject",
    // A server closes the connection if a protocol line exceeds 4 KiB.
    max_bytes: 2048,
    is_valid: |subject| {
        let is_special = |character: char| matches!(character, '*' | '>') || !character.is_ascii_graphic();
        !subject.starts_with('$') && subject.split('.').all(|token| !token.is_empty() && !token.contains(is_special))
    },
};

pub(crate) struct Settings {
    pub url: BrokerUrl,
    pub subject: Template,
    inbox_prefix: String,
    tls_files: TlsFiles,
    credentials_file: Option<PathBuf>,
    nkey_file: Option<PathBuf>,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let mut url = BrokerUrl::parse(url, ("nats", 4222), ("nats+tls", 4222))?;
        url.reject_path("subject")?;
        let subject = Template::parse(url.take_parameter("subject").as_deref().unwrap_or("{type}"), SUBJECT_RULES)?;
        let inbox_prefix = url.take_parameter("inbox_prefix").unwrap_or_else(|| "_INBOX".to_owned());
        if inbox_prefix.len() > MAX_INBOX_PREFIX_BYTES || !(SUBJECT_RULES.is_valid)(&inbox_prefix) {
            let problem =
                format!("has an `inbox_prefix` that is not a subject of up to {MAX_INBOX_PREFIX_BYTES} bytes");
            return Err(report_problem(&problem));
        }
        let tls_files = url.take_tls_files()?;
        let (credentials_file, nkey_file) = (url.take_file("credentials_file")?, url.take_file("nkey_file")?);
        url.reject_unknown_parameters()?;
        install_crypto_provider();
        Ok(Self { url, subject, inbox_prefix, tls_files, credentials_file, nkey_file })
    }

    /// What selects the account on the server, apart from secrets. Empty for a token, since all tokens share one account.
    pub fn describe_login(&self) -> String {
        let user = self.url.user.clone().filter(|_| self.url.password.is_some());
        let certificate = self.tls_files.identity.as_ref().map(|(certificate, _)| certificate);
        let files = [self.credentials_file.as_ref(), self.nkey_file.as_ref(), certificate].into_iter().flatten();
        Vec::from_iter(user.into_iter().chain(files.map(|path| path.display().to_string()))).join("\n")
    }

    /// Reads the files each time, so that a new connection uses rotated credentials.
    pub async fn connect(&self, denials: Denials) -> Result<Client, BoxError> {
        // The sink replaces a client that has lost its connection, and so gets the error that keeps it out.
        // The client counts an attempt on each server as a reconnect.
        let mut options =
            ConnectOptions::new().name("sendoff").require_tls(self.url.is_tls).max_reconnects(self.url.servers.len());
        options = options.custom_inbox_prefix(&self.inbox_prefix).event_callback(move |event| {
            denials.record_event(event);
            std::future::ready(())
        });
        options = match (self.url.user.clone(), self.url.password.clone()) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            (None, _) => options,
        };
        if let Some(path) = &self.credentials_file {
            options = options.credentials_file(path).await?;
        }
        if let Some(path) = &self.nkey_file {
            options = options.nkey(tokio::fs::read_to_string(path).await?.trim().to_owned());
        }
        if let Some(path) = self.tls_files.ca_file.clone() {
            options = options.add_root_certificates(path);
        }
        if let Some((certificate, key)) = self.tls_files.identity.clone() {
            options = options.add_client_certificate(certificate, key);
        }
        Ok(options.connect(&self.url.servers).await?)
    }
}
