//! Compressed responses, for clients that ask for them (RFC 9110, 12.5.3).

use faas_io::codec::{self, Coding};
use http::HeaderMap;
use http::header::{self, HeaderName, HeaderValue};

use super::head::Head;
use super::response::Response;

/// The comma-separated items of a header.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// At equal weights zstd wins. `*` stands only for gzip, which every client has.
fn preferred(request: &Head) -> Option<Coding> {
    let (mut gzip, mut zstd, mut identity, mut others) = (None, 0.0, 0.0, 0.0);
    for item in request.items("accept-encoding").flat_map(std::str::from_utf8) {
        let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
        let weight = weight.split_once('=').and_then(|(_, it)| it.trim().parse().ok());
        let weight: f32 = weight.unwrap_or(0.0);
        match Coding::named(name) {
            Some(Coding::Gzip) => gzip = Some(weight),
            Some(Coding::Zstd) => zstd = weight,
            None if name.trim() == "*" => others = weight,
            None if name.trim().eq_ignore_ascii_case("identity") => identity = weight,
            None => {}
        }
    }
    let gzip = gzip.unwrap_or(others);
    let (coding, weight) = if zstd >= gzip { (Coding::Zstd, zstd) } else { (Coding::Gzip, gzip) };
    (weight > 0.0 && weight >= identity).then_some(coding)
}

/// Whether the type is one that compresses, and no header depends on the body's exact bytes. A web
/// action may have set such a header.
fn may_compress(headers: &HeaderMap) -> bool {
    let kind = items(headers, header::CONTENT_TYPE).next().unwrap_or_default().to_ascii_lowercase();
    let exact = ["content-encoding", "content-range", "content-digest", "content-md5", "digest"];
    ["text/", "json", "xml", "javascript", "wasm"].iter().any(|part| kind.contains(part))
        && !exact.iter().any(|&name| headers.contains_key(name))
        && !items(headers, header::CACHE_CONTROL).any(|it| it.eq_ignore_ascii_case("no-transform"))
}

/// Another site can have a browser send its cookies or its password with text of that site's
/// choosing. Compressed sizes would then tell an eavesdropper whether that text matches a secret in
/// the response (the BREACH attack).
fn could_give_away_a_secret(request: &Head, response: &mut Response) -> bool {
    let has_credentials = request.value("cookie").or(request.value("authorization")).is_some();
    let (is_from_action, headers) = (response.is_from_action, &*response.headers_mut());
    let mut directives = items(headers, header::CACHE_CONTROL);
    is_from_action
        && (has_credentials || headers.contains_key(header::SET_COOKIE))
        && !directives.any(|it| it.eq_ignore_ascii_case("public"))
}

pub(super) fn is_large(response: &Response, from_bytes: usize) -> bool {
    from_bytes > 0 && response.body.len() >= from_bytes
}

pub(super) async fn compress(request: &Head, response: &mut Response) {
    if !may_compress(response.headers_mut()) || could_give_away_a_secret(request, response) {
        return;
    }
    response.headers_mut().append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    let Some(coding) = preferred(request) else { return };
    let Some(body) = codec::compress(coding, response.body.clone()).await else { return };
    response.body = body;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.name()));
    let strong = headers.get(header::ETAG).filter(|tag| tag.as_bytes().starts_with(b"\""));
    let weak = strong.map(|tag| HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat()));
    if let Some(Ok(weak)) = weak {
        headers.insert(header::ETAG, weak);
    }
}
