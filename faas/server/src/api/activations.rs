//! Reading and listing activation records, which stay on the node that made them.

use bytes::Bytes;
use faas_cluster::Member;
use faas_cluster::message::{Reply, Request};
use faas_http::response::{self, Response};
use faas_invoke::Invoker;
use faas_store::record_query::{Filter, Tail};
use faas_types::action::MIB;
use faas_types::activation::{ActivationId, Record, node_number};
use faas_types::name::FullName;
use http::{Method, StatusCode};

use super::cluster::ask_others;
use super::error::{ApiError, ApiResult};
use super::record_document;
use super::request::{ApiRequest, count};

/// A page of full records ends early once it is this large.
const MAX_PAGE_BYTES: usize = 64 * MIB;

/// JSON documents, each with the time that it is sorted by.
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
    response::json(StatusCode::OK, body)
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
fn wanted_name(request: &ApiRequest<'_>) -> ApiResult<Option<String>> {
    let caller = &request.caller.name;
    Ok(match request.query.text("name") {
        Some(name) if name.starts_with('/') || name.matches('/').count() > 1 => {
            let full = FullName::resolve(&name, caller)?;
            Some(if full.namespace == *caller { full.name } else { full.to_string() })
        }
        name => name.map(Into::into),
    })
}

pub(super) async fn own_record(
    invoker: &Invoker,
    namespace: String,
    id: ActivationId,
    part: &str,
) -> ApiResult<Option<Vec<u8>>> {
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
    Ok(invoker.parts.records.reader().await.get(namespace, id, show).await?)
}

pub(super) async fn own_records(invoker: &Invoker, filter: Filter) -> ApiResult<Documents> {
    let add = add_document(filter.in_full);
    Ok(invoker.parts.records.reader().await.list(filter, Default::default(), add).await?.0)
}

pub(super) async fn own_tail(invoker: &Invoker, tail: Tail) -> ApiResult<Documents> {
    let add = add_document(true);
    Ok(invoker.parts.records.reader().await.tail(tail, Default::default(), add).await?.0)
}

/// Each node's records keep their order, so a client can continue from the last of each node.
pub(super) async fn tail(request: &ApiRequest<'_>) -> ApiResult {
    request.must_be(&Method::GET)?;
    let after = request.query.text("after").unwrap_or_default();
    let ids = after.split_terminator(',');
    let ids = ids.map(str::parse).collect::<Result<_, _>>().map_err(ApiError::bad_request)?;
    let tail = Tail {
        namespace: request.caller.name.clone(),
        name: wanted_name(request)?,
        after: (!request.query.flag("latest", false)?).then_some(ids),
        limit: request.query.page()?.limit,
    };
    let others = ask_others(request.invoker, &Request::Tail(tail.clone()), |_| true).await;
    let others = others.into_iter().flat_map(|reply| match reply {
        Reply::Documents(documents) => documents,
        _ => Vec::new(),
    });
    Ok(array(own_tail(request.invoker, tail).await?.into_iter().chain(others)))
}

pub(super) async fn get(request: &ApiRequest<'_>, id: &str, part: &[&str]) -> ApiResult {
    let invoker = request.invoker;
    request.must_be(&Method::GET)?;
    let ([] | ["logs" | "result"]) = part else { return Err(ApiError::not_found()) };
    let (id, namespace, part) =
        (id.parse().map_err(ApiError::bad_request)?, request.caller.name.clone(), part.concat());
    if let Some(body) = own_record(invoker, namespace.clone(), id, &part).await? {
        return Ok(response::json(StatusCode::OK, body));
    }
    // An id holds a hash of its node's name. If no member has that hash, the node may have been
    // renamed, so all are asked.
    let is_its_node = |member: &Member| node_number(&member.name) == id.node;
    let view = invoker.parts.cluster.as_ref().map(|cluster| cluster.membership.view());
    let is_known = view.is_some_and(|view| view.members.iter().any(is_its_node));
    let question = Request::Record { namespace, id, part };
    let replies = ask_others(invoker, &question, |it| !is_known || is_its_node(it)).await;
    let found = replies
        .into_iter()
        .find_map(|reply| if let Reply::Bytes(body) = reply { Some(body) } else { None });
    Ok(response::json(StatusCode::OK, found.ok_or_else(ApiError::not_found)?))
}

pub(super) async fn list(request: &ApiRequest<'_>) -> ApiResult {
    let invoker = request.invoker;
    request.must_be(&Method::GET)?;
    let (query, page) = (request.query, request.query.page()?);
    let in_full = query.flag("docs", false)?;
    // Which records to skip is known only once all nodes' are together.
    let skipped_later = if invoker.parts.cluster.is_some() { page.skip } else { 0 };
    let filter = Filter {
        namespace: request.caller.name.clone(),
        name: wanted_name(request)?,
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
            let others = ask_others(invoker, &Request::Count(filter.clone()), |_| true).await;
            let others: u64 = others
                .iter()
                .map(|reply| if let Reply::Count(count) = reply { *count } else { 0 })
                .sum();
            let own = invoker.parts.records.reader().await.count(filter).await?;
            Ok(count("activations", (own + others).saturating_sub(skipped_later.into())))
        }
        (false, _) => {
            let others = ask_others(invoker, &Request::Records(filter.clone()), |_| true).await;
            let all = merged(own_records(invoker, filter).await?, others);
            Ok(array(all.into_iter().skip(skipped_later as usize).take(page.limit as usize)))
        }
    }
}
