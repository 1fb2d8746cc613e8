//! Checks keys. A key is a namespace's `uuid:secret`, sent by HTTP basic authentication.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use faas_http::head::Head;
use faas_store::catalog::Catalog;
use faas_types::namespace::{FIRST_NAMESPACE, Namespace};
use http::StatusCode;

use super::error::{ApiError, ApiResult};

const MAX_KEY_BYTES: usize = 256;

/// The namespace whose key the request carries, or a 401.
pub(super) fn authenticate(catalog: &Catalog, head: &Head) -> ApiResult<Arc<Namespace>> {
    let refuse = |message| ApiError::new(StatusCode::UNAUTHORIZED, message);
    let header = head.value("authorization").ok_or_else(|| {
        refuse("The resource requires authentication, which was not supplied with the request.")
    })?;
    identify(catalog, header).ok_or_else(|| refuse("The supplied authentication is invalid."))
}

/// For a request that needs no key, and may have one all the same.
pub(super) fn key_owner(catalog: &Catalog, head: &Head) -> Option<Arc<Namespace>> {
    identify(catalog, head.value("authorization")?)
}

fn identify(catalog: &Catalog, header: &[u8]) -> Option<Arc<Namespace>> {
    let (_, encoded) =
        header.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
    let mut key = [0; MAX_KEY_BYTES];
    let length = BASE64_STANDARD.decode_slice(encoded.trim_ascii(), &mut key).ok()?;
    // A key read from its file may still end in a newline.
    let (uuid, secret) =
        std::str::from_utf8(&key[..length]).ok()?.trim_ascii_end().split_once(':')?;
    catalog.namespace_of_key(uuid).filter(|namespace| namespace.accepts(uuid, secret))
}

/// The first namespace's key, which is in the data folder, is the operator's.
pub(super) fn must_be_operator(caller: &Namespace) -> ApiResult<()> {
    if caller.name == FIRST_NAMESPACE { Ok(()) } else { Err(ApiError::forbidden("the node")) }
}
