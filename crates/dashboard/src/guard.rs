//! Authorizes a request by its host, its token and, for a change, its origin.

use crate::DashboardError;
use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};
use subtle::ConstantTimeEq;

const HEADERS: [(HeaderName, &str); 6] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'self'; \
         frame-ancestors 'none'",
    ),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // Under `no-referrer` a browser would send `Origin: null` with our own forms.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

#[derive(Clone, Default)]
pub(crate) struct Guard {
    token: Option<String>,
    hosts: Vec<String>,
}

pub(crate) async fn authorize_request(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.build_rejection(&request) {
        Some(rejection) => rejection,
        None => next.run(request).await,
    };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

impl Guard {
    pub fn require_token(&mut self, token: &str) {
        self.token = Some(token.trim().to_owned());
    }

    pub fn allow_host(&mut self, host: &str) {
        // People paste a URL or add a port as often as they give a bare name.
        let uri = host.parse::<Uri>().ok();
        self.hosts.push(uri.as_ref().and_then(Uri::host).unwrap_or(host).to_owned());
    }

    pub fn check_listening_on(&self, address: SocketAddr) -> Result<(), DashboardError> {
        if let Some(host) = self.hosts.iter().find(|host| host.contains('*') || host.parse::<Authority>().is_err()) {
            return Err(DashboardError::InvalidHost(host.clone()));
        }
        match self.token.as_deref() {
            Some("") => Err(DashboardError::BlankToken),
            None if !address.ip().to_canonical().is_loopback() => Err(DashboardError::TokenRequired(address)),
            _ => Ok(()),
        }
    }

    fn build_rejection(&self, request: &Request) -> Option<Response> {
        let headers = request.headers();
        let Some(authority) = get_authority(request) else {
            return Some((StatusCode::BAD_REQUEST, "The request needs a valid Host header.\n").into_response());
        };
        if !self.is_allowed_host(authority.host()) {
            let text = format!(
                "This dashboard does not answer to the host {:?}, as a guard against DNS rebinding. If the name is \
                 yours, pass it to `Dashboard::allow_host` (`--allow-host` on the command line).\n",
                authority.host()
            );
            return Some((StatusCode::FORBIDDEN, text).into_response());
        }
        if !request.method().is_safe() && is_cross_origin(headers, &authority) {
            let text = "A change must come from the dashboard's own pages. A proxy in front of it must pass the Host \
                        header on unchanged.\n";
            return Some((StatusCode::FORBIDDEN, text).into_response());
        }
        if self.token.as_ref().is_some_and(|token| !has_token(headers, token)) {
            let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="sendoff", charset="UTF-8""#)];
            let text =
                "Give the dashboard's token as the password, with any user name, or as `Authorization: Bearer`.\n";
            return Some((StatusCode::UNAUTHORIZED, challenge, text).into_response());
        }
        None
    }

    fn is_allowed_host(&self, host: &str) -> bool {
        // A browser keeps credentials by origin, so a page on a rebound name has no token to send.
        (self.token.is_some() && self.hosts.is_empty())
            || host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
            || self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
    }
}

/// HTTP/2 has the host in the URI, and HTTP/1 in a header.
fn get_authority(request: &Request) -> Option<Authority> {
    let from_header = || Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(from_header).filter(|authority| !authority.as_str().contains('@'))
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and loopback, but `Origin` with every POST. A request with neither is
/// not from a page, so it borrows no one's credentials.
fn is_cross_origin(headers: &HeaderMap, authority: &Authority) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    headers.get(header::ORIGIN).is_some_and(|origin| {
        !Uri::try_from(origin.as_bytes()).is_ok_and(|uri| uri.scheme().is_some() && uri.authority() == Some(authority))
    })
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    !token.is_empty() && parse_token(headers).is_some_and(|offered| offered.as_bytes().ct_eq(token.as_bytes()).into())
}

fn parse_token(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().to_owned()),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.trim().to_owned())
        }
        _ => None,
    }
}
