//! What a handler and its effect filter are told when the handler starts.

use std::net::SocketAddr;

use faas_types::action::Limits;

use super::callers::HandlerNumber;

#[derive(Clone, Copy, Debug)]
pub(super) struct Setup {
    pub(super) limits: Limits,
    pub(super) spin_us: u16,
    pub(super) number: HandlerNumber,
    pub(super) api_address: Option<SocketAddr>,
    pub(super) is_single_use: bool,
}
