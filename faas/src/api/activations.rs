//! Reading and listing activation records, which stay on the node that made them.

use bytes::Bytes;
use hyper::{Method, StatusCode};

use super::{Api, Asking, entities, record_document};
use crate::cluster::message::{Reply, Request};
use crate::entity::action::MIB;
use crate::entity::activation::{ActivationId, Record, node_number};
use crate::entity::name::FullName;
use crate::http::error::ApiError;
use crate::http::message::{self, Response};
use crate::store::record_query::{Filter, Tail};

/// A page of full records ends early once it is this large.
const MAX_PAGE_BYTES: usize = 64 * MIB;

/// Each is JSON, with the time that it is ordered by.
pub(super) type Documents = Vec<(u64, Bytes)>;

/// Adds other nodes' documents. The latest come first.
pub(super) fn merged(mut own: Documents, replies: Vec<Reply>) -> Documents {
    for reply in replies {
        if let Reply::Documents(more) = reply {
            own.extend(more);
            own.sort_by_key(|&(time, _)| std::cmp::Reverse(time));
        }
    }
    own
}

pub(super) fn array(documents: impl Iterator<Item = (u64, Bytes)>) -> Response {
    let mut body = vec![b'['];
    for (_, document) in documents {
        body.extend((body.len() > 1).then_some(b','));
        body.extend_from_slice(&document);
        if body.len() >= MAX_PAGE_BYTES {
            break;
        }
    }
    body.push(b']');
    message::json(StatusCode::OK, body)
}

/// Adds a record to a page and its size, and says whether the page has room for another.
fn add_document(in_full: bool) -> impl Fn(&mut (Documents, usize), Record<'_>) -> bool {
    move |(documents, bytes), record| {
        let mut body = Vec::new();
        record_document::write(&mut body, &record, in_full);
        *bytes += body.len();
        documents.push((record.start_epoch_ms, body.into()));
        *bytes < MAX_PAGE_BYTES
    }
}

/// Records name the caller's own actions without their namespace, and others with it.
fn wanted_name(asking: &Asking<'_>) -> Result<Option<String>, ApiError> {
    let caller = &asking.caller.name;
    Ok(match asking.query.text("name") {
        Some(name) if name.starts_with('/') || name.matches('/').count() > 1 => {
            let full = FullName::resolve(&name, caller)?;
            Some(if full.namespace == *caller { full.name } else { full.to_string() })
        }
        name => name.map(Into::into),
    })
}

impl Api {
    pub(super) async fn own_record(
        &self,
        namespace: String,
        id: ActivationId,
        part: &str,
    ) -> Result<Option<Vec<u8>>, ApiError> {
        let write: fn(&mut Vec<u8>, &Record<'_>) = match part {
            "logs" => record_document::write_logs,
            "result" => record_document::write_response,
            _ => |body, record| record_document::write(body, record, true),
        };
        let show = move |record: Record<'_>| {
            let mut body = Vec::new();
            write(&mut body, &record);
            body
        };
        Ok(self.invoker.parts.records.reader().await.get(namespace, id, show).await?)
    }

    pub(super) async fn own_records(&self, filter: Filter) -> Result<Documents, ApiError> {
        let add = add_document(filter.in_full);
        Ok(self.invoker.parts.records.reader().await.list(filter, Default::default(), add).await?.0)
    }

    pub(super) async fn own_tail(&self, tail: Tail) -> Result<Documents, ApiError> {
        let add = add_document(true);
        Ok(self.invoker.parts.records.reader().await.tail(tail, Default::default(), add).await?.0)
    }

    /// Each node's records stay in their own order, so that its last is the place to go on from.
    pub(super) async fn tail_activations(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let after = asking.query.text("after").unwrap_or_default();
        let ids = after.split_terminator(',');
        let ids = ids.map(str::parse).collect::<Result<_, _>>().map_err(ApiError::bad_request)?;
        let tail = Tail {
            namespace: asking.caller.name.clone(),
            name: wanted_name(asking)?,
            after: (!asking.query.flag("latest", false)?).then_some(ids),
            limit: asking.query.page()?.limit,
        };
        let others = self.ask_others(&Request::Tail(tail.clone()), |_| true).await;
        let others = others.into_iter().flat_map(|reply| match reply {
            Reply::Documents(documents) => documents,
            _ => Vec::new(),
        });
        Ok(array(self.own_tail(tail).await?.into_iter().chain(others)))
    }

    pub(super) async fn get_activation(
        &self,
        asking: &Asking<'_>,
        id: &str,
        part: &[&str],
    ) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let ([] | ["logs" | "result"]) = part else { return Err(ApiError::not_found()) };
        let (id, namespace, part) =
            (id.parse().map_err(ApiError::bad_request)?, asking.caller.name.clone(), part.concat());
        if let Some(body) = self.own_record(namespace.clone(), id, &part).await? {
            return Ok(message::json(StatusCode::OK, body));
        }
        // Its id names its node, unless that has been renamed.
        let is_its_node = |name: &str| node_number(name) == id.node;
        let is_known = self
            .cluster()
            .is_some_and(|it| it.standing.view().members.iter().any(|it| is_its_node(&it.name)));
        let replies = self
            .ask_others(&Request::Record { namespace, id, part }, |it| {
                !is_known || is_its_node(&it.name)
            })
            .await;
        let found = replies
            .into_iter()
            .find_map(|reply| if let Reply::Bytes(body) = reply { Some(body) } else { None });
        Ok(message::json(StatusCode::OK, found.ok_or_else(ApiError::not_found)?))
    }

    pub(super) async fn list_activations(&self, asking: &Asking<'_>) -> Result<Response, ApiError> {
        asking.must_be(&Method::GET)?;
        let (query, page) = (asking.query, asking.query.page()?);
        let in_full = query.flag("docs", false)?;
        // Which records to skip is known only once all nodes' are together.
        let skipped_later = if self.cluster().is_some() { page.skip } else { 0 };
        let filter = Filter {
            namespace: asking.caller.name.clone(),
            name: wanted_name(asking)?,
            since_epoch_ms: query.number("since")?,
            upto_epoch_ms: query.number("upto")?,
            skip: page.skip - skipped_later,
            limit: page.limit.saturating_add(skipped_later),
            in_full,
        };
        match (query.flag("count", false)?, in_full) {
            (true, true) => {
                Err(ApiError::bad_request("The parameter 'docs' is not permitted with 'count'."))
            }
            (true, false) => {
                let others = self.ask_others(&Request::Count(filter.clone()), |_| true).await;
                let others: u64 = others
                    .iter()
                    .map(|reply| if let Reply::Count(count) = reply { *count } else { 0 })
                    .sum();
                let own = self.invoker.parts.records.reader().await.count(filter).await?;
                Ok(entities::count(
                    "activations",
                    (own + others).saturating_sub(skipped_later.into()),
                ))
            }
            (false, _) => {
                let others = self.ask_others(&Request::Records(filter.clone()), |_| true).await;
                let all = merged(self.own_records(filter).await?, others);
                Ok(array(all.into_iter().skip(skipped_later as usize).take(page.limit as usize)))
            }
        }
    }
}
