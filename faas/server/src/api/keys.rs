//! Listing, creating, rotating and revoking a namespace's keys.

use faas_http::response;
use faas_types::clock;
use faas_types::namespace::{FIRST_NAMESPACE, Key};
use http::{Method, StatusCode};
use serde::Serialize;

use super::auth_file::AuthFile;
use super::error::{ApiError, ApiResult};
use super::request::ApiRequest;

const MAX_KEYS: usize = 100;

#[derive(Serialize)]
struct Listed<'a> {
    id: &'a str,
    created: Option<u64>,
    expires: Option<u64>,
    for_functions: bool,
}

#[derive(Serialize)]
struct Created {
    id: String,
    key: String,
}

fn position(keys: &[Key], id: &str) -> ApiResult<usize> {
    let missing = || ApiError::missing("The namespace has no key with that id.");
    keys.iter().position(|key| key.id == id).ok_or_else(missing)
}

fn add(keys: &mut Vec<Key>, is_for_functions: bool) -> ApiResult<Created> {
    keys.retain(|key| !key.has_expired());
    if keys.len() >= MAX_KEYS {
        let message = format!("A namespace may have at most {MAX_KEYS} keys. Revoke one first.");
        return Err(ApiError::bad_request(message));
    }
    let (stored, key) = Key::generate(is_for_functions);
    let id = stored.id.clone();
    keys.push(stored);
    Ok(Created { id, key })
}

fn rotate(keys: &mut Vec<Key>, id: &str, grace_seconds: u32) -> ApiResult<Created> {
    let index = position(keys, id)?;
    let old = &mut keys[index];
    let expiry = clock::epoch_ms() + u64::from(grace_seconds) * 1000;
    old.expires_epoch_ms = Some(old.expires_epoch_ms.map_or(expiry, |known| known.min(expiry)));
    let is_for_functions = old.is_for_functions();
    old.forget_secret();
    add(keys, is_for_functions)
}

fn revoke(keys: &mut Vec<Key>, id: &str, is_first_namespace: bool) -> ApiResult<()> {
    let revoked = keys.remove(position(keys, id)?);
    let lasts = |key: &Key| key.expires_epoch_ms.is_none() && !key.is_for_functions();
    let is_needed = match is_first_namespace {
        true => revoked.is_for_functions(),
        false => lasts(&revoked) && !keys.iter().any(lasts),
    };
    match is_needed {
        true => Err(ApiError::conflict("The namespace needs this key. Rotate it instead.")),
        false => Ok(()),
    }
}

pub(super) async fn route(
    auth_file: &AuthFile,
    request: &ApiRequest<'_>,
    path: &[&str],
) -> ApiResult {
    if !request.is_own() {
        request.must_be_operator()?;
    }
    let (catalog, name) = (request.catalog(), request.namespace());
    let namespace = catalog.namespace(name).ok_or_else(ApiError::not_found)?;
    let (verb, id, response) = match (request.method, path) {
        (&Method::GET, []) => {
            let listed = namespace.keys.iter().filter(|key| !key.has_expired()).map(|key| Listed {
                id: &key.id,
                created: key.created_epoch_ms,
                expires: key.expires_epoch_ms,
                for_functions: key.is_for_functions(),
            });
            return Ok(response::ok(&Vec::from_iter(listed)));
        }
        (&Method::POST, []) => {
            let created = catalog.change_keys(name, |keys| add(keys, false)).await?;
            ("created", created.id.clone(), response::ok(&created))
        }
        (&Method::POST, &[id, "rotate"]) => {
            let grace = request.query.number("grace")?.unwrap_or(0);
            let created = catalog.change_keys(name, |keys| rotate(keys, id, grace)).await?;
            ("rotated", id.to_owned(), response::ok(&created))
        }
        (&Method::DELETE, &[id]) => {
            catalog.change_keys(name, |keys| revoke(keys, id, name == FIRST_NAMESPACE)).await?;
            ("revoked", id.to_owned(), response::json(StatusCode::OK, "{}"))
        }
        (_, [] | [_] | [_, "rotate"]) => return Err(ApiError::wrong_method()),
        _ => return Err(ApiError::not_found()),
    };
    tracing::info!(namespace = name, id, by = request.caller.name, "{verb} a key");
    if name == FIRST_NAMESPACE {
        if let Err(error) = auth_file.update() {
            tracing::error!("{error}; it has the old key until the next start");
        }
    }
    Ok(response)
}
