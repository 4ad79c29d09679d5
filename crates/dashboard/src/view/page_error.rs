use super::{Page, Section};
use axum::{
    extract::rejection::{FormRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use sendoff_core::{BusError, InvalidInput, StoreError, error_chain};
use sendoff_runtime::Error;
use std::time::Duration;

/// For a page, and for each step of a change.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why a request failed.
pub(crate) enum PageError {
    Input(String),
    Missing(String),
    /// The dashboard's [`Access`](crate::access::Access) does not allow it.
    Forbidden(&'static str),
    /// The path has no handler for the method.
    MethodNotAllowed,
    /// The form was rendered for another history of the log.
    HistoryChanged,
    Timeout,
    StoreUnavailable(String),
    BusUnavailable(String),
    /// A retry will not help. The text names the fix.
    Permanent(String),
}

pub(crate) async fn run_with_timeout<T, E: Into<PageError>>(
    operation: impl Future<Output = Result<T, E>>,
) -> Result<T, PageError> {
    tokio::time::timeout(TIMEOUT, operation).await.map_err(|_| PageError::Timeout)?.map_err(Into::into)
}

impl PageError {
    /// Shows it under a form, so that what was typed can be corrected.
    pub fn into_page_below(self, section: Section, form: Markup) -> Page {
        let page = self.into_page();
        Page { section: Some(section), body: html! { (form) (page.body) }, ..page }
    }

    fn into_page(self) -> Page {
        let (status, title, cause) = match self {
            Self::Input(cause) => (StatusCode::BAD_REQUEST, "The request is invalid", cause),
            Self::Missing(cause) => (StatusCode::NOT_FOUND, "Not found", cause),
            Self::Forbidden(cause) => (StatusCode::FORBIDDEN, "Not allowed", cause.to_owned()),
            Self::MethodNotAllowed => {
                let cause = "this address does not take that method; nothing was changed";
                (StatusCode::METHOD_NOT_ALLOWED, "Not allowed", cause.to_owned())
            }
            Self::HistoryChanged => {
                let cause = "This form was shown before a restore or a failover, so its ids may now name other dead \
                             letters. Open the list again.";
                (StatusCode::CONFLICT, "The database was restored", cause.to_owned())
            }
            Self::Timeout => {
                let cause = format!("the store or the bus gave no answer in {} s", TIMEOUT.as_secs());
                (StatusCode::SERVICE_UNAVAILABLE, "The request timed out", cause)
            }
            Self::StoreUnavailable(cause) => (StatusCode::SERVICE_UNAVAILABLE, "The store is not answering", cause),
            Self::BusUnavailable(cause) => (StatusCode::SERVICE_UNAVAILABLE, "The bus is not answering", cause),
            Self::Permanent(cause) => (StatusCode::INTERNAL_SERVER_ERROR, "The request failed", cause),
        };
        let is_outage = status == StatusCode::SERVICE_UNAVAILABLE;
        let body = html! {
            section.notice.(if status.is_server_error() { "bad" } else { "warn" }) role="alert" {
                h2 { (title) }
                p.cause { (cause) }
                @if is_outage {
                    p {
                        "Check that it is up and can be reached. Workers resume by themselves when it is back. A \
                         change that you just submitted may have been applied in whole or in part."
                    }
                }
            }
        };
        Page { status, section: None, title: title.to_owned(), body, is_refreshing: is_outage }
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        self.into_page().into_response()
    }
}

impl From<Error> for PageError {
    fn from(error: Error) -> Self {
        let cause = error_chain(&error);
        match error {
            Error::Invalid(_) | Error::Misconfigured(_) | Error::Bus(BusError::Misconfigured(_)) => Self::Input(cause),
            Error::UnknownSubscriber(id) => Self::Missing(format!("there is no subscriber named {id:?}")),
            Error::Store(StoreError::HistoryChanged) => Self::HistoryChanged,
            Error::Store(error) if error.is_transient() => Self::StoreUnavailable(cause),
            Error::Bus(BusError::Unavailable(_)) => Self::BusUnavailable(cause),
            _ => Self::Permanent(cause),
        }
    }
}

impl From<InvalidInput> for PageError {
    fn from(error: InvalidInput) -> Self {
        Error::from(error).into()
    }
}

impl From<QueryRejection> for PageError {
    fn from(rejection: QueryRejection) -> Self {
        Self::Input(rejection.body_text())
    }
}

impl From<FormRejection> for PageError {
    fn from(rejection: FormRejection) -> Self {
        Self::Input(rejection.body_text())
    }
}
