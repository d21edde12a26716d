//! The error responses that the edge and the gateway generate themselves, each with a `Porthole-Error` header.

use std::borrow::Cow;

use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderName, HeaderValue, Response, StatusCode};

use crate::proxy::{self, Body};

pub(crate) const PORTHOLE_ERROR: HeaderName = HeaderName::from_static(porthole_wire::ERROR_HEADER);
pub(crate) const BAD_BODY: &str = "The request's body is malformed or incomplete.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Code {
    BadRequest,
    TokenMissing,
    TokenInvalid,
    TokenExpired,
    Forbidden,
    CrossSiteForm,
    SignInFailed,
    EgressDenied,
    SandboxNotFound,
    RateLimited,
    PortClosed,
    UpstreamFailed,
    PluginFailed,
    Waking,
    Asleep,
    WakeFailed,
    WakeDisabled,
    Quarantined,
    Overloaded,
    HostUnavailable,
    ControlUnavailable,
    SignInUnavailable,
    WakeTimeout,
}

impl Code {
    pub(crate) fn because(self, detail: impl Into<Cow<'static, str>>) -> Failure {
        Failure { code: self, detail: detail.into(), retry_after: 2 }
    }

    /// The HTTP status, the value of `Porthole-Error`, and a title for people.
    pub(crate) fn describe(self) -> (StatusCode, &'static str, &'static str) {
        let (status, name, title) = match self {
            Self::BadRequest => (400, "bad_request", "This request is malformed"),
            Self::TokenMissing => (401, "token_missing", "This preview is private"),
            Self::TokenInvalid => (401, "token_invalid", "This link does not work"),
            Self::TokenExpired => (401, "token_expired", "This link has expired"),
            Self::Forbidden => (403, "forbidden", "Not allowed here"),
            Self::CrossSiteForm => (403, "forbidden", "Send this form to the preview?"),
            Self::SignInFailed => (403, "sign_in_failed", "You are not signed in"),
            Self::EgressDenied => (403, "egress_denied", "The sandbox's policy denies this"),
            Self::SandboxNotFound => (404, "sandbox_not_found", "There is no such sandbox"),
            Self::RateLimited => (429, "rate_limited", "A limit has been reached"),
            Self::PortClosed => (502, "port_closed", "No server listens on this port"),
            Self::UpstreamFailed => (502, "upstream_failed", "The server did not respond"),
            Self::PluginFailed => (502, "plugin_failed", "A plugin failed"),
            Self::Waking => (503, "waking", "Waking the sandbox"),
            Self::WakeFailed => (503, "wake_failed", "The sandbox failed to wake"),
            Self::Asleep => (503, "asleep", "The sandbox is asleep"),
            Self::WakeDisabled => (503, "wake_disabled", "The sandbox is not running"),
            Self::Quarantined => (503, "quarantined", "The sandbox is in quarantine"),
            Self::Overloaded => (503, "overloaded", "The service is overloaded"),
            Self::HostUnavailable => (503, "host_unavailable", "The sandbox's host is unavailable"),
            Self::ControlUnavailable => {
                (503, "control_unavailable", "Access cannot be checked at the moment")
            }
            Self::SignInUnavailable => (503, "sign_in_unavailable", "You cannot sign in at the moment"),
            Self::WakeTimeout => (504, "wake_timeout", "The sandbox took too long"),
        };
        (StatusCode::from_u16(status).expect("each of these is a status"), name, title)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) code: Code,
    /// What happened and what to do about it. The client sees this text.
    pub(crate) detail: Cow<'static, str>,
    /// The value of `Retry-After` in seconds, for the codes that send that header.
    pub(crate) retry_after: u64,
}

impl Failure {
    /// The failure as a response in `application/problem+json`.
    pub(crate) fn as_problem(&self) -> Response<Body> {
        let (status, code, title) = self.code.describe();
        let mut problem = serde_json::json!({ "status": status.as_u16(), "code": code, "title": title, "detail": self.detail });
        if matches!(self.code, Code::EgressDenied) {
            // `gh` and many other API clients show only this field.
            problem["message"] = problem["detail"].clone();
        }
        self.with_body("application/problem+json", format!("{problem}\n"))
    }

    pub(crate) fn with_body(&self, content_type: &'static str, body: String) -> Response<Body> {
        let (status, code, _) = self.code.describe();
        let mut response = Response::new(proxy::full(body));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(PORTHOLE_ERROR, HeaderValue::from_static(code));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if matches!(status.as_u16(), 429 | 503)
            && !matches!(self.code, Code::Quarantined | Code::WakeDisabled)
        {
            headers.insert(RETRY_AFTER, self.retry_after.into());
        }
        response
    }
}
