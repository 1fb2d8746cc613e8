//! Turns what a handler says into a status and a result, as OpenWhisk would judge it.

use bytes::Bytes;
use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::Status;
use faas_types::json::{self, error_object};

use super::leftovers::Ending;

// The handler's status codes, from manx_handler/serving.py.
const RETURNED: u32 = 0;
const RAISED: u32 = 1;
const OUT_OF_MEMORY: u32 = 3;
/// The call goes on in the handler's event loop.
pub(super) const DETACHED: u32 = 4;

pub(super) fn judge(status: u32, body: Result<Vec<u8>, usize>) -> (Status, Bytes) {
    let body = match body {
        Ok(body) => body,
        Err(length) => {
            let message = format!(
                "The action produced a response that exceeded the allowed length: \
                 {length} > {MAX_PAYLOAD_BYTES} bytes."
            );
            return (Status::ApplicationError, error_object(&message));
        }
    };
    let mut has_error = false;
    let text = || String::from_utf8_lossy(&body);
    match status {
        RETURNED => match json::inspect(&body, |key| has_error |= key == "error") {
            Ok(_) if body.len() != json::trim(&body).len() => invalid("it has stray white space"),
            Ok(_) if has_error => (Status::ApplicationError, body.into()),
            Ok(_) => (Status::Success, body.into()),
            Err(error) => invalid(&error.to_string()),
        },
        RAISED => (Status::ApplicationError, error_object(&text())),
        OUT_OF_MEMORY => {
            let message = format!("The action exhausted its memory and was aborted: {}", text());
            (Status::DeveloperError, error_object(&message))
        }
        _ => invalid(&text()),
    }
}

pub(super) fn ending(handlers_status: u32, judged: Status) -> Ending {
    match (handlers_status, judged) {
        (RETURNED, Status::Success) => Ending::Succeeded,
        (RETURNED, _) => Ending::ReturnedError,
        _ => Ending::Raised,
    }
}

fn invalid(reason: &str) -> (Status, Bytes) {
    let message =
        format!("The action did not produce a valid JSON or JSON Array response: {reason}");
    (Status::DeveloperError, error_object(&message))
}
