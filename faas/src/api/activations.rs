//! Reading and listing activation records.

use hyper::{Method, StatusCode};

use super::{Api, Asking, entities, record_document};
use crate::entity::action::MIB;
use crate::entity::activation::Record;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::store::record_query::Filter;

/// A page of full records ends early once it is this large.
const MAX_PAGE_BYTES: usize = 64 * MIB;

impl Api {
    pub(super) async fn get_activation(
        &self,
        asking: &Asking<'_>,
        id: &str,
        part: &[&str],
    ) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let write: fn(&mut Vec<u8>, &Record<'_>) = match part {
            [] => |body, record| record_document::write(body, record, true),
            ["logs"] => record_document::write_logs,
            ["result"] => record_document::write_response,
            _ => return Err(ApiError::not_found()),
        };
        let id = id.parse().map_err(ApiError::bad_request)?;
        let show = move |record: Record<'_>| {
            let mut body = Vec::new();
            write(&mut body, &record);
            body
        };
        let body = self
            .invoker
            .parts
            .records
            .reader()
            .await
            .get(asking.caller.name.clone(), id, show)
            .await?;
        Ok(message::json(StatusCode::OK, body.ok_or_else(ApiError::not_found)?))
    }

    pub(super) async fn list_activations(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let (query, page) = (asking.query, asking.query.page()?);
        let in_full = query.flag("docs", false)?;
        let filter = Filter {
            namespace: asking.caller.name.clone(),
            name: query.text("name").map(Into::into),
            since_epoch_ms: query.number("since")?,
            upto_epoch_ms: query.number("upto")?,
            skip: page.skip,
            limit: page.limit,
            in_full,
        };
        let reader = self.invoker.parts.records.reader().await;
        match (query.flag("count", false)?, in_full) {
            (true, true) => {
                Err(ApiError::bad_request("The parameter 'docs' is not permitted with 'count'."))
            }
            (true, false) => Ok(entities::count("activations", reader.count(filter).await?)),
            (false, _) => {
                let add = move |body: &mut Vec<u8>, record: Record<'_>| {
                    if body.len() > 1 {
                        body.push(b',');
                    }
                    record_document::write(body, &record, in_full);
                    body.len() < MAX_PAGE_BYTES
                };
                let mut body = reader.list(filter, vec![b'['], add).await?;
                body.push(b']');
                Ok(message::json(StatusCode::OK, body))
            }
        }
    }
}
