"""Web actions."""

import base64
import gzip

import pytest
from support import ECHO, error_of, pairs

from manx_tools.node import basic, exchange

REPLY = "def main(args):\n    return args['reply']\n"
BYTES = bytes(range(256))
ENCODED = base64.b64encode(BYTES).decode()
HTML = "text/html; charset=UTF-8"


@pytest.fixture(scope="module", autouse=True)
def _actions(node):
    export(node, "echo")
    export(node, "raw", raw_http=True)
    export(node, "reply", REPLY)


def export(node, name, code=ECHO, parameters=(), **annotations):
    annotations = pairs(web_export=True, **annotations)
    node.deploy(name, code, annotations=annotations, parameters=list(parameters))


def visit(node, path, body=None, method="POST", **headers):
    headers = {name.replace("_", "-").title(): value for name, value in headers.items()}
    return exchange(node.port, method, f"/api/v1/web/guest/default/{path}", body, headers)


def test_the_request_becomes_parameters(node):
    seen = visit(node, "echo.json/a/b%20c?x=1&y=%C3%A9+z", {"x": 2}, "PATCH", x_note="hi").json
    assert seen.pop("__ow_headers")["x-note"] == "hi"
    assert seen == {"x": 2, "y": "é z", "__ow_method": "patch", "__ow_path": "/a/b%20c"}


@pytest.mark.parametrize(
    ("media", "body", "expected"),
    [
        ("application/x-www-form-urlencoded", b"a=1&b=x+y", {"a": "1", "b": "x y"}),
        ("application/json; charset=utf-8", b'\xef\xbb\xbf{"a": 1}\r\n', {"a": 1}),
        ("application/json", b"[1]", {"__ow_body": [1]}),
        ("text/csv", "é,b".encode(), {"__ow_body": "é,b"}),
        ("text/plain; charset=ISO-8859-1", b"bl\xe5", {"__ow_body": "blå"}),
        ("image/png", BYTES, {"__ow_body": ENCODED}),
    ],
)
def test_a_body_is_read_by_its_type(node, media, body, expected):
    assert expected.items() <= visit(node, "echo.json", body, content_type=media).json.items()


@pytest.mark.parametrize(
    ("query", "media", "body"),
    [
        ("", "text/csv", b"bl\xe5"),
        ("", "text/csv; charset=windows-1252", "Ã¥".encode("cp1252")),
        ("", "text/csv; charset=utf-16le", "ab".encode("utf-16le")),
        ("", "application/x-www-form-urlencoded", b"a=bl%E5"),
        ("a=bl%E5", "text/csv", b""),
    ],
)
def test_text_that_would_be_misread_is_refused(node, query, media, body):
    reply = visit(node, f"echo.json?{query}", body, content_type=media)
    assert "is not UTF-8" in reply.expect(400).json["error"]


def test_a_latin_1_form_and_compressed_text_arrive_whole(node):
    media = "application/x-www-form-urlencoded; charset=ISO-8859-1"
    seen = visit(node, "echo.json", b"a=bl%E5&&b&c=%2B=", content_type=media).json
    assert (seen["a"], seen["b"], seen["c"]) == ("blå", "", "+=")
    packed = gzip.compress(b"text")
    seen = visit(node, "echo.json", packed, content_type="text/plain", content_encoding="gzip").json
    assert base64.b64decode(seen["__ow_body"]) == packed


def test_a_visitor_cannot_have_a_million_digits_converted(node):
    digits = b"7" * 1_000_000
    for body in (b'{"n":%s}' % digits, b"[%s]" % digits, digits):
        assert "10000 digits" in visit(node, "echo.json", body).expect(400).json["error"]
    export(node, "parse", "def main(args):\n    return {'odd': int(args['n']) % 2}\n")
    reply = visit(node, "parse.json", {"n": digits.decode()})
    assert "limit" in error_of(node.record(reply.headers["x-openwhisk-activation-id"]))[1]


def test_raw_mode_leaves_the_query_and_the_body_alone(node):
    seen = visit(node, "raw.json?a=b%20c&a", b'{"x": 1}').json
    assert (seen["__ow_query"], base64.b64decode(seen["__ow_body"])) == ("a=b%20c&a", b'{"x": 1}')
    assert not {"a", "x"} & set(seen)


@pytest.mark.parametrize(
    ("extension", "result", "status", "media", "body"),
    [
        (".json", {"a": [1]}, 200, "application/json", b'{"a":[1]}'),
        (".html", {"html": "<p>é</p>"}, 200, HTML, "<p>é</p>".encode()),
        (".svg", {"svg": "<svg/>"}, 200, "image/svg+xml", b"<svg/>"),
        (".text", {"text": "plain"}, 200, "text/plain; charset=UTF-8", b"plain"),
        (".http", {"statusCode": 201, "body": "<p>"}, 201, HTML, b"<p>"),
        ("", {"body": {"a": 1}}, 200, "application/json", b'{"a":1}'),
        ("", {}, 204, None, b""),
        ("", {"headers": {"Content-Type": "image/png"}, "body": ENCODED}, 200, "image/png", BYTES),
        ("", {"error": {"statusCode": 403, "body": "no"}}, 403, HTML, b"no"),
    ],
)
def test_the_extension_chooses_the_response(node, extension, result, status, media, body):
    reply = visit(node, f"reply{extension}", {"reply": result})
    assert (reply.status, reply.headers["content-type"], reply.body) == (status, media, body)
    assert node.record(reply.headers["x-openwhisk-activation-id"])["name"] == "reply"


def test_headers_may_repeat_and_cannot_change_the_framing(node):
    headers = {"Set-Cookie": ["a=1", "b=2"], "Location": "/x", "Content-Length": 1, "X-N": 5}
    reply = visit(
        node, "reply", {"reply": {"statusCode": 302, "headers": headers, "body": "moved"}}
    )
    assert (reply.status, reply.body, reply.headers["x-n"]) == (302, b"moved", "5")
    assert reply.headers.get_all("set-cookie") == ["a=1", "b=2"]


@pytest.mark.parametrize(
    "result",
    [
        {"headers": {"X-Name": "a\r\nSet-Cookie: b=1"}},
        {"headers": {"X Name\n": "a"}},
        {"headers": {"Content-Type": "image/png"}, "body": "not base64!"},
        {"headers": {"Content-Type": "text/plain; charset=latin1"}, "body": "5 €"},
        {"statusCode": 99},
        {"statusCode": 101},
    ],
)
def test_a_result_that_is_no_response_is_refused(node, result):
    reply = visit(node, "reply", {"reply": result}).expect(400)
    assert "Response is not valid" in reply.json["error"]
    assert "set-cookie" not in reply.headers


def test_a_script_cannot_claim_the_whole_address(node):
    reply = visit(node, "reply", {"reply": {"headers": {"Service-Worker-Allowed": "/"}}})
    assert (reply.status, reply.headers["service-worker-allowed"]) == (204, None)


def test_no_answer_shows_whether_a_namespace_exists(node):
    for name in ("absent", "absent.json", "absent.xml"):
        paths = (f"/api/v1/web/{namespace}/default/{name}" for namespace in ("guest", "nobody"))
        assert len({exchange(node.port, "GET", path).status for path in paths}) == 1


def test_bad_requests_are_refused(node):
    export(node, "fixed", parameters=pairs(owner="me"), final=True)
    node.deploy("private", ECHO)
    for path, body, status in [
        ("echo.json?__ow_user=admin", None, 400),
        ("echo.json", b'{"__ow_\\u0075ser": "admin"}', 400),
        ("fixed.json?owner=you", None, 400),
        ("echo.json", b"{", 400),
        ("echo.json", b"[" * 300 + b"]" * 300, 400),
        ("echo.json", {"a": "x" * 1_100_000}, 413),
        ("echo.xml", None, 406),
        ("private.json", None, 404),
        ("absent", None, 404),
    ]:
        assert visit(node, path, body).status == status, path


def test_a_body_that_base64_grows_past_the_payload_limit_arrives_whole(node):
    export(node, "size", "def main(args):\n    return {'size': len(args['__ow_body'])}\n")
    reply = visit(node, "size.json", bytes(999_999), content_type="image/png")
    assert reply.json == {"size": 1_333_332}


def test_a_visitor_is_not_shown_why_the_code_failed(node):
    export(node, "broken", "SECRET = (")
    reply = visit(node, "broken")
    assert (reply.status, b"SECRET" in reply.body) == (400, False)


def test_cors_is_answered_for_the_action_unless_it_opts_out(node):
    preflight = visit(node, "echo.json", method="OPTIONS", access_control_request_headers="x-a")
    assert (preflight.status, preflight.body) == (200, b"")
    assert preflight.headers["access-control-allow-headers"] == "x-a"
    assert visit(node, "echo.json").headers["access-control-allow-origin"] == "*"
    export(node, "custom", web_custom_options=True)
    custom = visit(node, "custom.json", method="OPTIONS")
    assert custom.json["__ow_method"] == "options"
    assert "access-control-allow-origin" not in custom.headers


def test_an_action_can_ask_for_a_secret_or_a_key(node):
    for secret in ("s3cret", 1234):
        export(node, "guarded", require_whisk_auth=secret)
        assert visit(node, "guarded.json").status == 401
        assert visit(node, "guarded.json", x_require_whisk_auth="guess").status == 401
        assert visit(node, "guarded.json", x_require_whisk_auth=str(secret)).status == 200
    export(node, "guarded", require_whisk_auth="")
    assert visit(node, "guarded.json", x_require_whisk_auth="").status == 401
    export(node, "guarded", require_whisk_auth=True)
    assert visit(node, "guarded.json", x_require_whisk_auth="true").status == 401
    key = basic(node.new_namespace("visitor"))
    assert visit(node, "guarded.json", authorization=key).json["__ow_user"] == "visitor"


def test_an_action_is_not_given_another_namespaces_key(node):
    export(node, "keyed", require_whisk_auth=True)
    foreign, own = basic(node.new_namespace("guest of guest")), basic(node.key)
    for name in ("keyed.json", "echo.json"):
        seen = (visit(node, name, authorization=key).json["__ow_headers"] for key in (foreign, own))
        assert [headers.get("authorization") for headers in seen] == [None, own]
    seen = visit(node, "echo.json", authorization="Bearer token").json
    assert seen["__ow_headers"]["authorization"] == "Bearer token"


def test_a_preflight_request_needs_no_secret_and_runs_nothing_without_one(node):
    export(node, "wary", require_whisk_auth="s3cret", web_custom_options=True)
    preflight = visit(node, "wary.json", method="OPTIONS")
    assert (preflight.status, preflight.body) == (200, b"")
    assert "x-openwhisk-activation-id" not in preflight.headers
    assert visit(node, "wary.json", method="GET").status == 401
    admitted = visit(node, "wary.json", method="OPTIONS", x_require_whisk_auth="s3cret")
    assert admitted.json["__ow_method"] == "options"


def test_the_command_exports_an_action_and_tells_its_address(node, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    flags = ("--web", "true", "--web-secure", "s3cret")
    node.cli("action", "create", "my page", tmp_path / "echo.py", *flags)
    url = node.cli("action", "get", "my page", "--url").stdout.strip()
    assert url == f"{node.url}/api/v1/web/guest/default/my%20page"
    assert visit(node, "my%20page.json", x_require_whisk_auth="s3cret").status == 200
    node.cli("action", "update", "my page", "--web", "false")
    assert visit(node, "my%20page", x_require_whisk_auth="s3cret").status == 404
