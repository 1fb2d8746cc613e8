//! Errors as OpenWhisk sends them: a status, and `{"error", "code"}`.

use std::fmt::Display;

use faas_http::body::BodyError;
use faas_http::response::{self, Response};
use faas_invoke::{InvokeError, PayloadError, Refusal};
use faas_sandbox::archive::ArchiveError;
use faas_store::StoreError;
use faas_types::json;
use faas_types::name::NameError;
use faas_types::resolver::Unresolved;
use faas_workflow::sequence::SequenceError;
use http::StatusCode;
use http::header::{HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE};

/// Parsers quote what they could not read, and that may be megabytes.
const MAX_MESSAGE_CHARS: usize = 1000;

pub(crate) type ApiResult<T = Response> = Result<T, ApiError>;

#[derive(Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string().chars().take(MAX_MESSAGE_CHARS).collect() }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn malformed(problem: impl Display) -> Self {
        Self::bad_request(format_args!("The request content was malformed: {problem}"))
    }

    pub(crate) fn not_found() -> Self {
        Self::missing("The requested resource does not exist.")
    }

    pub(crate) fn missing(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn forbidden(resource: &str) -> Self {
        let message =
            format!("The supplied authentication is not authorized to access '{resource}'.");
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub(crate) fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "HTTP method not allowed for this resource.")
    }

    pub(crate) fn check_size(what: &str, bytes: usize, limit_bytes: usize) -> Result<(), Self> {
        if bytes <= limit_bytes { Ok(()) } else { Err(Self::too_large(what, bytes, limit_bytes)) }
    }

    fn too_large(what: &str, bytes: usize, limit_bytes: usize) -> Self {
        let message = format!("{what} larger than allowed: {bytes} > {limit_bytes} bytes.");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub(crate) fn into_response(self) -> Response {
        let code = format!("{:032x}", fastrand::u128(..));
        if self.status.is_server_error() {
            tracing::debug!("request {code} failed: {}", self.message);
        }
        let body = format!(r#"{{"error":{},"code":"{code}"}}"#, json::quote(&self.message));
        let mut response = response::json(self.status, body);
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Basic realm=\"Manx\"")),
            StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl From<BodyError> for ApiError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge { what, bytes, limit_bytes } => {
                Self::too_large(what, bytes, limit_bytes)
            }
            BodyError::ExpandsTooFar { what, limit_bytes } => Self::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("{what} expands to more than the limit of {limit_bytes} bytes."),
            ),
            BodyError::Malformed(problem) => Self::malformed(problem),
            BodyError::TimedOut => {
                Self::new(StatusCode::REQUEST_TIMEOUT, "The request's body did not arrive in time.")
            }
            BodyError::Overloaded => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, "Too many bodies are being expanded.")
            }
        }
    }
}

impl From<NameError> for ApiError {
    fn from(error: NameError) -> Self {
        match error {
            NameError::TooLong(_) => Self::new(StatusCode::PAYLOAD_TOO_LARGE, error),
            NameError::Illegal(_) | NameError::Malformed(_) => Self::bad_request(error),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict => Self::conflict(error),
            StoreError::Unavailable(_) => Self::unavailable(error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl From<InvokeError> for ApiError {
    fn from(error: InvokeError) -> Self {
        match error {
            InvokeError::Refused(Refusal::Stopping | Refusal::NoLease | Refusal::Exposed(_)) => {
                Self::unavailable(error)
            }
            InvokeError::Refused(Refusal::Irrevocable) => Self::conflict(error),
            InvokeError::Refused(Refusal::Depth { .. }) => {
                Self::new(StatusCode::LOOP_DETECTED, error)
            }
            InvokeError::Refused(refusal) => Self::new(StatusCode::TOO_MANY_REQUESTS, refusal),
            InvokeError::Store(error) => error.into(),
        }
    }
}

impl From<SequenceError> for ApiError {
    fn from(error: SequenceError) -> Self {
        match error {
            SequenceError::Forbidden(_) => Self::new(StatusCode::FORBIDDEN, error),
            _ => Self::bad_request(error),
        }
    }
}

impl From<PayloadError> for ApiError {
    fn from(error: PayloadError) -> Self {
        Self::bad_request(error)
    }
}

impl From<Unresolved> for ApiError {
    fn from(error: Unresolved) -> Self {
        match error {
            Unresolved::Forbidden(_) => Self::new(StatusCode::FORBIDDEN, error),
            _ => Self::missing(error),
        }
    }
}

impl From<ArchiveError> for ApiError {
    fn from(error: ArchiveError) -> Self {
        match error {
            ArchiveError::TooLarge | ArchiveError::TooMany => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, error)
            }
            _ => Self::bad_request(error),
        }
    }
}
