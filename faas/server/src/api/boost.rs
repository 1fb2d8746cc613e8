//! Passes the operator's commands about frequency boosts on to the agent.

use std::sync::Arc;

use faas_http::response;
use faas_types::json;
use http::Method;
use manx_protocol::messages::boost::Command;

use super::error::{ApiError, ApiResult};
use super::machine::MachineInfo;
use super::request::{ApiRequest, offload};

const MAX_COMMAND_BYTES: usize = 16 << 10;

pub(super) async fn route(machine: &Arc<MachineInfo>, request: ApiRequest<'_>) -> ApiResult {
    request.must_be_operator()?;
    let mut command = Command::Status {};
    if request.method != Method::GET {
        request.must_be(&Method::POST)?;
        let body = request.body.read("command", MAX_COMMAND_BYTES).await?;
        command = serde_json::from_slice(json::trim(&body)).map_err(ApiError::malformed)?;
    }
    if matches!(command, Command::Serving { .. } | Command::Rack { .. }) {
        return Err(ApiError::bad_request("Only Manx itself gives that command."));
    }
    let machine = Arc::clone(machine);
    match offload(move || machine.boost(command)).await? {
        Some(Ok(status)) => Ok(response::ok(&status)),
        Some(Err(why)) => Err(ApiError::bad_request(format!("The agent refused: {why}."))),
        None => Err(ApiError::unavailable("No agent answers.")),
    }
}
